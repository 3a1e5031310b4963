package guestlink

import (
	"bytes"
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// fakeAgent echoes streams, and answers the rest from its fields.
type fakeAgent struct {
	// Agent is nil: no test makes the calls that only it has.
	Agent
	version uint32
	chunks  []*guestv1.LogChunk
	frozen  *guestv1.Frozen
	// watching gets a value when a Watch begins and another when it ends.
	watching chan struct{}

	mu     sync.Mutex
	synced []string
}

func (a *fakeAgent) Hello() *guestv1.HelloReply {
	return &guestv1.HelloReply{ProtocolVersion: a.version}
}

func (a *fakeAgent) Prepare(*guestv1.Prepare) error {
	return Errorf(guestv1.Error_CODE_INVALID, "bad \xff%s", strings.Repeat("x", 2*maxResponse))
}

func (a *fakeAgent) Sync(desired *guestv1.Sync) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.synced = append(a.synced, desired.Pod.Name)
	return nil
}

func (a *fakeAgent) Freeze(context.Context) (*guestv1.Frozen, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.synced = append(a.synced, "freeze")
	return a.frozen, nil
}

func (a *fakeAgent) Thaw(*guestv1.Thaw) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.synced = append(a.synced, "thaw")
	return nil
}

func (a *fakeAgent) ReadUsage() (*podv1.Usage, error) { return &podv1.Usage{Processes: 3}, nil }

func (a *fakeAgent) Watch(ctx context.Context, _ func(*guestv1.Update) error) error {
	a.watching <- struct{}{}
	<-ctx.Done()
	a.watching <- struct{}{}
	return ctx.Err()
}

func (a *fakeAgent) ReadLog(_ context.Context, _ *guestv1.ReadLog, send func(*guestv1.LogChunk) error) error {
	for _, chunk := range a.chunks {
		if err := send(chunk); err != nil {
			return err
		}
	}
	return nil
}

func (a *fakeAgent) Stream(ctx context.Context, _ *podv1.StreamTarget, input <-chan *podv1.StreamInput, send func(*podv1.StreamOutput) error) (int32, error) {
	for {
		select {
		case <-ctx.Done():
			return 0, ctx.Err()
		case next := <-input:
			if next.GetCloseStdin() {
				return 7, nil
			}
			if err := send(&podv1.StreamOutput{Kind: &podv1.StreamOutput_Stdout{Stdout: next.GetStdin()}}); err != nil {
				return 0, err
			}
		}
	}
}

// serialPort is one endless byte stream each way, which hosts plug into in turn.
type serialPort struct {
	toGuest *io.PipeWriter
	// fromGuest is taken by the host that is plugged in.
	fromGuest chan []byte
	closed    chan struct{}
}

func serve(agent Agent) *serialPort {
	in, toGuest := io.Pipe()
	port := &serialPort{toGuest: toGuest, fromGuest: make(chan []byte, 4), closed: make(chan struct{})}
	go func() {
		_ = Serve(struct {
			io.Reader
			io.Writer
		}{in, port}, agent)
	}()
	return port
}

func (p *serialPort) Write(data []byte) (int, error) {
	select {
	case p.fromGuest <- bytes.Clone(data):
		return len(data), nil
	case <-p.closed:
		return 0, io.ErrClosedPipe
	}
}

func (p *serialPort) Close() {
	close(p.closed)
	p.toGuest.Close()
}

// plug returns a host's connection, which breaks after passing on limit bytes, and a function that
// waits until it has let go of the port.
func (p *serialPort) plug(limit int64) (net.Conn, func()) {
	host, cable := net.Pipe()
	var copying sync.WaitGroup
	broken := make(chan struct{})
	copying.Go(func() {
		_, _ = io.CopyN(p.toGuest, cable, limit)
		cable.Close()
		close(broken)
	})
	copying.Go(func() {
		for {
			select {
			case data := <-p.fromGuest:
				_, _ = cable.Write(data)
			case <-broken:
				return
			}
		}
	})
	return host, copying.Wait
}

