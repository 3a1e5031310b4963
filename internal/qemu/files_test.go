package qemu

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func TestASparseCopyHasTheSameBytes(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		source, err := os.Create(filepath.Join(dir, "source"))
		require.NoError(t, err)
		defer source.Close()
		require.NoError(t, source.Truncate(rapid.Int64Range(0, 200*pageBytes).Draw(t, "size")))
		for range rapid.IntRange(0, 5).Draw(t, "writes") {
			data := bytes.Repeat([]byte{rapid.ByteRange(0, 1).Draw(t, "byte")}, rapid.IntRange(1, 80*pageBytes).Draw(t, "length"))
			_, err := source.WriteAt(data, rapid.Int64Range(0, 200*pageBytes).Draw(t, "offset"))
			require.NoError(t, err)
		}
		want, err := os.ReadFile(source.Name())
		require.NoError(t, err)
		got := make([]byte, len(want))
		require.NoError(t, eachRun(source, func(offset int64, data []byte) error {
			require.Equal(t, len(data), copy(got[offset:], data))
			return nil
		}))
		require.True(t, bytes.Equal(want, got))
	})
}

func TestWrittenZerosBecomeHoles(t *testing.T) {
	source, err := newMemoryFile("zeros", 0)
	require.NoError(t, err)
	defer source.Close()
	_, err = source.Write(append(make([]byte, 4*mib), 1))
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "copy")
	require.NoError(t, writeSparse(path, source, 0o400))
	var info unix.Stat_t
	require.NoError(t, unix.Stat(path, &info))
	assert.EqualValues(t, 4*mib+1, info.Size)
	assert.Less(t, info.Blocks*512, int64(mib))
}

func TestAConsoleFloodIsBounded(t *testing.T) {
	dir := t.TempDir()
	c, err := openConsoleFile(dir)
	require.NoError(t, err)
	defer c.file.Close()
	for i := range 5000 {
		c.append(fmt.Appendf(nil, "%0100d\r\n", i))
	}
	c.append([]byte("\x1b[2Jpanic\xff\a\r\n"))

	stored, err := os.ReadFile(filepath.Join(dir, consoleFile))
	require.NoError(t, err)
	assert.Less(t, len(stored), 2*consoleKeptBytes)
	assert.True(t, bytes.Equal(c.content, stored))
	tail := c.tail()
	assert.LessOrEqual(t, len(tail), consoleTailBytes)
	assert.Regexp(t, `^\d{100}\n`, tail)
	assert.True(t, strings.HasSuffix(tail, "4999\n[2Jpanic"), tail)
}

func TestQEMUsMessagesAreBounded(t *testing.T) {
	buffer, err := newMessageBuffer()
	require.NoError(t, err)
	defer buffer.Close()
	_, err = buffer.WriteString("first")
	require.NoError(t, err)
	assert.Equal(t, "first", string(readMessages(buffer)))
	_, err = buffer.Write(make([]byte, messageBufferBytes))
	assert.Error(t, err)
}

func TestSocketsWorkUnderALongPath(t *testing.T) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("long,name=", 20))
	require.NoError(t, os.Mkdir(dir, 0o700))
	for range 2 {
		listener, err := listen(dir, agentSocket)
		require.NoError(t, err)
		conn, err := dial(t.Context(), dir, agentSocket)
		require.NoError(t, err)
		conn.Close()
		listener.Close()
	}
	info, err := os.Stat(filepath.Join(dir, agentSocket))
	require.NoError(t, err)
	assert.Zero(t, info.Mode().Perm()&0o077)
	_, err = dial(t.Context(), dir, agentSocket)
	assert.ErrorContains(t, err, dir)
}

func TestANewerRecordIsRefusedUntouched(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{recordFile: `{"version": 2, "uid": "elsewhere"}`, diskFile: "data"} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	_, err := Attach(dir, nil)
	assert.ErrorIs(t, err, errNewerFormat)
	assert.ErrorIs(t, Destroy(t.Context(), Config{StateDir: t.TempDir()}, dir), errNewerFormat)
	assert.ErrorIs(t, new(Launcher).vacate(t.Context(), dir), errNewerFormat)
	assert.FileExists(t, filepath.Join(dir, recordFile))
	assert.FileExists(t, filepath.Join(dir, diskFile))
}

func TestADamagedRecordLosesNoVMAndKeepsNoDisk(t *testing.T) {
	dir, want := t.TempDir(), record{versioned: currentVersion, ID: "pod", UID: 1234567}
	require.NoError(t, want.write(dir))
	require.NoError(t, os.WriteFile(filepath.Join(dir, diskFile), []byte("data"), 0o600))
	good, err := os.ReadFile(filepath.Join(dir, recordFile))
	require.NoError(t, err)
	for _, damaged := range []string{string(good[:20]), strings.Replace(string(good), "1234567", "1234568", 1)} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, recordFile), []byte(damaged), 0o600))
		got, err := readRecord(dir)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}

	require.NoError(t, os.Truncate(filepath.Join(dir, spareFile), 0))
	monitor, err := listen(dir, monitorSocket)
	require.NoError(t, err)
	assert.ErrorContains(t, new(Launcher).vacate(t.Context(), dir), "wrong checksum", "a second VM beside one that may run")
	require.NoError(t, monitor.Close())
	_, err = Attach(dir, nil)
	assert.ErrorIs(t, err, ErrNotRunning)
	require.NoError(t, Destroy(t.Context(), Config{StateDir: t.TempDir()}, dir))
	assert.NoDirExists(t, dir)
}
