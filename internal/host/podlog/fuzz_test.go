package podlog

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// textOf is what `kubectl logs` shows of each line that is one.
func textOf(content []byte) (texts []string) {
	for raw := range bytes.Lines(content) {
		if parsed, ok := parseLine(raw); ok {
			texts = append(texts, string(parsed.text))
		}
	}
	return texts
}

// FuzzAppend checks that a guest's chunks leave only whole lines, and an offset that a restart finds.
func FuzzAppend(f *testing.F) {
	line := []byte(stored("hello"))
	f.Add(line, uint64(len(line)), []byte(stamp+" stderr P part\n"))
	f.Add(line, uint64(0), append(bytes.Clone(line), line...))
	f.Add(line, uint64(7), line)
	f.Add([]byte("forged\n"), uint64(1<<63-1), line)
	f.Fuzz(func(t *testing.T, first []byte, offset uint64, second []byte) {
		dir := t.TempDir()
		pod := openPod(dir, identity, 1<<20, 2)
		defer pod.Close()
		log := pod.Log(firstRun)
		var accepted []byte
		var end uint64
		for i, chunk := range [][]byte{first, second} {
			at := uint64(i) * offset
			missing, err := log.Append(at, chunk)
			if err != nil {
				require.ErrorIs(t, err, ErrMalformed)
				continue
			}
			require.Equal(t, max(at, end)-end, missing)
			accepted = append(accepted, chunk[min(max(at, end)-at, uint64(len(chunk))):]...)
			end = max(end, at+uint64(len(chunk)))
		}
		require.Len(t, textOf(accepted), bytes.Count(accepted, []byte("\n")))

		restarted := openPod(dir, identity, 1<<20, 2)
		defer restarted.Close()
		found, err := restarted.Log(firstRun).Offset()
		require.NoError(t, err)
		require.Equal(t, end, found)
		require.Equal(t, strings.Join(textOf(accepted), ""), text(t, restarted.Log(firstRun), ReadOptions{}))
	})
}

// FuzzRead reads any file as a log, with any tail and limit.
func FuzzRead(f *testing.F) {
	f.Add([]byte(stored("a")+stamp+" stdout P b\n"+stored("c")), uint8(2), uint16(3))
	f.Add([]byte("junk\n\n"+stored("a")+"torn"), uint8(200), uint16(0))
	f.Fuzz(func(t *testing.T, content []byte, tail uint8, limit uint16) {
		content = content[:min(len(content), MaxChunkBytes)]
		var out strings.Builder
		options := ReadOptions{TailLines: new(int64(tail)), LimitBytes: new(int64(limit))}
		require.NoError(t, ReadCopy(t.Context(), bytes.NewReader(content), int64(len(content)), options, &out))

		var lines [][]byte
		for line := range bytes.Lines(content) {
			lines = append(lines, line)
		}
		want := strings.Join(textOf(bytes.Join(lines[max(0, len(lines)-int(tail)):], nil)), "")
		require.Equal(t, want[:min(len(want), int(limit))], out.String())
	})
}
