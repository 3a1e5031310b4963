// Package output writes the plugin's reports as text, JSON or YAML. Much of what they hold was
// written by others, so none of it reaches a terminal as a control sequence.
package output

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"

	"sigs.k8s.io/yaml"
)

// A Report is what a command has found or done. Its fields are its JSON.
type Report interface{ Print(*Page) }

// Format is the value of -o. The zero value is text.
type Format string

// The formats.
const (
	Wide Format = "wide"
	JSON Format = "json"
	YAML Format = "yaml"
)

// Formats are the values that Set takes.
var Formats = []string{string(JSON), string(YAML), string(Wide)}

func (f *Format) String() string { return string(*f) }

// Type names the value in a flag's help.
func (*Format) Type() string { return "format" }

// Set reads a format's name.
func (f *Format) Set(name string) error {
	if !slices.Contains(Formats, name) {
		return fmt.Errorf("use one of %s", strings.Join(Formats, ", "))
	}
	*f = Format(name)
	return nil
}

// IsText reports whether the format is for people.
func (f Format) IsText() bool { return f != JSON && f != YAML }

// Render returns a report in this format.
func (f Format) Render(report Report) ([]byte, error) {
	if f.IsText() {
		page := Page{wide: f == Wide}
		report.Print(&page)
		return page.text.Bytes(), nil
	}
	encoded, err := json.MarshalIndent(report, "", "    ")
	if err != nil {
		return nil, err
	}
	if f == YAML {
		return yaml.JSONToYAML(escapeJSON(encoded, 0xffff))
	}
	return append(escapeJSON(encoded, unicode.MaxRune), '\n'), nil
}

// escapeJSON covers the controls that JSON allows in a string, such as the one-byte CSI, up to last.
// The YAML parser takes no surrogate pair.
func escapeJSON(encoded []byte, last rune) []byte {
	var escaped bytes.Buffer
	for _, r := range string(encoded) {
		if r == '\n' || r > last || unicode.IsGraphic(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	return escaped.Bytes()
}
