//go:build integration

package guest_test

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
)

var endOfStdin = &podv1.StreamInput{Kind: &podv1.StreamInput_CloseStdin{CloseStdin: true}}

func stdin(text string) *podv1.StreamInput {
	return &podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: []byte(text)}}
}

func (p *pod) send(stream *guestlink.Stream, inputs ...*podv1.StreamInput) *guestlink.Stream {
	p.Helper()
	for _, input := range inputs {
		require.NoError(p, stream.Send(input))
	}
	return stream
}

func attachTarget(container string) *podv1.StreamTarget {
	return &podv1.StreamTarget{Kind: &podv1.StreamTarget_Attach_{Attach: &podv1.StreamTarget_Attach{Container: container, Stdin: true}}}
}

func TestStreams(t *testing.T) {
	resize := &podv1.StreamInput{Kind: &podv1.StreamInput_Resize_{Resize: &podv1.StreamInput_Resize{Columns: 101, Rows: 33}}}
	p := newPod(t, never,
		shell("main", `exec nc -ll -p 7000 -e tr a-z A-Z`, &podv1.Container{
			WorkingDir: "/tmp", Env: []*podv1.EnvVar{{Name: "A", Value: []byte("b")}}, Security: &podv1.Security{User: new(uint32(1000))},
		}),
		shell("once", `wc -c`, &podv1.Container{Stdin: true, StdinOnce: true}),
		shell("terminal", `read line; echo "$line" $(stty size) $TERM`, &podv1.Container{Stdin: true, Tty: true}),
	)
	p.sync()
	p.awaitRunning("terminal")

	assert.Equal(t, result{stdout: lines("1000 /tmp b", "nc"), stderr: "problem\n", code: 5}, p.collect(p.open(
		execTarget("main", false, false, "sh", "-c", `until netstat -ltn | grep -q 7000; do :; done
			cat; echo $(id -u) $PWD $A; cat /proc/1/comm; echo problem > /dev/stderr; exit 5`))))
	assert.Equal(t, result{stdout: "go\r\n33 101\r\n/dev/pts/0\r\n"}, p.collect(p.send(p.open(
		execTarget("main", true, true, "sh", "-c", "read line; stty size; tty")), resize, stdin("go\n"))))
	assert.Equal(t, result{stdout: "back\r\n"}, p.collect(p.open(
		execTarget("main", false, true, "sh", "-c", "exec <&- >&- 2>&-; sleep 0.5; echo back >/dev/tty"))), "a terminal can be closed and opened again")
	assert.Equal(t, "left\n", p.sh("main", "sleep 9999 & echo left"), "a leftover process does not hold the stream open")

	bulk := make([]byte, 4<<20)
	_, _ = rand.Read(bulk)
	echo := p.open(execTarget("main", true, false, "cat"))
	go func() {
		for piece := range slices.Chunk(bulk, guestlink.MaxData) {
			assert.NoError(t, echo.Send(stdin(string(piece))))
		}
		assert.NoError(t, echo.Send(endOfStdin))
	}()
	assert.True(t, p.collect(echo).stdout == string(bulk), "the bytes come back as they went")

	port := func(number uint32) *podv1.StreamTarget {
		return &podv1.StreamTarget{Kind: &podv1.StreamTarget_Port{Port: number}}
	}
	assert.Equal(t, result{stdout: "HELLO"}, p.collect(p.send(p.open(port(7000)), stdin("hello"), endOfStdin)))
	assert.Equal(t, result{stdout: "5\n"}, p.collect(p.send(p.open(attachTarget("once")), stdin("hello"), endOfStdin)))
	assert.Equal(t, result{stdout: "hi\r\nhi 33 101 xterm\r\n"}, p.collect(p.send(p.open(attachTarget("terminal")), resize, stdin("hi\n"))))
	assert.Equal(t, lines("hi", "hi 33 101 xterm"), p.log("terminal"))

	for message, target := range map[string]*podv1.StreamTarget{
		"connection refused":             port(7001),
		`"once" is not running`:          execTarget("once", false, false, "true"),
		"executable file not found":      execTarget("main", false, false, "nonesuch"),
		`starts with "a" holds a NUL`:    execTarget("main", false, false, "echo", "a\x00b"),
		`container "nonesuch" is not ru`: attachTarget("nonesuch"),
	} {
		_, err := collect(p.open(target))
		assert.ErrorContains(t, err, message)
	}
}

func TestNoLogLineIsLostWhileHostdRestarts(t *testing.T) {
	const count = 40_000
	padding := strings.Repeat("x", 60)
	p := newPod(t, never, shell("main", fmt.Sprintf(`seq %d | sed 's/$/ %s/'`, count, padding)))
	p.sync()

	var text strings.Builder
	request := &guestv1.ReadLog{Container: "main"}
	for sessions := 1; ; sessions++ {
		start := request.Offset
		err := p.link.ReadLog(p.ctx, request, func(chunk *guestv1.LogChunk) error {
			if request.Offset-start > 700<<10 {
				p.link.Close() // in mid-stream, with more on its way
				return errEnough
			}
			require.Equal(t, request.Offset, chunk.Offset)
			text.WriteString(logText(chunk.Lines))
			request.Offset += uint64(len(chunk.Lines))
			return nil
		})
		if err == nil {
			assert.Greater(t, sessions, 3)
			break
		}
		require.ErrorIs(t, err, errEnough)
		p.connect()
	}
	var want strings.Builder
	for i := range count {
		fmt.Fprintln(&want, i+1, padding)
	}
	assert.True(t, want.String() == text.String(), "every line, once and in order")
}
