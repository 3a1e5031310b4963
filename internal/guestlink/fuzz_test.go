package guestlink

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// checkedCalls make each kind of call, and check what it promises its caller.
var checkedCalls = []func(*testing.T, *Client) error{
	func(t *testing.T, c *Client) error {
		reply, err := c.Hello(t.Context())
		assert.LessOrEqual(t, reply.GetProtocolVersion(), uint32(ProtocolVersion))
		return err
	},
	func(t *testing.T, c *Client) error { return c.Sync(t.Context(), named("pod")) },
	func(t *testing.T, c *Client) error {
		frozen, err := c.Freeze(t.Context())
		assert.Equal(t, err == nil, frozen.GetStatus() != nil)
		return err
	},
	func(t *testing.T, c *Client) error {
		usage, err := c.ReadUsage(t.Context())
		assert.Equal(t, err == nil, usage != nil)
		return err
	},
	func(t *testing.T, c *Client) error {
		return c.Watch(t.Context(), func(update *guestv1.Update) error {
			assert.LessOrEqual(t, len(update.Events), MaxEvents)
			assert.LessOrEqual(t, len(update.GetStatus().GetContainers()), maxContainers)
			return nil
		})
	},
	func(t *testing.T, c *Client) error {
		next := uint64(1)
		return c.ReadLog(t.Context(), &guestv1.ReadLog{Offset: next}, func(chunk *guestv1.LogChunk) error {
			assert.True(t, chunk.Offset >= next && bytes.HasSuffix(chunk.Lines, []byte("\n")) && len(chunk.Lines) <= MaxData, chunk)
			next = chunk.Offset + uint64(len(chunk.Lines))
			return nil
		})
	},
	func(t *testing.T, c *Client) error {
		stream, err := c.Stream(t.Context(), &podv1.StreamTarget{})
		for exited := false; err == nil; {
			var output *podv1.StreamOutput
			output, err = stream.Recv()
			assert.Equal(t, exited, errors.Is(err, io.EOF), "only an exit code ends a stream well")
			_, exited = output.GetKind().(*podv1.StreamOutput_ExitCode)
		}
		return err
	},
}

func everyAnswer(t testing.TB) (bodies [][]byte) {
	for _, response := range []*guestv1.Response{
		{Result: &guestv1.Response_Hello{Hello: &guestv1.HelloReply{ProtocolVersion: ProtocolVersion}}},
		{Result: &guestv1.Response_Done{Done: &guestv1.Done{}}},
		{Result: &guestv1.Response_Frozen{Frozen: &guestv1.Frozen{Status: &podv1.Status{}, Logs: []*guestv1.LogEnd{{Offset: 1}}}}},
		{Result: &guestv1.Response_Usage{Usage: &podv1.Usage{Volumes: []*podv1.VolumeUsage{{Name: "v"}}}}},
		statusOf(2),
		{Result: &guestv1.Response_Log{Log: &guestv1.LogChunk{Offset: 1, Lines: []byte("a\n")}}},
		outputResponse(&podv1.StreamOutput{Kind: &podv1.StreamOutput_ExitCode{ExitCode: 1}}),
		failure(errors.New("no")),
	} {
		bodies = append(bodies, encoded(t, response))
	}
	return bodies
}

// FuzzAnswers checks every call against any two well-framed answers.
func FuzzAnswers(f *testing.F) {
	bodies := everyAnswer(f)
	for call := range checkedCalls {
		f.Add(uint8(call), bodies[call], bodies[call])
		f.Add(uint8(call), bodies[call+1], []byte{})
	}
	f.Fuzz(func(t *testing.T, call uint8, first, second []byte) {
		const muxFlagFIN = 4
		client := dialScripted(t, append(answers(first, second), muxHeader(muxTypeWindow, muxFlagFIN, firstCall, 0)...))
		if err := checkedCalls[int(call)%len(checkedCalls)](t, client); err != nil {
			assert.True(t, utf8.ValidString(err.Error()) && len(err.Error()) <= maxErrorMessage, err)
		}
	})
}

// FuzzGuestBytes checks that whatever a guest sends, the host's call ends and keeps its promises.
func FuzzGuestBytes(f *testing.F) {
	for call, body := range everyAnswer(f) {
		f.Add(uint8(call), answers(body))
	}
	f.Add(uint8(0), append(muxHeader(muxTypeData, 0, firstCall, prefixSize), 0xff, 0xff, 0xff, 0xff))
	f.Add(uint8(0), resetMarker(newNonce()))
	f.Fuzz(func(t *testing.T, call uint8, wire []byte) {
		client, guest := dialRaw(t)
		go func() {
			_, _ = io.ReadFull(guest, make([]byte, muxHeaderSize))
			go func() { _, _ = io.Copy(io.Discard, guest) }()
			_, _ = guest.Write(wire)
			guest.Close()
		}()
		assert.NotErrorIs(t, checkedCalls[int(call)%len(checkedCalls)](t, client), context.Canceled)
		<-client.Done()
	})
}

// FuzzFraming checks that no earlier bytes can hide a new session or change its data.
func FuzzFraming(f *testing.F) {
	f.Add([]byte{escape}, []byte{escape, reset, escape})
	f.Add([]byte{1, escape, reset, 'a'}, []byte("data"))
	f.Add(resetMarker(nonce{}), []byte{})
	f.Fuzz(func(t *testing.T, stale, data []byte) {
		session := newNonce()
		frames := newDecoder(bytes.NewReader(appendEscaped(append(bytes.Clone(stale), resetMarker(session)...), data)))
		for joined := (nonce{}); joined != session; {
			var err error
			joined, err = frames.nextSession()
			require.NoError(t, err)
		}
		got, err := io.ReadAll(frames)
		require.NoError(t, err)
		assert.True(t, bytes.Equal(data, got))
	})
}

// FuzzCountFields checks that decoding makes no message that was not counted.
func FuzzCountFields(f *testing.F) {
	for _, body := range everyAnswer(f) {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		response := &guestv1.Response{}
		counted := countFields(body, response.ProtoReflect().Descriptor(), maxFields)
		_ = proto.Unmarshal(body, response) // A failure leaves what was decoded until then.
		made := 0
		require.NoError(t, protorange.Range(response.ProtoReflect(), func(path protopath.Values) error {
			if _, is := path.Index(-1).Value.Interface().(protoreflect.Message); is && path.Len() > 1 {
				made++
			}
			return nil
		}))
		assert.LessOrEqual(t, min(made, maxFields), counted)
	})
}
