package spool

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzOutput checks that any output, however it is cut, becomes bounded lines that give it back.
func FuzzOutput(f *testing.F) {
	f.Add([]byte("one\r\ntwo\n\nthree"), uint16(4), uint16(0))
	f.Add([]byte("\n"), uint16(0), uint16(maxLine))
	f.Add([]byte("\r\n"), uint16(1), uint16(maxLine+1))
	f.Fuzz(func(t *testing.T, output []byte, cut, padding uint16) {
		output = output[:min(len(output), 4096)]
		start := bytes.Repeat([]byte("x"), int(padding))
		s := New(t.TempDir())
		writer, at := s.Writer("stdout"), int(cut)%(len(output)+1)
		for _, piece := range [][]byte{start, output[:at], output[at:]} {
			_, _ = writer.Write(piece)
		}
		writer.Flush()
		s.Close()

		_, log := readAll(t, s, 0)
		for line := range strings.Lines(log) {
			require.LessOrEqual(t, len(line), maxPrefix+maxLine)
		}
		// As under containerd, a line's ending loses its carriage return.
		want := strings.ReplaceAll(string(start)+string(output), "\r\n", "\n")
		require.Equal(t, want, text(log))
		require.True(t, strings.HasSuffix(want, string(s.Tail(10, 100))))
	})
}
