package deploy

import (
	"encoding/json"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
)

const chartDir = "helm/vmpool"

type schema struct {
	Properties           map[string]schema `json:"properties"`
	AdditionalProperties json.RawMessage   `json:"additionalProperties"`
}

func chartFile(t *testing.T, name string) []byte {
	content, err := Files.ReadFile(chartDir + "/" + name)
	require.NoError(t, err)
	return content
}

// chartValue is a key of values.yaml that the schema does not divide further.
type chartValue struct {
	path       []string
	key, value *yaml.Node
}

// chartValues also checks that values.yaml and the schema have the same keys, and allow no others.
func chartValues(t *testing.T) (values []chartValue) {
	var document yaml.Node
	require.NoError(t, yaml.Unmarshal(chartFile(t, "values.yaml"), &document))
	var root schema
	require.NoError(t, json.Unmarshal(chartFile(t, "values.schema.json"), &root))
	// Helm adds this key when the chart is another's dependency.
	delete(root.Properties, "global")

	var walk func(path []string, mapping *yaml.Node, described schema)
	walk = func(path []string, mapping *yaml.Node, described schema) {
		assert.Equal(t, "false", string(described.AdditionalProperties), "the schema allows unknown keys in %v", path)
		var keys []string
		for pair := range slices.Chunk(mapping.Content, 2) {
			key, value := pair[0], pair[1]
			keys = append(keys, key.Value)
			if below, inner := append(slices.Clone(path), key.Value), described.Properties[key.Value]; inner.Properties != nil {
				walk(below, value, inner)
			} else {
				values = append(values, chartValue{below, key, value})
			}
		}
		assert.ElementsMatch(t, slices.Collect(maps.Keys(described.Properties)), keys, "the schema's keys (A) and the values' (B) in %v", path)
	}
	walk(nil, document.Content[0], root)
	return values
}

func TestEveryValueIsInTheSchemaCommentedAndUsed(t *testing.T) {
	var templates strings.Builder
	require.NoError(t, fs.WalkDir(Files, chartDir+"/templates", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			templates.Write(chartFile(t, strings.TrimPrefix(name, chartDir+"/")))
		}
		return err
	}))
	for _, value := range chartValues(t) {
		assert.NotEmpty(t, value.key.HeadComment, "%v has no comment", value.path)
		// Settings are passed on whole, and are checked against the programs' flags.
		if !slices.Contains(value.path, "settings") {
			assert.True(t, strings.Contains(templates.String(), "."+value.key.Value), "no template uses %v", value.path)
		}
	}
}

func TestTemplatesRenderTheSameWithoutACluster(t *testing.T) {
	require.NoError(t, fs.WalkDir(Files, chartDir+"/templates", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			text := string(chartFile(t, strings.TrimPrefix(name, chartDir+"/")))
			assert.NotRegexp(t, `\{\{[^}]*(\b(lookup|rand[A-Z]\w+|uuidv4|now|gen[A-Z]\w+)\b|\.Capabilities|\.Release\.(Is|Revision))`, text, name)
		}
		return err
	}))
}
