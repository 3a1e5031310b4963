package guestlink

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	muxTypePing = 2
	firstCall   = 1
)

func muxHeader(kind byte, flags uint16, stream, length uint32) []byte {
	header := binary.BigEndian.AppendUint16([]byte{muxVersion, kind}, flags)
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(header, stream), length)
}

// answers returns the frame that has these messages for the first call of a session.
func answers(bodies ...[]byte) []byte {
	var data []byte
	for _, body := range bodies {
		data = append(binary.BigEndian.AppendUint32(data, uint32(len(body))), body...)
	}
	return append(muxHeader(muxTypeData, 0, firstCall, uint32(len(data))), data...)
}

func encoded(t testing.TB, message proto.Message) []byte {
	body, err := proto.Marshal(message)
	require.NoError(t, err)
	return body
}

// dialScripted returns the client of a guest that meets the first call with frames.
func dialScripted(t *testing.T, frames []byte) *Client {
	client, guest := dialRaw(t)
	go func() {
		_, _ = io.ReadFull(guest, make([]byte, muxHeaderSize))
		go func() { _, _ = io.Copy(io.Discard, guest) }()
		_, _ = guest.Write(appendEscaped(nil, frames))
	}()
	return client
}

func statusOf(containers int) *guestv1.Response {
	status := &podv1.Status{Containers: slices.Repeat([]*podv1.ContainerStatus{{}}, containers)}
	return &guestv1.Response{Result: &guestv1.Response_Update{Update: &guestv1.Update{Status: status}}}
}

