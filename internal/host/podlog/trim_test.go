package podlog

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAPodsLogsStayWithinTheirLimitTogether(t *testing.T) {
	const limit, lineBytes = 64 << 10, 1 << 10
	dir := t.TempDir()
	pod := openPod(dir, identity, 16<<10, 3)
	defer pod.Close()
	pod.layout.MaxPodBytes = limit
	onDisk := func() (total int64) {
		files, _ := filepath.Glob(filepath.Join(dir, "pods/*/*/*"))
		for _, file := range files {
			info, err := os.Stat(file)
			require.NoError(t, err)
			total += info.Size()
		}
		return total
	}
	write := func(container string, lines int) *Log {
		log := pod.Log(Run{Container: container})
		for range lines {
			add(t, log, stored(strings.Repeat("x", lineBytes-len(stored("")))))
			require.NoError(t, pod.Grew(lineBytes))
			require.LessOrEqual(t, onDisk(), int64(limit))
		}
		return log
	}

	quiet, loud := write("quiet", 1), write("loud", 47)
	ended := write("ended", 15)
	ended.End()
	assert.EqualValues(t, 63*lineBytes, onDisk(), "nothing goes below the limit")

	for i := range 6 {
		write(fmt.Sprint("more-", i), 12)
	}
	assert.NotEmpty(t, text(t, quiet, ReadOptions{}), "the largest logs pay")
	assert.Empty(t, text(t, ended, ReadOptions{}))
	add(t, loud, stored("goes on"))
	assert.True(t, strings.HasSuffix(text(t, loud, ReadOptions{}), "goes on\n"))
	offset, err := openPod(dir, identity, 16<<10, 3).Log(Run{Container: "loud"}).Offset()
	require.NoError(t, err)
	assert.EqualValues(t, 47*lineBytes+len(stored("goes on")), offset)
}

func TestAChunkMayHaveItsLimitAndNoMore(t *testing.T) {
	log := openPod(t.TempDir(), identity, 1<<20, 2).Log(firstRun)
	defer log.End()
	longest := strings.Repeat("x", MaxChunkBytes-len(stored("")))
	_, err := log.Append(0, []byte(stored(longest+"x")))
	require.ErrorIs(t, err, ErrMalformed)
	add(t, log, stored(longest))
	assert.Equal(t, longest+"\n", text(t, log, ReadOptions{}))
}
