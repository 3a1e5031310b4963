package container

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestCommandLine(t *testing.T) {
	image := &guestv1.ImageConfig{Entrypoint: []string{"entry"}, Command: []string{"cmd"}}
	for _, c := range []struct{ command, args, want []string }{
		{nil, nil, []string{"entry", "cmd"}},
		{nil, []string{"arg"}, []string{"entry", "arg"}},
		{[]string{"own"}, nil, []string{"own"}},
		{[]string{"own"}, []string{"arg"}, []string{"own", "arg"}},
	} {
		got, err := commandLine(&podv1.Container{Command: c.command, Args: c.args}, image)
		require.NoError(t, err)
		assert.Equal(t, c.want, got)
	}
	_, err := commandLine(&podv1.Container{}, &guestv1.ImageConfig{Entrypoint: []string{""}})
	assert.ErrorContains(t, err, "no command")
}

func TestEnvironment(t *testing.T) {
	assert.Equal(t, []string{"PATH=/opt", "HOSTNAME=box", "A=pod=1", "HOME=/home"}, environment(
		&podv1.Container{Env: []*podv1.EnvVar{{Name: "A", Value: []byte("pod=1")}}},
		&guestv1.ImageConfig{Env: []string{"A=image", "PATH=/opt", "broken"}}, "box", "/home"))
}

func TestParseSignal(t *testing.T) {
	for text, want := range map[string]unix.Signal{"SIGQUIT": 3, "term": 15, "9": 9, "SIGRTMIN+3": 37, "SIGRTMAX": 64, "SIGRTMAX-1": 63, "SIGIOT": 6} {
		got, err := parseSignal(text)
		require.NoError(t, err)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"SIGNOPE", "0", "65", "SIG", "RTMAX+1"} {
		_, err := parseSignal(text)
		assert.Error(t, err, text)
	}
}

func TestImageLinksLeadOnlyIntoTheImage(t *testing.T) {
	image, volume := t.TempDir(), t.TempDir()+"/volume"
	require.NoError(t, os.MkdirAll(image+"/etc/data", 0o750))
	require.NoError(t, os.WriteFile(image+"/etc/data/file", []byte("inside"), 0o640))
	require.NoError(t, os.Link(image+"/etc/data/file", image+"/etc/data/twin"))
	require.NoError(t, os.Symlink("/etc/data/file", image+"/etc/data/link"))
	require.NoError(t, os.Symlink("../../../etc/data", image+"/data"))
	require.NoError(t, unix.Mkfifo(image+"/fifo", 0o600))

	content, err := readFromImage(image, "/data/link")
	require.NoError(t, err)
	assert.Equal(t, "inside", string(content))
	_, err = readFromImage(image, "/fifo")
	assert.ErrorContains(t, err, "not a regular file")

	require.NoError(t, copyFromImage(image, "/data", volume))
	var file unix.Stat_t
	require.NoError(t, unix.Stat(volume+"/file", &file))
	assert.EqualValues(t, unix.S_IFREG|0o640, file.Mode)
	assert.EqualValues(t, 2, file.Nlink)
	target, err := os.Readlink(volume + "/link")
	require.NoError(t, err)
	assert.Equal(t, "/etc/data/file", target)
}
