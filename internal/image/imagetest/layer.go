package imagetest

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"io"
	"runtime"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
)

// Entry is one member of a layer.
type Entry struct {
	tar.Header
	Content string
}

// File is a regular file with mode 0644.
func File(name, content string) Entry {
	return Entry{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644}, content}
}

// Dir is a directory with mode 0755.
func Dir(name string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755}}
}

// Symlink is a symbolic link.
func Symlink(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

// Link is a hard link to a file with mode 0644.
func Link(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target, Mode: 0o644}}
}

// Owned returns the entry with another owner and mode.
func (e Entry) Owned(uid, gid int, mode int64) Entry {
	e.Uid, e.Gid, e.Mode = uid, gid, mode
	return e
}

// WithXattrs returns the entry with extended attributes.
func (e Entry) WithXattrs(xattrs map[string]string) Entry {
	e.PAXRecords = map[string]string{}
	for name, value := range xattrs {
		e.PAXRecords["SCHILY.xattr."+name] = value
	}
	return e
}

// Tar returns an uncompressed layer.
func Tar(t require.TestingT, entries ...Entry) []byte {
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	for _, entry := range entries {
		entry.Size = int64(len(entry.Content))
		require.NoError(t, archive.WriteHeader(&entry.Header))
		_, err := io.WriteString(archive, entry.Content)
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return layer.Bytes()
}

// Gzip compresses a layer.
func Gzip(t testing.TB, layer []byte) []byte {
	var compressed bytes.Buffer
	writer, err := gzip.NewWriterLevel(&compressed, gzip.BestSpeed)
	require.NoError(t, err)
	_, err = writer.Write(layer)
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	return compressed.Bytes()
}

// Zstd compresses a layer.
func Zstd(t testing.TB, layer []byte) []byte {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest))
	require.NoError(t, err)
	return encoder.EncodeAll(layer, nil)
}

// Image returns an OCI image for this machine. Layers that are not compressed yet get gzip.
func Image(t testing.TB, config v1.Config, layers ...[]byte) v1.Image {
	t.Helper()
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: v1.RootFS{Type: "layers"},
	})
	require.NoError(t, err)
	for _, content := range layers {
		mediaType := types.OCILayer
		if bytes.HasPrefix(content, []byte("\x28\xb5\x2f\xfd")) {
			mediaType = types.OCILayerZStd
		} else if !bytes.HasPrefix(content, []byte("\x1f\x8b")) {
			content = Gzip(t, content)
		}
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(mediaType))
		require.NoError(t, err)
		image, err = mutate.AppendLayers(image, layer)
		require.NoError(t, err)
	}
	return image
}
