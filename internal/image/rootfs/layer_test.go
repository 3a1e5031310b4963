package rootfs_test

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

var (
	file    = imagetest.File
	dir     = imagetest.Dir
	symlink = imagetest.Symlink
	link    = imagetest.Link

	roomy = rootfs.Limits{Bytes: 1 << 30, Entries: 100_000}
)

type layer = []imagetest.Entry

func newTree(t testing.TB, limits rootfs.Limits) *rootfs.Tree {
	tree, err := rootfs.New(t.TempDir(), limits)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, tree.Close()) })
	return tree
}

func apply(t require.TestingT, tree *rootfs.Tree, layers ...layer) error {
	for _, entries := range layers {
		if err := tree.Apply(context.Background(), bytes.NewReader(imagetest.Tar(t, entries...))); err != nil {
			return err
		}
	}
	return nil
}

// list describes each entry below the root in a line, and checks that the tree is well formed.
func list(t require.TestingT, tree *rootfs.Tree) (lines []string) {
	var flattened bytes.Buffer
	require.NoError(t, tree.WriteArchive(&flattened))
	kinds := map[string]byte{".": tar.TypeDir}
	for archive := tar.NewReader(&flattened); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return lines
		}
		require.NoError(t, err)
		require.Equal(t, path.Clean(header.Name), header.Name)
		require.NotContains(t, kinds, header.Name)
		require.EqualValues(t, tar.TypeDir, kinds[path.Dir(header.Name)], "the parent of %q", header.Name)
		kinds[header.Name] = header.Typeflag
		if header.Name == rootfs.Directory {
			continue
		}
		line, inside := strings.CutPrefix(header.Name, rootfs.Directory+"/")
		require.True(t, inside, header.Name)
		switch header.Typeflag {
		case tar.TypeDir:
			line += "/"
		case tar.TypeSymlink:
			line += " -> " + header.Linkname
		case tar.TypeLink:
			require.Contains(t, kinds, header.Linkname)
			line += " == " + strings.TrimPrefix(header.Linkname, rootfs.Directory+"/")
		default:
			content, err := io.ReadAll(archive)
			require.NoError(t, err)
			line += ": " + string(content)
		}
		if header.Uid != 0 {
			line += fmt.Sprintf(" (%d:%d %o)", header.Uid, header.Gid, header.Mode)
		}
		lines = append(lines, line)
	}
}

