//go:build integration

package rootfs_test

import (
	"archive/tar"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

// mount checks a disk with e2fsck and mounts it, in a mount namespace that ends with the test's thread.
func mount(t *testing.T, disk string) (root string) {
	output, err := exec.Command("e2fsck", "-fn", disk).CombinedOutput()
	require.NoError(t, err, "%s", output)

	runtime.LockOSThread()
	require.NoError(t, unix.Unshare(unix.CLONE_NEWNS))
	require.NoError(t, unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
	mountPoint := t.TempDir()
	output, err = exec.Command("mount", "-t", rootfs.Filesystem, "-o", "loop,ro", disk, mountPoint).CombinedOutput()
	require.NoError(t, err, "%s", output)
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(mountPoint, 0)) })
	return filepath.Join(mountPoint, rootfs.Directory)
}

func TestKernelReadsTheDisk(t *testing.T) {
	const (
		bindService = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
		acl         = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xe8\x03\x00\x00" +
			"\x04\x00\x04\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x04\x00\xff\xff\xff\xff"
	)
	xattrs := map[string]string{"security.capability": bindService, "system.posix_acl_access": acl}
	for i, name := range []string{"user.aaaaaa", "user.z", "user.mm", "user.bbbb", "security.zz", "user.y"} {
		xattrs[name] = strings.Repeat(fmt.Sprint(i), 120)
	}
	modified := time.Date(2040, 1, 2, 3, 4, 5, 6, time.UTC)
	program := file("bin/program", "text").Owned(70_000, 4_000_000_000, 0o6755)
	program.ModTime, program.Format = modified, tar.FormatPAX
	large := strings.Repeat("0123456789abcdef", 140<<16) // more than one extent and one block group
	longTarget := strings.Repeat("long/", 100)
	entries := layer{
		dir(".").Owned(1, 2, 0o750), program, file("large", large), file("empty", ""), file("lost+found", "mine"),
		file("caf\xe9 \\ \n", "odd"), file("attributes", "").WithXattrs(xattrs), symlink("long", longTarget), file("one", "1"),
		dir("marked").WithXattrs(map[string]string{"trusted.overlay.opaque": "y", "com.apple.provenance": "x"}),
		{Header: tar.Header{Typeflag: tar.TypeChar, Name: "char", Mode: 0o666, Devmajor: 300, Devminor: 70_000}},
		{Header: tar.Header{Typeflag: tar.TypeBlock, Name: "block", Mode: 0o600, Devmajor: 7}},
		{Header: tar.Header{Typeflag: tar.TypeFifo, Name: "fifo", Mode: 0o600}},
	}
	for i := range 3000 {
		entries = append(entries, file(fmt.Sprint("many/file-", i), ""))
	}
	tree := newTree(t, roomy)
	require.NoError(t, apply(t, tree, entries, layer{link("two", "one")}))
	root := mount(t, writeDisk(t, tree))

	stat := func(name string) (info unix.Stat_t) {
		require.NoError(t, unix.Lstat(filepath.Join(root, name), &info))
		return info
	}
	for name, want := range map[string][3]uint32{
		".": {unix.S_IFDIR | 0o750, 1, 2}, "bin": {unix.S_IFDIR | 0o755}, "bin/program": {unix.S_IFREG | 0o6755, 70_000, 4_000_000_000},
		"char": {unix.S_IFCHR | 0o666}, "block": {unix.S_IFBLK | 0o600}, "fifo": {unix.S_IFIFO | 0o600},
	} {
		assert.Equal(t, want, [3]uint32{stat(name).Mode, stat(name).Uid, stat(name).Gid}, name)
	}
	assert.Equal(t, unix.NsecToTimespec(modified.UnixNano()), stat("bin/program").Mtim)
	assert.Equal(t, unix.Mkdev(300, 70_000), stat("char").Rdev)
	assert.Equal(t, stat("one").Ino, stat("two").Ino)
	assert.EqualValues(t, 2, stat("one").Nlink)
	for name, want := range map[string]string{"large": large, "empty": "", "lost+found": "mine", "caf\xe9 \\ \n": "odd", "two": "1"} {
		content, err := os.ReadFile(filepath.Join(root, name))
		require.NoError(t, err)
		assert.True(t, want == string(content), name)
	}
	target, err := os.Readlink(filepath.Join(root, "long"))
	require.NoError(t, err)
	assert.Equal(t, longTarget, target)
	many, err := os.ReadDir(filepath.Join(root, "many"))
	require.NoError(t, err)
	assert.Len(t, many, 3000)

	buffer := make([]byte, 4096)
	for name, want := range xattrs {
		size, err := unix.Getxattr(filepath.Join(root, "attributes"), name, buffer)
		require.NoError(t, err, name)
		assert.Equal(t, want, string(buffer[:size]), name)
	}
	size, err := unix.Listxattr(filepath.Join(root, "marked"), buffer)
	require.NoError(t, err)
	assert.Empty(t, string(buffer[:size]))
}

func TestDiskFromDirectory(t *testing.T) {
	source := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(source, "program"), []byte("text"), 0o755))
	require.NoError(t, os.Symlink("program", filepath.Join(source, "alias")))
	content, err := os.ReadFile(filepath.Join(mount(t, imagetest.Disk(t, source)), "alias"))
	require.NoError(t, err)
	assert.Equal(t, "text", string(content))
}
