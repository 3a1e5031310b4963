// Package formats guards the fixtures of stored formats, and holds those of what is kept in Kubernetes.
package formats

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var fixturePath = regexp.MustCompile(`/testdata/v[0-9]+/`)

// A fixture stands for data that users have. No program writes one, and this keeps a failing test
// from being mended by an edit of its fixture.
func TestFixturesNeverChange(t *testing.T) {
	checkout := os.DirFS("../..")
	var found []string
	require.NoError(t, fs.WalkDir(checkout, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != "." && strings.HasPrefix(path, "."):
			return fs.SkipDir
		case entry.IsDir() || !fixturePath.MatchString(path):
			return nil
		}
		content, err := fs.ReadFile(checkout, path)
		found = append(found, fmt.Sprintf("%x  %s\n", sha256.Sum256(content), path))
		return err
	}))
	sums, err := os.ReadFile("SHA256SUMS")
	require.NoError(t, err)
	listed := slices.Collect(strings.Lines(string(sums)))
	for _, line := range listed {
		assert.True(t, slices.Contains(found, line), "this fixture has changed or is gone: put it back, and add another for the new format\n%s", line)
	}
	for _, line := range found {
		assert.True(t, slices.Contains(listed, line), "SHA256SUMS lacks this line\n%s", line)
	}
}