func TestLayersFlatten(t *testing.T) {
	for name, test := range map[string]struct {
		layers []layer
		want   []string
	}{
		"names are cleaned": {
			[]layer{{dir("./"), file("/a", "1"), file("./b/../c", "2"), dir("d//")}},
			[]string{"a: 1", "c: 2", "d/"},
		},
		"missing parents belong to root": {
			[]layer{{dir("a").Owned(7, 8, 0o700), file("a/b/c", "1")}},
			[]string{"a/ (7:8 700)", "a/b/", "a/b/c: 1"},
		},
		"a repeated directory keeps its files": {
			[]layer{{file("a/b", "1")}, {dir("a").Owned(7, 8, 0o1777)}},
			[]string{"a/ (7:8 1777)", "a/b: 1"},
		},
		"types replace each other": {
			[]layer{{file("a/b", "1"), file("c", "2"), symlink("d", "a")}, {file("a", "3"), dir("c"), dir("d")}},
			[]string{"a: 3", "c/", "d/"},
		},
		"a file replaces a link and not its target": {
			[]layer{{file("a", "1"), symlink("b", "a")}, {file("b", "2")}},
			[]string{"a: 1", "b: 2"},
		},
		"whiteouts hide files and trees": {
			[]layer{{file("a/b/c", "1"), file("d", "2"), file("e", "3")}, {file(".wh.a", ""), file(".wh.d", ""), file("x/.wh.y", ""), file("e/.wh.y", "")}},
			[]string{"e: 3"},
		},
		"a whiteout spares its own layer": {
			[]layer{{file("a/old", "1")}, {file("a/new", "2"), file(".wh.a", "")}},
			[]string{"a/", "a/new: 2"},
		},
		"a hidden directory comes back empty": {
			[]layer{{file("a/old", "1")}, {file(".wh.a", "")}, {dir("a")}},
			[]string{"a/"},
		},
		"an opaque marker works wherever it is in its layer": {
			[]layer{
				{file("a/old", "1"), file("a/sub/old", "1"), file("b", "1")},
				{file("a/before", "2"), file("a/sub/new", "2"), file("a/.wh..wh..opq", ""), file("a/after", "2")},
			},
			[]string{"a/", "a/after: 2", "a/before: 2", "a/sub/", "a/sub/new: 2", "b: 1"},
		},
		"entries follow linked directories": {
			[]layer{
				{file("usr/lib/old", "1"), symlink("lib", "usr/lib"), symlink("var/run", "/run"), symlink("var/lock", "../run/lock")},
				{file("lib/new", "2"), file("lib/.wh.old", ""), file("var/run/pid", "3"), file("var/lock/x", "4"), link("z", "lib/new")},
			},
			[]string{
				"lib -> usr/lib", "run/", "run/lock/", "run/lock/x: 4", "run/pid: 3", "usr/", "usr/lib/", "usr/lib/new: 2",
				"var/", "var/lock -> ../run/lock", "var/run -> /run", "z == usr/lib/new",
			},
		},
		"a hard link outlives its first name": {
			[]layer{{file("a", "1"), file("x", "2")}, {link("b", "a"), link("c", "/b"), link("y", "x")}, {file(".wh.a", ""), file("x", "3")}},
			[]string{"b: 1", "c == b", "x: 3", "y: 2"},
		},
		"a link that points outside is only text": {
			[]layer{{symlink("a", "../../etc/passwd")}},
			[]string{"a -> ../../etc/passwd"},
		},
		"AUFS bookkeeping is left out": {
			[]layer{{dir(".wh..wh.plnk"), file(".wh..wh.plnk/1.2", "x"), file(".wh..wh.aufs", ""), file("a", "1")}},
			[]string{"a: 1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			tree := newTree(t, roomy)
			require.NoError(t, apply(t, tree, test.layers...))
			assert.Equal(t, test.want, list(t, tree))
		})
	}
}

func TestBadLayersAreRefused(t *testing.T) {
	for name, test := range map[string]struct {
		entries layer
		want    error
	}{
		"name above the root":      {layer{file("../a", "")}, rootfs.ErrEscapes},
		"absolute name above it":   {layer{file("/a/../../b", "")}, rootfs.ErrEscapes},
		"hard link above it":       {layer{link("a", "../etc/passwd")}, rootfs.ErrEscapes},
		"write through a link":     {layer{symlink("a", "../.."), file("a/b", "")}, rootfs.ErrEscapes},
		"whiteout through a link":  {layer{symlink("a", ".."), file("a/.wh.b", "")}, rootfs.ErrEscapes},
		"whiteout of the parent":   {layer{file(".wh...", "")}, rootfs.ErrEscapes},
		"link loop":                {layer{symlink("a", "b"), symlink("b", "a"), file("a/c", "")}, syscall.ELOOP},
		"file as a parent":         {layer{file("a", ""), file("a/b", "")}, syscall.ENOTDIR},
		"hard link to nothing":     {layer{link("a", "b")}, fs.ErrNotExist},
		"hard link to a directory": {layer{dir("a"), link("a/b", "a")}, syscall.EISDIR},
		"long name":                {layer{file(strings.Repeat("a", 256), "")}, syscall.ENAMETOOLONG},
		"deep path through a link": {layer{symlink("a", strings.Repeat("b/", 2000)), file("a/"+strings.Repeat("c/", 100)+"d", "")}, syscall.ENAMETOOLONG},
	} {
		t.Run(name, func(t *testing.T) {
			assert.ErrorIs(t, apply(t, newTree(t, roomy), test.entries), test.want)
		})
	}
}

func TestLimitsCoverAllLayersTogether(t *testing.T) {
	limits := rootfs.Limits{Bytes: 1 << 20, Entries: 5}
	half := layer{file("a", strings.Repeat("x", 600<<10))}
	require.NoError(t, apply(t, newTree(t, limits), half))
	assert.ErrorIs(t, apply(t, newTree(t, limits), half, half), rootfs.ErrTooLarge)
	assert.ErrorIs(t, apply(t, newTree(t, limits), layer{file("a/b/c/d/e/f", "")}), rootfs.ErrTooLarge)

	padded := imagetest.Gzip(t, make([]byte, 2<<20))
	assert.ErrorIs(t, newTree(t, limits).Apply(t.Context(), bytes.NewReader(padded)), rootfs.ErrTooLarge)
}

