package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

const (
	configFlag  = "config"
	defaultFile = "/etc/vmpool/hostd.yaml"
)

// Load lays the environment and the file under the flags that were given, and checks the result.
func (s *Settings) Load(lookupEnv func(string) (string, bool)) error {
	var problems []error
	s.flags.VisitAll(func(flag *pflag.Flag) {
		variable := "VMPOOL_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if text, _ := lookupEnv(variable); text != "" && !flag.Changed {
			if err := flag.Value.Set(text); err != nil {
				problems = append(problems, fmt.Errorf("%s=%q: %w", variable, text, err))
			}
			flag.Changed = true
		}
	})
	if err := errors.Join(append(problems, s.loadFile())...); err != nil {
		return err
	}
	return s.complete()
}

func (s *Settings) loadFile() error {
	path := s.file
	if path == "" {
		path = defaultFile
	}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) && s.file == "" {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the settings: %w", err)
	}
	root, err := parseYAML(content)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	// Settings that a flag or a variable overrides are still checked, against a spare copy.
	spare := New().flags
	lines := map[string]int{}
	var problems []error
	for i := 0; root != nil && i < len(root.Content); i += 2 {
		key, value := root.Content[i], root.Content[i+1]
		flag, line := s.flags.Lookup(key.Value), key.Line
		switch {
		case flag == nil || flag.Name == configFlag:
			err = fmt.Errorf("unknown key %q: %s", key.Value, s.suggest(key.Value))
		case lines[flag.Name] != 0:
			err = fmt.Errorf("%s is also set on line %d: keep one", flag.Name, lines[flag.Name])
		default:
			if lines[flag.Name] = key.Line; flag.Changed {
				flag = spare.Lookup(flag.Name)
			}
			line, err = setFromYAML(flag, value)
		}
		if err != nil {
			problems = append(problems, fmt.Errorf("%s, line %d: %w", path, line, err))
		}
	}
	return errors.Join(problems...)
}

// parseYAML returns the file's one mapping, or nil if it has no settings.
func parseYAML(content []byte) (*yaml.Node, error) {
	if utf8.Valid(content) {
		// Text copied from a web page has no-break spaces, which YAML does not take for spaces.
		content = bytes.ReplaceAll(content, []byte("\u00a0"), []byte(" "))
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		var document yaml.Node
		err := decoder.Decode(&document)
		switch {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%s: save the file as UTF-8, write each setting as \"key: value\", and indent with spaces", describeSyntax(err))
		}
		switch node := document.Content[0]; {
		case node.Tag == "!!null":
		case root != nil:
			return nil, fmt.Errorf("line %d: a second document begins: remove the \"---\" before it", node.Line)
		case node.Kind != yaml.MappingNode:
			return nil, fmt.Errorf("line %d: write each setting as \"key: value\", with a space after the colon", node.Line)
		default:
			root = node
		}
	}
}

func describeSyntax(err error) string {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	// The parser leaves the number out for the first line.
	if strings.HasPrefix(text, "found ") || strings.HasPrefix(text, "mapping ") {
		return "line 1: " + text
	}
	return text
}

// setFromYAML returns the line that an error is about.
func setFromYAML(flag *pflag.Flag, node *yaml.Node) (line int, err error) {
	type item struct {
		text string
		node *yaml.Node
	}
	var items []item
	switch node = resolve(node); {
	case node.Tag == "!!null":
		return node.Line, fmt.Errorf("%s has no value: give it one, or remove the line to get the default", flag.Name)
	case node.Kind == yaml.SequenceNode && strings.HasSuffix(flag.Value.Type(), listSuffix):
		// An empty list replaces the default too.
		items = append(items, item{"", &yaml.Node{Kind: yaml.ScalarNode}})
		for _, element := range node.Content {
			items = append(items, item{resolve(element).Value, resolve(element)})
		}
	case node.Kind == yaml.MappingNode && flag.Value.Type() == labelsType:
		for i := 0; i < len(node.Content); i += 2 {
			value := resolve(node.Content[i+1])
			items = append(items, item{node.Content[i].Value + "=" + value.Value, value})
		}
	default:
		items = append(items, item{node.Value, node})
	}
	for _, item := range items {
		if item.node.Kind != yaml.ScalarNode {
			return item.node.Line, fmt.Errorf("%s: write it as \"%s: %s\"", flag.Name, flag.Name, strings.ToUpper(flag.Value.Type()))
		}
		if err := flag.Value.Set(item.text); err != nil {
			return item.node.Line, fmt.Errorf("%s: %q: %w", flag.Name, item.text, err)
		}
	}
	return node.Line, nil
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// suggest names the setting that an unknown key most likely means.
func (s *Settings) suggest(key string) string {
	squash := strings.NewReplacer("vmpool_", "", "-", "", "_", "", " ", "").Replace
	best, bestDistance := "", min(len(key)/3+1, 4)
	s.flags.VisitAll(func(flag *pflag.Flag) {
		if d := editDistance(squash(strings.ToLower(key)), squash(flag.Name)); d < bestDistance && flag.Name != configFlag {
			best, bestDistance = flag.Name, d
		}
	})
	if best == "" {
		return "remove it; the keys are the flags that `hostd --help` lists"
	}
	return fmt.Sprintf("did you mean %q?", best)
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
