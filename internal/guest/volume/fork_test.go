package volume

import (
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// podWith takes "volume" or "volume:path". A name's first letter says whether it is on disk, in
// memory, of files or still without content.
func podWith(mounts ...string) *podv1.Pod {
	container := &podv1.Container{Name: "main"}
	pod := &podv1.Pod{Containers: []*podv1.Container{container}}
	for _, mount := range mounts {
		name, path, mounted := strings.Cut(mount, ":")
		if mounted {
			container.Mounts = append(container.Mounts, &podv1.Mount{Volume: name, Path: path})
		}
		volume := &podv1.Volume{Name: name, Source: &podv1.Volume_Files{Files: &podv1.Files{KeepCurrent: name[0] == 'w'}}}
		if name[0] == 'd' || name[0] == 'm' {
			volume.Source = &podv1.Volume_EmptyDir{EmptyDir: &podv1.EmptyDir{InMemory: name[0] == 'm'}}
		}
		if Named(pod, name) == nil {
			pod.Volumes = append(pod.Volumes, volume)
		}
	}
	return pod
}

func TestMatch(t *testing.T) {
	original := podWith("f1:/a", "f1:/b", "f2:/c", "d1:/d", "d2", "f3")
	heirs, err := Match(original, podWith("d9:/d", "f1:/c", "f2:/b", "f2:/a", "d2", "f3"))
	require.NoError(t, err)
	names := map[string]string{}
	for name, heir := range heirs {
		names[name] = heir.Name
	}
	assert.Equal(t, map[string]string{"f1": "f2", "f2": "f1", "d1": "d9", "d2": "d2"}, names)

	for want, fork := range map[string]*podv1.Pod{
		"has 3 mounts, and had 4":            podWith("f1:/a", "f1:/b", "f2:/c"),
		"kind of volume that it had on /c":   podWith("f1:/a", "f1:/b", "f2:/other", "d1:/d"),
		"kind of volume that it had on /d":   podWith("f1:/a", "f1:/b", "f2:/c", "m1:/d"),
		"its volume on /b with other":        podWith("f1:/a", "f9:/b", "f2:/c", "d1:/d"),
		"its volume on /c with other":        podWith("f1:/a", "f1:/b", "f1:/c", "d1:/d"),
		`"w1" has no content to replace the`: podWith("w1:/a", "w1:/b", "f2:/c", "d1:/d"),
	} {
		_, err := Match(original, fork)
		assert.ErrorContains(t, err, want)
	}
}

func TestDiskVolumesMoveToTheirHeirs(t *testing.T) {
	dir := t.TempDir()
	set, original := NewSet(dir, t.TempDir()), podWith("d1:/a", "d2:/b", "d3")
	for _, volume := range original.Volumes {
		require.NoError(t, set.Ensure(volume, nil))
		require.NoError(t, os.WriteFile(set.Path(volume)+"/mark", []byte(volume.Name), 0o600))
	}
	heirs, err := Match(original, podWith("d2:/a", "d1:/b"))
	require.NoError(t, err)
	set.Bequeath(heirs)

	obstacle := dir + "/d1.moving"
	require.NoError(t, os.WriteFile(obstacle, nil, 0o600))
	require.Error(t, set.Settle())
	require.NoError(t, os.Remove(obstacle))
	require.NoError(t, set.Settle())
	assert.Equal(t, "d1 d2", read(t, dir+"/d2/mark")+" "+read(t, dir+"/d1/mark"))
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, entries, 2)
}

func TestExcerptIsRewrittenInPlace(t *testing.T) {
	set := NewSet("", t.TempDir())
	fill := func(files ...*podv1.File) { set.made["v"] = &directory{written: &podv1.Files{Files: files}} }
	at := func(subPath string) *podv1.Mount { return &podv1.Mount{Volume: "v", SubPath: subPath} }
	fill(file("token", "the old one"), file("tokens/a", "1"), file("tokens/b", "2"))
	for _, subPath := range []string{"", ".", "missing", "tok", "tokens/../token"} {
		excerpt, err := set.NewExcerpt(at(subPath), nil)
		require.NoError(t, err)
		assert.Nil(t, excerpt, subPath)
	}
	token, err := set.NewExcerpt(at("..data/token"), nil)
	require.NoError(t, err)
	tree, err := set.NewExcerpt(at("tokens/"), nil)
	require.NoError(t, err)
	mounted, err := os.Open(token.Path())
	require.NoError(t, err)
	defer mounted.Close()
	seen := func() string {
		content, err := io.ReadAll(io.NewSectionReader(mounted, 0, 100))
		require.NoError(t, err)
		return string(content)
	}
	assert.Equal(t, "the old one", seen())

	fill(file("token", "new"), file("tokens/b", "3"))
	require.NoError(t, set.Rewrite(token, at("token"), nil))
	require.NoError(t, set.Rewrite(tree, at("tokens"), nil))
	assert.Equal(t, "new", seen())
	assert.Equal(t, "3", read(t, tree.Path()+"/b"))
	assert.NoFileExists(t, tree.Path()+"/a")

	fill()
	require.NoError(t, set.Rewrite(token, at("token"), nil))
	assert.Empty(t, seen())

	path := tree.Path()
	require.NoError(t, tree.Remove())
	fill(file("tokens/b", "4"))
	require.NoError(t, set.Rewrite(tree, at("tokens"), nil))
	assert.NoDirExists(t, path)
}