func dial(t *testing.T, agent Agent) *Client {
	port := serve(agent)
	t.Cleanup(port.Close)
	conn, _ := port.plug(1 << 62)
	client, err := Dial(t.Context(), conn)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func named(name string) *guestv1.Sync { return &guestv1.Sync{Pod: &podv1.Pod{Name: name}} }

func TestCalls(t *testing.T) {
	client := dial(t, &fakeAgent{version: ProtocolVersion})
	_, err := client.Hello(t.Context())
	require.NoError(t, err)
	usage, err := client.ReadUsage(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 3, usage.Processes)

	var failure *Error
	require.ErrorAs(t, client.Prepare(t.Context(), &guestv1.Prepare{}), &failure)
	assert.Equal(t, guestv1.Error_CODE_INVALID, failure.Code)
	assert.LessOrEqual(t, len(failure.Message), maxErrorMessage)
	require.ErrorAs(t, client.tell(t.Context(), &guestv1.Request{}), &failure)
	assert.Equal(t, guestv1.Error_CODE_UNIMPLEMENTED, failure.Code)
	assert.ErrorContains(t, client.Sync(t.Context(), named(strings.Repeat("x", MaxRequest))), "over the guest link's limit")
}

func TestNewerAgentIsRefused(t *testing.T) {
	_, err := dial(t, &fakeAgent{version: ProtocolVersion + 1}).Hello(t.Context())
	assert.ErrorContains(t, err, "speaks protocol 2")
}

func TestStreamCarriesWhatLooksLikeAReset(t *testing.T) {
	stream, err := dial(t, &fakeAgent{}).Stream(t.Context(), &podv1.StreamTarget{})
	require.NoError(t, err)
	data := bytes.Repeat(resetMarker(newNonce()), 2000)
	require.NoError(t, stream.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: data}}))
	require.NoError(t, stream.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_CloseStdin{CloseStdin: true}}))
	output, err := stream.Recv()
	require.NoError(t, err)
	assert.Equal(t, data, output.GetStdout())
	output, err = stream.Recv()
	require.NoError(t, err)
	assert.EqualValues(t, 7, output.GetExitCode())
	_, err = stream.Recv()
	assert.Equal(t, io.EOF, err)
}

func TestHostMayDieAtAnyByte(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := strings.Repeat("n", 100)
		agent := &fakeAgent{}
		port := serve(agent)
		defer port.Close()
		for _, limit := range rapid.SliceOfN(rapid.Int64Range(0, 400), 1, 4).Draw(t, "bytes before each death") {
			conn, unplugged := port.plug(limit)
			client, err := Dial(t.Context(), conn)
			for err == nil {
				err = client.Sync(t.Context(), &guestv1.Sync{Pod: &podv1.Pod{Name: name, Containers: []*podv1.Container{
					{Env: []*podv1.EnvVar{{Value: []byte{escape, escape, reset, escape}}}},
				}}})
			}
			conn.Close()
			unplugged()
		}
		conn, _ := port.plug(1 << 62)
		client, err := Dial(t.Context(), conn)
		require.NoError(t, err)
		defer client.Close()
		require.NoError(t, client.Sync(t.Context(), named("last")))

		agent.mu.Lock()
		defer agent.mu.Unlock()
		require.Equal(t, "last", agent.synced[len(agent.synced)-1])
		for _, earlier := range agent.synced[:len(agent.synced)-1] {
			require.Equal(t, name, earlier)
		}
	})
}

