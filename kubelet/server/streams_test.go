package server

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/client-go/util/exec"
	"k8s.io/cri-streaming/pkg/streaming/portforward"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// fakeStream leaves the pod's end to the test.
type fakeStream struct {
	ctx    context.Context
	target *podv1.StreamTarget
	input  chan *podv1.StreamInput
	output chan *podv1.StreamOutput
}

func (s *fakeStream) Send(input *podv1.StreamInput) error {
	select {
	case s.input <- input:
		return nil
	case <-s.ctx.Done():
		return s.ctx.Err()
	}
}

func (s *fakeStream) Recv() (*podv1.StreamOutput, error) {
	select {
	case output, open := <-s.output:
		if !open {
			return nil, io.EOF
		}
		return output, nil
	case <-s.ctx.Done():
		return nil, s.ctx.Err()
	}
}

// echo returns stdin on stdout, up to its end.
func (s *fakeStream) echo() {
	var all []byte
	for input := <-s.input; !input.GetCloseStdin(); input = <-s.input {
		all = append(all, input.GetStdin()...)
	}
	s.output <- &podv1.StreamOutput{Kind: &podv1.StreamOutput_Stdout{Stdout: all}}
}

func (s *fakeStream) exit(code int32) {
	s.output <- &podv1.StreamOutput{Kind: &podv1.StreamOutput_ExitCode{ExitCode: code}}
}

func (f *fixture) restConfig() *rest.Config {
	return &rest.Config{BearerToken: "admin", TLSClientConfig: rest.TLSClientConfig{CAData: pemOf(f.ca)}}
}

func (f *fixture) stream(ctx context.Context, path string, options remotecommand.StreamOptions) (*fakeStream, <-chan error) {
	location, err := url.Parse(f.url + path)
	require.NoError(f.t, err)
	executor, err := remotecommand.NewSPDYExecutor(f.restConfig(), http.MethodPost, location)
	require.NoError(f.t, err)
	result := make(chan error, 1)
	go func() { result <- executor.StreamWithContext(ctx, options) }()
	select {
	case stream := <-f.streams:
		return stream, result
	case err := <-result:
		require.FailNow(f.t, "no stream was opened", "%v", err)
		return nil, nil
	}
}

func TestExecCarriesAllInputAndTheExitCode(t *testing.T) {
	f := serve(t, "")
	input := strings.Repeat("0123456789", 50_000)
	var stdout, stderr bytes.Buffer
	stream, result := f.stream(t.Context(), "/exec/shop/web/main?command=tr&command=a+b&input=1&output=1&error=1",
		remotecommand.StreamOptions{Stdin: strings.NewReader(input), Stdout: &stdout, Stderr: &stderr})
	assert.Equal(t, []string{"tr", "a b"}, stream.target.GetExec().Command)
	assert.True(t, stream.target.GetExec().Stdin)
	stream.echo()
	stream.output <- &podv1.StreamOutput{Kind: &podv1.StreamOutput_Stderr{Stderr: []byte("oops")}}
	stream.exit(42)

	var exit exec.CodeExitError
	require.ErrorAs(t, <-result, &exit)
	assert.Equal(t, 42, exit.Code)
	assert.True(t, input == stdout.String(), "stdout differs from stdin")
	assert.Equal(t, "oops", stderr.String())
}

type sizeQueue chan *remotecommand.TerminalSize

func (q sizeQueue) Next() *remotecommand.TerminalSize { return <-q }

func TestAttachPassesResizes(t *testing.T) {
	f := serve(t, "")
	sizes := make(sizeQueue)
	defer close(sizes)
	stream, result := f.stream(t.Context(), "/attach/shop/web/main?output=1&tty=1", remotecommand.StreamOptions{Stdout: io.Discard, Tty: true, TerminalSizeQueue: sizes})
	assert.False(t, stream.target.GetAttach().Stdin)
	sizes <- &remotecommand.TerminalSize{Width: 120, Height: 40}
	resize := (<-stream.input).GetResize()
	assert.Equal(t, []uint32{120, 40}, []uint32{resize.GetColumns(), resize.GetRows()})
	stream.output <- &podv1.StreamOutput{Kind: &podv1.StreamOutput_Stderr{Stderr: []byte("not asked for")}}
	stream.exit(0)
	assert.NoError(t, <-result)
}

func TestASilentCommandEndsWhenItsCallerHangsUp(t *testing.T) {
	f := serve(t, "")
	ctx, hangUp := context.WithCancel(t.Context())
	stream, result := f.stream(ctx, "/exec/shop/web/main?command=sleep&output=1", remotecommand.StreamOptions{Stdout: io.Discard})
	hangUp()
	assert.ErrorIs(t, <-result, context.Canceled)
	<-stream.ctx.Done()
}

func TestAStreamThatBreaksIsNoSuccess(t *testing.T) {
	f := serve(t, "")
	stream, result := f.stream(t.Context(), "/exec/shop/web/main?command=true&output=1", remotecommand.StreamOptions{Stdout: io.Discard})
	close(stream.output)
	assert.ErrorContains(t, <-result, "without a result")
}

func TestAForwardedPortCanBeHalfClosed(t *testing.T) {
	f := serve(t, "")
	transport, upgrader, err := spdy.RoundTripperFor(f.restConfig())
	require.NoError(t, err)
	location, err := url.Parse(f.url + "/portForward/shop/web")
	require.NoError(t, err)
	connection, _, err := spdy.NewDialer(upgrader, &http.Client{Transport: transport}, http.MethodPost, location).Dial(portforward.ProtocolV1Name)
	require.NoError(t, err)
	defer connection.Close()
	open := func(kind string) io.ReadWriteCloser {
		headers := http.Header{}
		headers.Set(corev1.StreamType, kind)
		headers.Set(corev1.PortHeader, "8080")
		headers.Set(corev1.PortForwardRequestIDHeader, "1")
		stream, err := connection.CreateStream(headers)
		require.NoError(t, err)
		return stream
	}
	open(corev1.StreamTypeError)
	data := open(corev1.StreamTypeData)
	_, err = io.WriteString(data, "ping")
	require.NoError(t, err)
	require.NoError(t, data.Close())

	stream := <-f.streams
	assert.EqualValues(t, 8080, stream.target.GetPort())
	stream.echo()
	stream.exit(0)
	answer, err := io.ReadAll(data)
	require.NoError(t, err)
	assert.Equal(t, "ping", string(answer))
}