func TestNonsenseEndsACallWithItsCause(t *testing.T) {
	for want, frames := range map[string][]byte{
		"a frame of version 103":       []byte("garbage, and more garbage"),
		"version 0 and type 2":         muxHeader(muxTypePing, muxFlagSYN, 0, 0),
		"it opened a stream":           muxHeader(muxTypeWindow, muxFlagSYN, 2, 0),
		"a frame of 262145 bytes":      muxHeader(muxTypeData, 0, 99, callWindow+1),
		"a message of 1048577 bytes":   binary.BigEndian.AppendUint32(muxHeader(muxTypeData, 0, firstCall, prefixSize), maxResponse+1),
		"invalid wire-format data":     answers([]byte{0xff}),
		"more than 32768 fields":       answers(encoded(t, statusOf(maxFields))),
		"message of more than":         answers(protowire.AppendGroup(protowire.AppendTag(nil, 99, protowire.StartGroupType), 99, nil)),
		"answer does not fit the call": answers(encoded(t, statusOf(maxContainers+1))),
	} {
		err := dialScripted(t, frames).Watch(t.Context(), nil)
		assert.ErrorIs(t, err, ErrProtocol, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestTheLargestRealAnswersPass(t *testing.T) {
	ended := &podv1.Terminated{ExitCode: 1, Reason: "Error", Message: string(make([]byte, 512)), Run: 1}
	container := &podv1.ContainerStatus{Name: "c", LastTermination: ended, State: &podv1.ContainerStatus_Terminated{Terminated: ended}}
	update := &guestv1.Update{
		Status: &podv1.Status{Containers: slices.Repeat([]*podv1.ContainerStatus{container}, 128)},
		Events: slices.Repeat([]*podv1.Event{{Warning: true, Reason: "r", Message: "m", Container: "c"}}, MaxEvents),
	}
	client := dialScripted(t, answers(encoded(t, &guestv1.Response{Result: &guestv1.Response_Update{Update: update}})))
	assert.Equal(t, io.EOF, client.Watch(t.Context(), func(got *guestv1.Update) error {
		assert.True(t, proto.Equal(update, got))
		return io.EOF
	}))
}

// flood repeats a pattern for ever, in reads of at most piece bytes.
type flood struct {
	pattern      []byte
	piece        int
	bytes, reads int
}

func (f *flood) Read(p []byte) (int, error) {
	p = p[:min(len(p), f.piece)]
	for i := range p {
		p[i] = f.pattern[(f.bytes+i)%len(f.pattern)]
	}
	f.bytes, f.reads = f.bytes+len(p), f.reads+1
	return len(p), nil
}

func (*flood) Close() error { return nil }

func TestAFloodOfJunkIsReadSlowly(t *testing.T) {
	const allowed = allowancePerSecond + 2*readBufferSize
	for name, test := range map[string]struct {
		flood
		maxBytes int
	}{
		"torn escapes":      {flood{pattern: []byte{escape}, piece: readBufferSize}, allowed},
		"empty frames":      {flood{pattern: muxHeader(muxTypeWindow, 0, 99, 0), piece: 4096}, allowed / stepCost * muxHeaderSize},
		"a byte at a time":  {flood{pattern: []byte{escape}, piece: 1}, allowed / stepCost},
		"data for no calls": {flood{pattern: append(muxHeader(muxTypeData, 0, 99, 4096), make([]byte, 4096)...), piece: readBufferSize}, allowed},
	} {
		synctest.Test(t, func(t *testing.T) {
			metered := newMeter(&test.flood)
			metered.charge(allowanceBurst)
			time.AfterFunc(time.Second, func() { _ = metered.Close() })
			_, err := io.Copy(io.Discard, &guard{frames: newDecoder(metered), meter: metered})
			assert.ErrorIs(t, err, net.ErrClosed, name)
			assert.InDelta(t, test.maxBytes, test.bytes, float64(test.maxBytes)/4, name)
		})
	}
}

// spent returns what work has cost a session, whatever time it took.
func spent(m *meter, work func()) float64 {
	// From zero, the allowance does not reach its cap.
	m.mu.Lock()
	m.balance, m.updated = 0, time.Now()
	began := m.updated
	m.mu.Unlock()
	work()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.updated.Sub(began).Seconds()*allowancePerSecond - m.balance
}

func TestOnlyDataThatIsUsedIsFree(t *testing.T) {
	client := dial(t, &fakeAgent{})
	stream, err := client.Stream(t.Context(), &podv1.StreamTarget{})
	require.NoError(t, err)
	for _, size := range []int{1, MaxData} {
		data := bytes.Repeat([]byte{escape}, size)
		assert.Negative(t, spent(client.meter, func() {
			for range 4 {
				require.NoError(t, stream.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: data}}))
				_, err := stream.Recv()
				require.NoError(t, err)
			}
		}), "pieces of %d bytes", size)
	}

	const padding = 10_000
	chunk := &guestv1.Response{Result: &guestv1.Response_Log{Log: &guestv1.LogChunk{Lines: []byte("\n")}}}
	client = dialScripted(t, answers(append(encoded(t, statusOf(padding)), encoded(t, chunk)...)))
	assert.Greater(t, spent(client.meter, func() {
		assert.Equal(t, io.EOF, client.ReadLog(t.Context(), &guestv1.ReadLog{}, func(*guestv1.LogChunk) error { return io.EOF }))
	}), float64(padding*fieldCost))
}

func TestCallsThatTheGuestNeverClosesCountTowardsTheLimit(t *testing.T) {
	client := dialScripted(t, nil)
	for range MaxCalls {
		stream, err := client.Stream(t.Context(), &podv1.StreamTarget{})
		require.NoError(t, err)
		require.NoError(t, stream.Close())
	}
	require.Eventually(t, func() bool { return len(client.slots) == 0 }, time.Minute, time.Millisecond)
	_, err := client.Stream(t.Context(), &podv1.StreamTarget{})
	assert.ErrorIs(t, err, errTooManyCalls)
}

func TestClosingASessionFreesEveryCallOfAGuestThatReadsNothing(t *testing.T) {
	client, _ := dialRaw(t)
	const calls = 100
	failed := make(chan error)
	for range calls {
		go func() { failed <- client.Sync(t.Context(), named("pod")) }()
	}
	require.Eventually(t, func() bool { return len(client.slots) == calls }, time.Minute, time.Millisecond)
	require.NoError(t, client.Close())
	for range calls {
		assert.Error(t, <-failed)
	}
	assert.Eventually(t, func() bool { return len(client.slots) == 0 }, time.Minute, time.Millisecond)
}
