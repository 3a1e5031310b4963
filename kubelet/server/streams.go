package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/cri-streaming/pkg/streaming/portforward"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	utilexec "k8s.io/utils/exec"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	// The kubelet's own timeouts.
	streamIdleTimeout     = 4 * time.Hour
	streamCreationTimeout = 30 * time.Second

	maxStdinPiece = 64 << 10
)

func (s *Server) serveExec(w http.ResponseWriter, r *http.Request) {
	pod, options := s.streamRequest(w, r)
	if pod == nil {
		return
	}
	command := r.URL.Query()[corev1.ExecCommandParam]
	if len(command) == 0 || slices.ContainsFunc(command, func(word string) bool { return !utf8.ValidString(word) }) {
		http.Error(w, "exec needs a command, in UTF-8", http.StatusBadRequest)
		return
	}
	w, r, done := watchHangUp(w, r)
	defer done()
	remotecommand.ServeExec(w, r, podStreams{s.config.Backend, pod}, pod.Name, string(pod.UID), r.PathValue("container"),
		command, options, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
}

func (s *Server) serveAttach(w http.ResponseWriter, r *http.Request) {
	pod, options := s.streamRequest(w, r)
	if pod == nil {
		return
	}
	w, r, done := watchHangUp(w, r)
	defer done()
	remotecommand.ServeAttach(w, r, podStreams{s.config.Backend, pod}, pod.Name, string(pod.UID), r.PathValue("container"),
		options, streamIdleTimeout, streamCreationTimeout, remotecommand.SupportedStreamingProtocols)
}

// streamRequest returns a nil pod once it has answered the request itself.
func (s *Server) streamRequest(w http.ResponseWriter, r *http.Request) (*corev1.Pod, *remotecommand.Options) {
	options, err := remotecommand.NewOptions(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return nil, nil
	}
	return s.findPod(w, r), options
}

func (s *Server) servePortForward(w http.ResponseWriter, r *http.Request) {
	options, err := portforward.NewV4Options(r)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	pod := s.findPod(w, r)
	if pod == nil {
		return
	}
	w, r, done := watchHangUp(w, r)
	defer done()
	portforward.ServePortForward(w, r, portStreams{r.Context(), podStreams{s.config.Backend, pod}}, pod.Name, string(pod.UID),
		options, streamIdleTimeout, streamCreationTimeout, portforward.SupportedProtocols)
}

// podStreams connects a caller's streams to one pod.
type podStreams struct {
	backend Backend
	pod     *corev1.Pod
}

// callerEnd holds the streams that a caller asked for. The others are nil.
type callerEnd struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	resize         <-chan remotecommand.TerminalSize
}

func (p podStreams) ExecInContainer(ctx context.Context, _, _, container string, command []string,
	stdin io.Reader, stdout, stderr io.WriteCloser, tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	exec := &podv1.StreamTarget_Exec{Container: container, Command: command, Stdin: stdin != nil, Tty: tty}
	code, err := p.bridge(ctx, &podv1.StreamTarget{Kind: &podv1.StreamTarget_Exec_{Exec: exec}}, callerEnd{stdin, stdout, stderr, resize})
	if err == nil && code != 0 {
		// The streaming server finds the code only in an error that is not wrapped.
		return utilexec.CodeExitError{Err: fmt.Errorf("command terminated with exit code %d", code), Code: int(code)}
	}
	return err
}

func (p podStreams) AttachContainer(ctx context.Context, _, _, container string,
	stdin io.Reader, stdout, stderr io.WriteCloser, _ bool, resize <-chan remotecommand.TerminalSize,
) error {
	attach := &podv1.StreamTarget_Attach{Container: container, Stdin: stdin != nil}
	_, err := p.bridge(ctx, &podv1.StreamTarget{Kind: &podv1.StreamTarget_Attach_{Attach: attach}}, callerEnd{stdin, stdout, stderr, resize})
	return err
}

// portStreams carries the request's context, which the port-forwarding server does not pass on.
type portStreams struct {
	ctx context.Context
	podStreams
}

func (p portStreams) PortForward(_ context.Context, _, _ string, port int32, connection io.ReadWriteCloser) error {
	target := &podv1.StreamTarget{Kind: &podv1.StreamTarget_Port{Port: uint32(port)}}
	_, err := p.bridge(p.ctx, target, callerEnd{stdin: connection, stdout: connection})
	return err
}

// bridge copies both ways until the pod ends the stream, and returns the exit code.
func (p podStreams) bridge(ctx context.Context, target *podv1.StreamTarget, caller callerEnd) (int32, error) {
	opening, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := p.backend.OpenStream(opening, p.pod, target)
	if err != nil {
		return 0, err
	}
	input := &inputPump{stream: stream}
	// Both pumps end when the caller's connection closes, which follows our return.
	if caller.stdin != nil {
		go input.copyStdin(caller.stdin)
	}
	if caller.resize != nil {
		go input.copySizes(caller.resize)
	}
	for {
		output, err := stream.Recv()
		switch {
		case err == nil:
		case errors.Is(context.Cause(ctx), errHungUp):
			// No result can reach the caller, and an error would be logged as the pool's fault.
			return 0, nil
		case ctx.Err() != nil:
			return 0, errors.New("the pool's controller is stopping")
		case errors.Is(err, io.EOF):
			return 0, errors.New("the pod's end of the stream closed without a result")
		default:
			return 0, err
		}
		switch kind := output.GetKind().(type) {
		case *podv1.StreamOutput_Stdout:
			err = writeIfWanted(caller.stdout, kind.Stdout)
		case *podv1.StreamOutput_Stderr:
			err = writeIfWanted(caller.stderr, kind.Stderr)
		case *podv1.StreamOutput_ExitCode:
			return kind.ExitCode, nil
		}
		if err != nil {
			return 0, err
		}
	}
}

func writeIfWanted(to io.Writer, data []byte) error {
	if to == nil || len(data) == 0 {
		return nil
	}
	_, err := to.Write(data)
	return err
}

// inputPump keeps reading after the pod has stopped listening. All of a caller's streams share one
// connection, so input that nobody read would block the others.
type inputPump struct {
	mu     sync.Mutex
	stream Stream
	broken bool
}

// send drops its error, since Recv reports why the stream broke.
func (p *inputPump) send(input *podv1.StreamInput) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.broken = p.broken || p.stream.Send(input) != nil
}

func (p *inputPump) copyStdin(stdin io.Reader) {
	buffer := make([]byte, maxStdinPiece)
	for {
		n, err := stdin.Read(buffer)
		if n > 0 {
			// A message must not change once it is sent.
			p.send(&podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: slices.Clone(buffer[:n])}})
		}
		if err != nil {
			p.send(&podv1.StreamInput{Kind: &podv1.StreamInput_CloseStdin{CloseStdin: true}})
			return
		}
	}
}

func (p *inputPump) copySizes(sizes <-chan remotecommand.TerminalSize) {
	for size := range sizes {
		resize := &podv1.StreamInput_Resize{Columns: uint32(size.Width), Rows: uint32(size.Height)}
		p.send(&podv1.StreamInput{Kind: &podv1.StreamInput_Resize_{Resize: resize}})
	}
}
