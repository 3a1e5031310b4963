package spool

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/vmpool/vmpool/internal/guestlink"
)

// readAll returns where the log resumed and what followed, which must have no gap.
func readAll(t *testing.T, s *Spool, offset uint64) (start uint64, log string) {
	var all []byte
	require.NoError(t, s.Follow(t.Context(), offset, func(at uint64, lines []byte) error {
		if all == nil {
			start = at
		}
		require.Equal(t, start+uint64(len(all)), at)
		require.LessOrEqual(t, len(lines), guestlink.MaxData)
		all = append(all, lines...)
		return nil
	}))
	return start, string(all)
}

func text(log string) string {
	var out strings.Builder
	for line := range strings.Lines(log) {
		fields := strings.SplitN(line, " ", 4)
		out.WriteString(strings.TrimSuffix(fields[3], "\n"))
		if fields[2] == "F" {
			out.WriteByte('\n')
		}
	}
	return out.String()
}

// flood writes numbered lines of 1 KiB, closes the spool and returns them.
func flood(s *Spool, bytes int) string {
	var all strings.Builder
	writer := s.Writer("stdout")
	for i := range bytes >> 10 {
		line := fmt.Sprintf("%07d%s\n", i, strings.Repeat("x", 1016))
		all.WriteString(line)
		_, _ = writer.Write([]byte(line))
	}
	s.Close()
	return all.String()
}

func TestFormat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(t.TempDir())
		out, errs := s.Writer("stdout"), s.Writer("stderr")
		_, _ = out.Write([]byte("one\r\n\ntw"))
		_, _ = errs.Write([]byte("problem\n"))
		_, _ = out.Write([]byte("o\nrest"))
		out.Flush()
		s.Close()
		_, log := readAll(t, s, 0)
		assert.Equal(t, "@ stdout F one\n@ stdout F \n@ stderr F problem\n@ stdout F two\n@ stdout P rest\n",
			strings.ReplaceAll(log, "2000-01-01T00:00:00.000000000Z", "@"))
		assert.Equal(t, "two\nrest", string(s.Tail(2, 100)))
		assert.Equal(t, "est", string(s.Tail(2, 3)))
	})
}

func TestTextSurvivesAnySplitting(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(r *rapid.T) {
		s := New(dir)
		writer, want := s.Writer("stdout"), ""
		for _, size := range rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, maxLine - 1, maxLine, maxLine + 1, 5 * maxLine}), 0, 6).Draw(r, "sizes") {
			piece := strings.Repeat("x", size) + rapid.SampledFrom([]string{"", "\n", "\n\ny"}).Draw(r, "end")
			_, _ = writer.Write([]byte(piece))
			want += piece
			if rapid.Bool().Draw(r, "frozen") {
				writer.Flush()
			}
		}
		writer.Flush()
		s.Close()
		_, log := readAll(t, s, 0)
		require.True(r, want == text(log))
		for line := range strings.Lines(log) {
			require.LessOrEqual(r, len(line), maxLine+maxPrefix)
		}
	})
}

func TestSlowReaderThatKeepsDyingLosesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		dir   string
		bytes int
	}{"round the ring": {t.TempDir(), capacity + 4<<20}, "no disk": {"/dev/null", 3 << 20}} {
		synctest.Test(t, func(t *testing.T) {
			s := New(c.dir)
			written := make(chan string, 1)
			go func() { written <- flood(s, c.bytes) }()
			var stored []byte
			for err := errors.New("not started"); err != nil; {
				time.Sleep(Patience - time.Second)
				var received []byte
				err = s.Follow(t.Context(), uint64(len(stored)), func(at uint64, lines []byte) error {
					require.EqualValues(t, len(stored)+len(received), at, name)
					if len(received) > 1<<20 {
						return errors.New("died")
					}
					received = append(received, lines...)
					return nil
				})
				if err != nil { // what was on its way is lost
					received = received[:strings.LastIndexByte(string(received[:len(received)-320<<10]), '\n')+1]
				}
				stored = append(stored, received...)
			}
			assert.True(t, <-written == text(string(stored)), name)
		})
	}
}

func TestWithNoReaderTheWriterWaitsOnceAndOldLinesGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, began := New(t.TempDir()), time.Now()
		written := flood(s, capacity+2<<20)
		assert.Equal(t, Patience, time.Since(began))
		assert.LessOrEqual(t, s.inMemory, memoryBytes)

		start, log := readAll(t, s, 0)
		assert.Positive(t, start)
		assert.InDelta(t, capacity, len(log), guestlink.MaxData)
		assert.True(t, strings.HasSuffix(written, text(log)))
		s.Discard()
		assert.Nil(t, s.ring)
	})
}
