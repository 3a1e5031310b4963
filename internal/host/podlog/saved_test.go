package podlog

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACopySpansRotationsAndGapsAndCarriesOnElsewhere(t *testing.T) {
	pod := openPod(t.TempDir(), identity, 100, 3)
	log := pod.Log(firstRun)
	for i := range 7 {
		add(t, log, stored(fmt.Sprint(i)))
	}
	_, err := log.Append(5000, []byte(stored("after a gap")))
	require.NoError(t, err)
	end, err := log.Offset()
	require.NoError(t, err)
	want := text(t, log, ReadOptions{})
	log.End()

	copies, err := pod.Copy()
	require.NoError(t, err)
	defer copies.Close()
	_, err = log.Offset()
	require.ErrorIs(t, err, ErrEnded)
	require.NoError(t, pod.Remove())
	saved := copies[0]
	assert.Equal(t, end, saved.End)
	content, err := io.ReadAll(io.NewSectionReader(saved, 0, saved.Size))
	require.NoError(t, err)
	require.NoError(t, iotest.TestReader(io.NewSectionReader(saved, 0, saved.Size), content))
	var out strings.Builder
	require.NoError(t, ReadCopy(t.Context(), saved, saved.Size, ReadOptions{Follow: true}, &out))
	assert.Equal(t, want, out.String())

	dir := t.TempDir()
	junk := "not a line\n" + strings.Repeat("x", 2*MaxChunkBytes) + "\n"
	require.NoError(t, openPod(dir, identity, 1<<20, 3).Load(firstRun, strings.NewReader(junk+string(content)), saved.End))
	log = openPod(dir, identity, 1<<20, 3).Log(firstRun)
	missing, err := log.Append(end, []byte(stored("next")))
	require.NoError(t, err)
	assert.Zero(t, missing)
	assert.Equal(t, want+"next\n", text(t, log, ReadOptions{}))
}

func TestAFollowerGoesOnFromItsCursorOnAHostThatIsBehind(t *testing.T) {
	source, target := openPod(t.TempDir(), identity, 100, 10), openPod(t.TempDir(), identity, 1<<20, 10)
	var sent *Copy
	for i := range 6 {
		add(t, source.Log(firstRun), stored(fmt.Sprint(i)))
		if i == 2 || i == 3 {
			copies, err := source.Copy()
			require.NoError(t, err)
			require.NoError(t, target.Load(firstRun, copies[0].Since(sent), copies[0].End))
			copies.Close()
			sent = copies[0]
		}
	}
	var cursor uint64
	none := int64(0)
	require.Empty(t, text(t, source.Log(firstRun), ReadOptions{TailLines: &none, Mark: func(at uint64) { cursor = at }}))

	followed := make(chan string)
	log := target.Log(firstRun)
	require.Empty(t, text(t, log, ReadOptions{After: &cursor}))
	go func() { followed <- text(t, log, ReadOptions{After: &cursor, Follow: true}) }()
	for i := 4; i < 8; i++ {
		add(t, log, stored(fmt.Sprint(i)))
	}
	log.End()
	assert.Equal(t, "6\n7\n", <-followed)
	assert.Equal(t, "0\n1\n2\n3\n4\n5\n6\n7\n", text(t, log, ReadOptions{}))
}