func TestSparseFilesCountAtFullSize(t *testing.T) {
	// Go writes no sparse files, so the records get their real names afterwards.
	entry := file("a", "x")
	entry.PAXRecords = map[string]string{"XXX.sparse.size": "2000000", "XXX.sparse.numblocks": "1", "XXX.sparse.map": "0,1"}
	sparse := bytes.ReplaceAll(imagetest.Tar(t, entry), []byte("XXX."), []byte("GNU."))
	require.NoError(t, newTree(t, roomy).Apply(t.Context(), bytes.NewReader(sparse)))
	small := newTree(t, rootfs.Limits{Bytes: 1 << 20, Entries: 5})
	assert.ErrorIs(t, small.Apply(t.Context(), bytes.NewReader(sparse)), rootfs.ErrTooLarge)
}

func TestCompressionDoesNotChangeTheDisk(t *testing.T) {
	plain := imagetest.Tar(t, file("a/b", "1").WithXattrs(map[string]string{"user.a": "1", "user.b": "2"}), link("c", "a/b"), file("d", "2"))
	skippableFrame := []byte("\x50\x2a\x4d\x18\x01\x00\x00\x00x")
	var first []byte
	for _, content := range [][]byte{plain, imagetest.Gzip(t, plain), imagetest.Zstd(t, plain), slices.Concat(skippableFrame, imagetest.Zstd(t, plain))} {
		tree := newTree(t, roomy)
		require.NoError(t, tree.Apply(t.Context(), bytes.NewReader(content)))
		disk, err := os.ReadFile(writeDisk(t, tree))
		require.NoError(t, err)
		if first == nil {
			first = disk
		}
		assert.True(t, bytes.Equal(first, disk))
	}
}

func TestTruncatedLayerIsRefused(t *testing.T) {
	plain := imagetest.Tar(t, file("a", strings.Repeat("x", 5000)))
	compressed := imagetest.Gzip(t, plain)
	for _, cut := range [][]byte{plain[:2000], compressed[:len(compressed)-4]} {
		assert.ErrorIs(t, newTree(t, roomy).Apply(t.Context(), bytes.NewReader(cut)), io.ErrUnexpectedEOF)
	}
}

func writeDisk(t testing.TB, tree *rootfs.Tree) string {
	disk, err := os.CreateTemp(t.TempDir(), "disk")
	require.NoError(t, err)
	defer disk.Close()
	require.NoError(t, tree.WriteDisk(t.Context(), disk))
	return disk.Name()
}

func FuzzLayers(f *testing.F) {
	base := imagetest.Tar(f, file("usr/lib/a", "1"), symlink("lib", "usr/lib"), link("b", "lib/a"), symlink("up", ".."))
	f.Add(base, imagetest.Tar(f, file("lib/.wh.a", ""), file("usr/.wh..wh..opq", ""), dir("b")))
	f.Add(imagetest.Gzip(f, base), imagetest.Zstd(f, imagetest.Tar(f, file("up/x", ""))))
	f.Add(base, imagetest.Tar(f, file("c", "2").WithXattrs(map[string]string{"user.a": strings.Repeat("x", 200), "user.bb": strings.Repeat("y", 200)})))
	f.Fuzz(func(t *testing.T, lower, upper []byte) {
		tree := newTree(t, rootfs.Limits{Bytes: 1 << 20, Entries: 1000})
		if tree.Apply(t.Context(), bytes.NewReader(lower)) != nil || tree.Apply(t.Context(), bytes.NewReader(upper)) != nil {
			return
		}
		list(t, tree)
		disk, err := os.CreateTemp(t.TempDir(), "disk")
		require.NoError(t, err)
		defer disk.Close()
		if err := tree.WriteDisk(t.Context(), disk); err != nil {
			require.ErrorContains(t, err, "could not fit xattr")
		}
	})
}
