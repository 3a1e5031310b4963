package programs

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func script(output string) []byte { return []byte("#!/bin/sh\necho '" + output + "'\n") }

// setUp gives the test an empty PATH and cache.
func setUp(t *testing.T) (finder Finder, path string, progress *strings.Builder) {
	path, progress = t.TempDir(), new(strings.Builder)
	t.Setenv("PATH", path)
	return Finder{CacheDir: t.TempDir(), Progress: progress}, path, progress
}

// serve makes a local server the program's makers, and counts its requests.
func serve(t *testing.T, program *Program, file, sums []byte) *atomic.Int32 {
	requests := new(atomic.Int32)
	name := filepath.Base(program.release.url)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		requests.Add(1)
		switch {
		case request.URL.Path == "/"+name && file != nil:
			_, _ = w.Write(file)
		case request.URL.Path == "/sums":
			_, _ = w.Write(sums)
		default:
			http.NotFound(w, request)
		}
	}))
	t.Cleanup(server.Close)
	program.release.url, program.release.sumURL = server.URL+"/"+name, server.URL+"/sums"
	return requests
}

func sumOf(content []byte) []byte { return fmt.Appendf(nil, "%x", sha256.Sum256(content)) }

func archive(t *testing.T, member string, content []byte) []byte {
	var buffer bytes.Buffer
	zipper := gzip.NewWriter(&buffer)
	entries := tar.NewWriter(zipper)
	for _, name := range []string{"README", member} {
		require.NoError(t, entries.WriteHeader(&tar.Header{Name: name, Size: int64(len(content))}))
		_, err := entries.Write(content)
		require.NoError(t, err)
	}
	require.NoError(t, entries.Close())
	require.NoError(t, zipper.Close())
	return buffer.Bytes()
}

func TestProgramOnPathIsUsedOnlyIfItsVersionFits(t *testing.T) {
	for output, complaint := range map[string]string{
		"Client Version: v1.34.0":            "",
		"Client Version: v1.33.9":            "",
		"Client Version: v1.35.2":            "",
		"Client Version: v1.32.4":            "older than 1.33",
		"Client Version: v1.36.0":            "not older than 1.36",
		"Client Version: v1.34.1-dispatcher": "wrapper",
		"usage: kubectl":                     "gives its version as",
	} {
		t.Run(output, func(t *testing.T) {
			finder, path, progress := setUp(t)
			onPath := filepath.Join(path, "kubectl")
			require.NoError(t, os.WriteFile(onPath, script(output), 0o755))
			program, released := Kubectl, script("v1.34.3")
			serve(t, &program, released, sumOf(released))

			found, err := finder.Find(t.Context(), program)

			require.NoError(t, err)
			assert.Equal(t, complaint == "", found["kubectl"] == onPath)
			assert.Contains(t, progress.String(), complaint)
		})
	}
}

func TestReleaseIsDownloadedOnce(t *testing.T) {
	for _, program := range []Program{APIServer, Etcd, Helm, CoreDNS} {
		t.Run(program.Name, func(t *testing.T) {
			finder, _, _ := setUp(t)
			content := script(program.oldest.String() + ".0")
			file, sums := content, sumOf(content)
			if program.release.member != "" {
				file = archive(t, program.release.member, content)
				sums = fmt.Appendf(nil, "%s  another.zip\n%s  %s\n", sumOf(nil), sumOf(file), filepath.Base(program.release.url))
			}
			requests := serve(t, &program, file, sums)

			var all sync.WaitGroup
			for range 3 {
				all.Go(func() {
					found, err := Finder{CacheDir: finder.CacheDir, Progress: new(strings.Builder)}.Find(t.Context(), program)
					assert.NoError(t, err)
					saved, err := os.ReadFile(found[program.Name])
					assert.NoError(t, err)
					assert.Equal(t, content, saved)
				})
			}
			all.Wait()

			assert.EqualValues(t, 2, requests.Load(), "the sums and the file")
		})
	}
}

func TestBadDownloadIsRefusedAndNotKept(t *testing.T) {
	good, old := script("v1.34.3"), script("v1.20.0")
	for complaint, served := range map[string]struct{ file, sums []byte }{
		"is published":   {script("v1.34.3, altered"), sumOf(good)},
		"has no SHA-256": {good, []byte("0123  another-file\n")},
		"404":            {nil, sumOf(good)},
		"of no use":      {old, sumOf(old)},
	} {
		t.Run(complaint, func(t *testing.T) {
			finder, _, _ := setUp(t)
			program := Scheduler
			serve(t, &program, served.file, served.sums)

			_, err := finder.Find(t.Context(), program)

			require.ErrorContains(t, err, complaint)
			kept, err := os.ReadDir(finder.dir())
			require.NoError(t, err)
			assert.Empty(t, kept)
		})
	}
}

func TestMicromambaComesBeforeDownloads(t *testing.T) {
	finder, path, _ := setUp(t)
	micromamba := `#!/bin/sh
echo "$@" > "${0%/*}/arguments"
/bin/mkdir -p "$5/bin"
printf '#!/bin/sh\necho v1.34.3\n' > "$5/bin/kubelet"
/bin/chmod +x "$5/bin/kubelet"
`
	require.NoError(t, os.WriteFile(filepath.Join(path, "micromamba"), []byte(micromamba), 0o755))
	program := Kubelet
	requests := serve(t, &program, nil, nil)

	found, err := finder.Find(t.Context(), program)

	require.NoError(t, err)
	assert.FileExists(t, found["kubelet"])
	assert.Zero(t, requests.Load())
	arguments, err := os.ReadFile(filepath.Join(path, "arguments"))
	require.NoError(t, err)
	assert.Contains(t, string(arguments), "--override-channels --channel conda-forge kubernetes-node="+KubernetesVersion)
}
