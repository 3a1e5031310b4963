package image

import (
	"crypto/sha512"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

const servedDisk = "a disk that is no multiple of a block"

// serveDisk returns the image of a path on a server that has the disk at /disk, and counts requests.
func serveDisk(t *testing.T) (at func(path string) *podv1.Image, requests *atomic.Int64) {
	requests = new(atomic.Int64)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		switch requests.Add(1); request.URL.Path {
		case "/disk":
			_, _ = io.WriteString(w, servedDisk)
		case "/other":
			_, _ = io.WriteString(w, strings.ToUpper(servedDisk))
		case "/latest":
			http.Redirect(w, request, "/disk", http.StatusFound)
		case "/banner":
			conn, _, err := http.NewResponseController(w).Hijack()
			if assert.NoError(t, err) {
				_, _ = io.WriteString(conn, "220 private mail server\r\n")
				_ = conn.Close()
			}
		default:
			http.NotFound(w, request)
		}
	}))
	t.Cleanup(server.Close)
	return func(path string) *podv1.Image {
		return &podv1.Image{Reference: fmt.Sprintf("%s%s@sha512:%x", server.URL, path, sha512.Sum512([]byte(servedDisk))), Download: true}
	}, requests
}

func TestADiskIsDownloadedOnceAndOnlyItsURLLeadsToIt(t *testing.T) {
	at, requests := serveDisk(t)
	store := openStore(t, Config{})
	image := mustPull(t, store, "pod", at("/latest"))
	file, err := os.Open(image.DiskPath)
	require.NoError(t, err)
	defer file.Close()
	offset, size, err := rootfs.LocateDisk(file)
	require.NoError(t, err)
	content, err := io.ReadAll(io.NewSectionReader(file, offset, size))
	require.NoError(t, err)
	assert.Equal(t, servedDisk, string(content))

	before := requests.Load()
	assert.True(t, store.Present(at("/latest")))
	assert.Equal(t, image.DiskPath, mustPull(t, store, "another", at("/latest")).DiskPath)
	assert.Equal(t, before, requests.Load())
	assert.ErrorIs(t, pullError(t, store, spec(image.ID, podv1.PullPolicy_PULL_POLICY_NEVER)), ErrNeverPull)
	assert.ErrorIs(t, pullError(t, store, spec(at("/latest").Reference, ifNotPresent)), ErrInvalidName, "a container's image is no URL")
}

func TestADownloadThatFailsSaysWhyAndKeepsNothing(t *testing.T) {
	at, requests := serveDisk(t)
	for cause, test := range map[string]struct {
		path   string
		config Config
		asks   int64
	}{
		"does not have the checksum":        {"/other", Config{}, 1},
		"the server answered 404 Not Found": {"/missing", Config{}, 1},
		"gave no answer in HTTP":            {"/banner", Config{}, 1},
		"passes the limit of 10 bytes":      {"/disk", Config{MaxImageBytes: 10}, 1},
		"pods may not reach":                {"/disk", Config{BlockedRanges: OwnRanges(netip.MustParseAddr("192.0.2.1"))}, 0},
		"only from images.test":             {"/disk", Config{DiskURLHosts: []string{"images.test"}}, 0},
	} {
		requests.Store(0)
		store := openStore(t, test.config)
		assert.ErrorContains(t, pullError(t, store, at(test.path)), cause)
		assert.Equal(t, test.asks, requests.Load(), cause)
		assert.Empty(t, store.Cached())
		left, err := os.ReadDir(store.path(scratchDir))
		require.NoError(t, err)
		assert.Empty(t, left)
	}
}
