package qmp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// serve plays QEMU. It gives answer each command but the negotiation, with the descriptors that
// came with it, and sends what that returns, with the command's number for "ID".
func serve(t *testing.T, answer func(command string, fds []int) string) *Client {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	var ends [2]*net.UnixConn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "socket")
		conn, err := net.FileConn(file)
		require.NoError(t, errors.Join(err, file.Close()))
		t.Cleanup(func() { conn.Close() })
		ends[i] = conn.(*net.UnixConn)
	}
	go func() {
		server := ends[1]
		defer server.Close()
		fmt.Fprint(server, `{"return": {}, "id": 1}`+"\r\n"+`{"QMP": {"version": {}}}`+"\r\n")
		for {
			data, control := make([]byte, 4096), make([]byte, 64)
			n, controlBytes, _, _, err := server.ReadMsgUnix(data, control)
			var request struct {
				Execute string
				ID      int
			}
			if err != nil || json.Unmarshal(data[:n], &request) != nil {
				return
			}
			var passed []int
			if messages, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(messages) > 0 {
				passed, _ = unix.ParseUnixRights(&messages[0])
			}
			reply := `{"return": {}, "id": ID}` + "\n"
			if request.Execute != "qmp_capabilities" {
				reply = answer(request.Execute, passed)
			}
			if reply == "hang up" {
				return
			}
			fmt.Fprint(server, strings.ReplaceAll(reply, "ID", fmt.Sprint(request.ID)))
		}
	}()
	client, err := Open(t.Context(), ends[0])
	require.NoError(t, err)
	return client
}

func TestEventsBeforeAnAnswerAreKept(t *testing.T) {
	client := serve(t, func(string, []int) string {
		return `{"event": "STOP"}` + "\n" + `{"event": "MIGRATION", "data": {"status": "completed"}}` + "\n" +
			`{"return": {"status": "paused"}, "id": ID}` + "\n"
	})
	var answer, event struct{ Status string }
	require.NoError(t, client.Execute(t.Context(), "query-status", nil, &answer))
	require.NoError(t, client.NextEvent(t.Context(), "MIGRATION", &event))
	assert.Equal(t, "paused", answer.Status)
	assert.Equal(t, "completed", event.Status)
}

func TestARefusalLeavesTheClientUsable(t *testing.T) {
	client := serve(t, func(command string, _ []int) string {
		if command == "bad" {
			return `{"error": {"class": "CommandNotFound", "desc": "no such command"}, "id": ID}` + "\n"
		}
		return `{"return": {}, "id": ID}` + "\n"
	})
	var refused *Error
	require.ErrorAs(t, client.Execute(t.Context(), "bad", nil, nil), &refused)
	assert.Equal(t, "CommandNotFound", refused.Class)
	assert.NoError(t, client.Execute(t.Context(), "cont", nil, nil))
}

func TestAFileTravelsWithItsCommand(t *testing.T) {
	client := serve(t, func(_ string, fds []int) string {
		for _, fd := range fds {
			_, _ = unix.Write(fd, []byte("state"))
			unix.Close(fd)
		}
		return `{"return": {}, "id": ID}` + "\n"
	})
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	require.NoError(t, client.ExecuteWithFile(t.Context(), "getfd", Arguments{"fdname": "a"}, writer, nil))
	writer.Close()
	content, err := io.ReadAll(reader)
	require.NoError(t, err)
	assert.Equal(t, "state", string(content))
}

func TestASilentQEMUHoldsNobodyUp(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	client := serve(t, func(string, []int) string { cancel(); return "" })
	assert.ErrorIs(t, client.Execute(ctx, "cont", nil, nil), context.Canceled)
}

func TestWhatQEMUSendsIsBounded(t *testing.T) {
	for reply, want := range map[string]string{
		strings.Repeat(" ", 2*maxMessageBytes): "too long",
		"not JSON\n":                           "invalid character",
		"hang up":                              "unexpected EOF",
	} {
		client := serve(t, func(string, []int) string { return reply })
		assert.ErrorContains(t, client.Execute(t.Context(), "cont", nil, nil), want)
	}
	client := serve(t, func(string, []int) string {
		return strings.Repeat(`{"event": "RESET"}`+"\n", 10*maxQueuedEvents) + `{"return": {}, "id": ID}` + "\n"
	})
	require.NoError(t, client.Execute(t.Context(), "cont", nil, nil))
	assert.Len(t, client.events, maxQueuedEvents)
}
