// Package manual checks the README and the docs against the code and against each other.
package manual

import (
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var checkout = os.DirFS("../..")

// read returns the content of the files that match the patterns, by path.
func read(t *testing.T, patterns ...string) map[string]string {
	files := map[string]string{}
	for _, pattern := range patterns {
		names, err := fs.Glob(checkout, pattern)
		require.NoError(t, err)
		require.NotEmpty(t, names, pattern)
		for _, name := range names {
			content, err := fs.ReadFile(checkout, name)
			require.NoError(t, err)
			files[name] = string(content)
		}
	}
	return files
}

func pages(t *testing.T) map[string]string { return read(t, "*.md", "docs/*.md") }

// matches returns the first group of each match.
func matches(pattern, text string) (groups []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}

// metricsInCode finds the literals that name metrics, also where a helper `gauge` adds a prefix.
func metricsInCode(t *testing.T) (names []string) {
	for _, root := range []string{"cmd", "internal", "kubelet", "snapshot", "membership", "hostclient"} {
		require.NoError(t, fs.WalkDir(checkout, root, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			source, err := fs.ReadFile(checkout, name)
			if text := string(source); strings.Contains(text, "client_golang/prometheus") {
				names = append(names, matches(`"(vmpool_\w*[a-z0-9])"`, text)...)
				for _, prefix := range matches(`"(vmpool_\w*_)" \+ name`, text) {
					for _, rest := range matches(`gauge\("(\w+)"`, text) {
						names = append(names, prefix+rest)
					}
				}
			}
			return err
		}))
	}
	require.NotEmpty(t, names)
	return names
}

func TestTheDocsListExactlyTheMetrics(t *testing.T) {
	inCode := metricsInCode(t)
	documented := matches("`(vmpool_\\w+)[`{]", strings.Join(slices.Collect(maps.Values(pages(t))), "\n"))
	for _, name := range inCode {
		assert.True(t, slices.Contains(documented, name), "no page has the metric %s", name)
	}
	for _, name := range documented {
		assert.True(t, slices.Contains(inCode, name), "the docs have the metric %s, and the code does not", name)
	}
}

func anchors(page string) (found []string) {
	for _, heading := range matches(`(?m)^#+ (.*)$`, page) {
		found = append(found, strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return found
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	all := pages(t)
	for name, page := range all {
		for _, link := range matches(`\]\(([^):]+)\)`, page) {
			target, anchor, _ := strings.Cut(link, "#")
			if target = path.Join(path.Dir(name), target); strings.HasPrefix(link, "#") {
				target = name
			}
			_, err := fs.Stat(checkout, target)
			assert.NoError(t, err, name)
			assert.True(t, anchor == "" || slices.Contains(anchors(all[target]), anchor), "%s links to %s, which has no such heading", name, link)
		}
		for _, example := range matches(`\b(examples/[\w-]+\.yaml)`, page) {
			_, err := fs.Stat(checkout, example)
			assert.NoError(t, err, name)
		}
	}
}

func TestTheReadmeListsEveryPage(t *testing.T) {
	readme := read(t, "README.md")["README.md"]
	for name := range read(t, "docs/*.md") {
		assert.True(t, strings.Contains(readme, "]("+name+") |"), "the README's table lacks %s", name)
	}
}
