package podspec

import (
	"flag"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
)

var update = flag.Bool("update", false, "rewrite the field table in docs/pods.md")

func jsonFields(structType reflect.Type) []string {
	var names []string
	for _, field := range reflect.VisibleFields(structType) {
		if name := jsonName(field); name != "" {
			names = append(names, name)
		}
	}
	return names
}

// A newer k8s.io/api fails here until each field that it adds has been decided on.
func TestEveryFieldIsClassifiedOnce(t *testing.T) {
	classified := map[reflect.Type][]string{}
	for _, class := range classes {
		for _, rule := range class.rules {
			classified[class.of] = append(classified[class.of], rule.fields...)
			assert.Equal(t, rule.support != works, rule.note != "", "note of %s %v", class.of.Name(), rule.fields)
		}
	}
	// An ephemeral container is checked as the Container that it converts to.
	ephemeral := reflect.TypeFor[corev1.EphemeralContainer]()
	classified[ephemeral] = append(classified[ephemeral], classified[reflect.TypeFor[corev1.Container]()]...)

	var visit func(reflect.Type)
	visited := map[reflect.Type]bool{}
	visit = func(apiType reflect.Type) {
		for apiType.Kind() == reflect.Pointer || apiType.Kind() == reflect.Slice {
			apiType = apiType.Elem()
		}
		if apiType.Kind() != reflect.Struct || visited[apiType] {
			return
		}
		visited[apiType] = true
		assert.ElementsMatch(t, jsonFields(apiType), classified[apiType], "the fields of %s, and those in classes", apiType)
		for _, field := range classifiedFields[apiType] {
			if field.rule.support != refused && !field.rule.whole {
				visit(apiType.FieldByIndex(field.index).Type)
			}
		}
	}
	visit(reflect.TypeFor[corev1.PodSpec]())
	assert.Len(t, visited, len(classes), "every class is reachable from PodSpec")
}

func TestEveryValueRuleFitsItsField(t *testing.T) {
	for apiType, fields := range classifiedFields {
		for _, field := range fields {
			if field.rule.refuses == nil {
				continue
			}
			value := reflect.New(apiType.FieldByIndex(field.index).Type).Elem()
			if value.Kind() == reflect.Pointer {
				value.Set(reflect.New(value.Type().Elem()))
			}
			assert.NotPanics(t, func() { field.rule.refuses(value) }, "%s.%s", apiType, field.name)
		}
	}
}

func fieldTable() string {
	var table strings.Builder
	table.WriteString("| Type | Fields | Support | Notes |\n|---|---|---|---|\n")
	row := func(class class, fields []string, support support, note string) {
		fmt.Fprintf(&table, "| %s | `%s` | %s | %s |\n", class.of.Name(), strings.Join(fields, "`, `"), support, note)
	}
	for _, class := range classes {
		var working []string
		for _, rule := range class.rules {
			if rule.support == works {
				working = append(working, rule.fields...)
			}
		}
		if len(working) > 0 {
			row(class, working, works, "")
		}
		for _, rule := range class.rules {
			switch rule.support {
			case differs:
				row(class, rule.fields, differs, rule.note)
			case refused:
				row(class, rule.fields, refused, strings.ToUpper(rule.note[:1])+rule.note[1:]+".")
			}
		}
	}
	return table.String()
}

func TestDocsShowTheClassification(t *testing.T) {
	const (
		page  = "../../docs/pods.md"
		begin = "<!-- Written by: go test ./kubelet/podspec -update -->\n"
		end   = "<!-- End of the written table. -->\n"
	)
	content, err := os.ReadFile(page)
	require.NoError(t, err)
	before, rest, found := strings.Cut(string(content), begin)
	require.True(t, found)
	table, after, found := strings.Cut(rest, end)
	require.True(t, found)
	if *update {
		table = fieldTable()
		require.NoError(t, os.WriteFile(page, []byte(before+begin+table+end+after), 0o644))
	}
	assert.Equal(t, fieldTable(), table, "run: go test ./kubelet/podspec -update")
}