func TestCallEndsInTheGuestWithItsContextOrSession(t *testing.T) {
	agent := &fakeAgent{watching: make(chan struct{})}
	port := serve(agent)
	defer port.Close()
	conn, unplugged := port.plug(1 << 62)
	client, err := Dial(t.Context(), conn)
	require.NoError(t, err)
	result := make(chan error)

	ctx, cancel := context.WithCancel(t.Context())
	go func() { result <- client.Watch(ctx, nil) }()
	<-agent.watching
	cancel()
	<-agent.watching
	assert.ErrorIs(t, <-result, context.Canceled)

	go func() { result <- client.Watch(t.Context(), nil) }()
	<-agent.watching
	conn.Close()
	<-client.Done()
	assert.Error(t, <-result)
	unplugged()
	conn, _ = port.plug(1 << 62)
	client, err = Dial(t.Context(), conn)
	require.NoError(t, err)
	defer client.Close()
	<-agent.watching
}

func TestOvertakenSyncIsDropped(t *testing.T) {
	agent := &fakeAgent{}
	client := dial(t, agent)
	late, err := client.mux.OpenStream()
	require.NoError(t, err)
	require.NoError(t, client.Sync(t.Context(), named("new")))
	wire, err := encodeMessage(&guestv1.Request{Call: &guestv1.Request_Sync{Sync: named("old")}}, MaxRequest)
	require.NoError(t, err)
	_, err = late.Write(wire)
	require.NoError(t, err)
	require.NoError(t, readMessage(late, &guestv1.Response{}, maxResponse))
	assert.Equal(t, []string{"new"}, agent.synced)
}

func TestBadLogChunksAreRefused(t *testing.T) {
	for name, chunk := range map[string]*guestv1.LogChunk{
		"goes back":  {Offset: 1, Lines: []byte("b\n")},
		"torn line":  {Offset: 2, Lines: []byte("b")},
		"empty":      {Offset: 2},
		"too large":  {Offset: 2, Lines: bytes.Repeat([]byte("\n"), 2*MaxData)},
		"would wrap": {Offset: 1<<64 - 1, Lines: []byte("b\n")},
	} {
		handled := 0
		err := dial(t, &fakeAgent{chunks: []*guestv1.LogChunk{{Lines: []byte("a\n")}, chunk}}).ReadLog(t.Context(), &guestv1.ReadLog{},
			func(*guestv1.LogChunk) error { handled++; return nil })
		assert.Error(t, err, name)
		assert.Equal(t, 1, handled, name)
	}
}

// dialRaw joins a session and leaves the guest's end to the test.
func dialRaw(t *testing.T) (*Client, net.Conn) {
	host, guest := net.Pipe()
	t.Cleanup(func() { guest.Close() })
	go func() {
		marker := resetMarker(nonce{})
		_, _ = io.ReadFull(guest, marker)
		_, _ = guest.Write(marker)
	}()
	client, err := Dial(t.Context(), host)
	require.NoError(t, err)
	t.Cleanup(func() { client.Close() })
	return client, guest
}

func TestGuestThatReadsNothingHoldsUpNoCaller(t *testing.T) {
	client, guest := dialRaw(t)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = guest.Read(make([]byte, 1))
		cancel()
	}()
	assert.ErrorIs(t, client.Sync(ctx, named("pod")), context.Canceled)
	_, err := Dial(ctx, guest)
	assert.ErrorIs(t, err, context.Canceled)
}

func TestGuestMayNotTakeTheInitiative(t *testing.T) {
	for _, frame := range [][muxHeaderSize]byte{{0, muxTypePing, 0, muxFlagSYN}, {0, muxTypeData, 0, muxFlagSYN, 0, 0, 0, 2}} {
		client, guest := dialRaw(t)
		_, err := guest.Write(frame[:])
		require.NoError(t, err)
		<-client.Done()
	}
}

func TestOpenCallsAreLimited(t *testing.T) {
	client := dial(t, &fakeAgent{})
	for range MaxCalls {
		_, err := client.Stream(t.Context(), &podv1.StreamTarget{})
		require.NoError(t, err)
	}
	_, err := client.Stream(t.Context(), &podv1.StreamTarget{})
	assert.ErrorContains(t, err, "which is the limit")
}
