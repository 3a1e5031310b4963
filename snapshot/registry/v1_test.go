package registry

import (
	"bytes"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const v1PoolKey = "the key of the pool that pushed testdata/v1"

var v1Memory, v1Disk = bytes.Repeat([]byte("memory "), 1000), bytes.Repeat([]byte("disk "), 1000)

// testdata/v1 has an artifact's manifest under its tag, and its blobs under their digests.
func TestAnArtifactOfVersion1OpensWhole(t *testing.T) {
	registry, to := newFakeRegistry(t), newStore(t)
	registry.set(func(w http.ResponseWriter, request *http.Request) bool {
		if request.URL.Path == "/v2/" {
			return false
		}
		content, err := os.ReadFile(filepath.Join("testdata/v1", strings.TrimPrefix(path.Base(request.URL.Path), "sha256:")))
		if err != nil {
			http.NotFound(w, request)
			return true
		}
		w.Header().Set("Content-Type", "application/vnd.oci.image.manifest.v1+json")
		_, _ = w.Write(content)
		return true
	}, nil)
	artifact := registry.artifact("one")
	var err error
	artifact.Key, err = DeriveKey([]byte(v1PoolKey), "team")
	require.NoError(t, err)

	root, err := to.pull(artifact)
	require.NoError(t, err)
	to.requireContent(root, v1Memory)
	to.requireContent(newStore(t).put(imageKind, v1Disk), v1Disk)
}
