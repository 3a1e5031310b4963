package podlog

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func logIn(dir string) (*Pod, *Log) {
	layout := Layout{Dir: filepath.Join(dir, "pods"), LinkDir: filepath.Join(dir, "links"), MaxFileBytes: 64, MaxFiles: 5}
	pod := layout.Pod(Identity{Namespace: "team", Name: "web", UID: "uid-1"}, filepath.Join(dir, "cursors"))
	return pod, pod.Log(Run{"main", 1})
}

// testdata/v1 has a log that was rotated, and whose guest dropped some lines.
func TestALogOfVersion1GoesOn(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	pod, log := logIn(dir)
	defer pod.Close()
	offset, err := log.Offset()
	require.NoError(t, err)
	assert.EqualValues(t, 1046, offset)
	_, err = log.Append(offset, []byte("2026-01-02T03:04:08.000000000Z stdout F four\n"))
	require.NoError(t, err)
	var text strings.Builder
	require.NoError(t, log.Read(t.Context(), ReadOptions{}, &text))
	assert.Equal(t, "one\ntwo\nthree\nfour\n", text.String())
}

func TestANewerCursorIsRefusedUntouched(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/v1")))
	path, newer := filepath.Join(dir, "cursors/main.1"), `{"version":2,"position":"another shape"}`
	require.NoError(t, os.WriteFile(path, []byte(newer), 0o600))
	pod, log := logIn(dir)
	defer pod.Close()
	_, err := log.Append(2000, []byte("2026-01-02T03:04:08.000000000Z stdout F four\n"))
	assert.ErrorContains(t, err, "it has version 2")
	kept, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, newer, string(kept))
}
