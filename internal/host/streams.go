package host

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/worker"
)

const (
	maxErrorBytes = 2048
	maxLogReaders = 200
)

// logReaders counts the open reads of each pod's logs, and of each snapshot's.
type logReaders struct {
	mu   sync.Mutex
	open map[string]int
}

func (r *logReaders) enter(of string) (leave func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.open[of] == maxLogReaders {
		return nil, status.Errorf(codes.ResourceExhausted, "the pod has its limit of %d readers of its logs", maxLogReaders)
	}
	if r.open == nil {
		r.open = map[string]int{}
	}
	r.open[of]++
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.open[of]--; r.open[of] == 0 {
			delete(r.open, of)
		}
	}, nil
}

func (h *Host) workerOf(uid string) (*worker.Worker, error) {
	switch p := h.pod(uid); {
	case p == nil:
		return nil, status.Errorf(codes.NotFound, "the host has no pod %.80q", uid)
	case p.damage != nil:
		return nil, status.Error(codes.DataLoss, p.damage.Error())
	default:
		return p.worker, nil
	}
}

// accessError returns the gRPC error for a failed call into a pod. Its text may be a guest's.
func accessError(err error) error {
	if err == nil {
		return nil
	}
	code := codes.Unavailable
	if fromGuest, ok := errors.AsType[*guestlink.Error](err); ok {
		switch fromGuest.Code {
		case guestv1.Error_CODE_NOT_FOUND:
			code = codes.NotFound
		case guestv1.Error_CODE_INVALID:
			code = codes.InvalidArgument
		case guestv1.Error_CODE_UNIMPLEMENTED:
			code = codes.Unimplemented
		default:
			code = codes.Unknown
		}
	}
	switch {
	case errors.Is(err, podlog.ErrNotFound), errors.Is(err, snapshots.ErrNotHeld):
		code = codes.NotFound
	case errors.Is(err, worker.ErrAsleep), errors.Is(err, worker.ErrPaused):
		code = codes.FailedPrecondition
	case errors.Is(err, worker.ErrTooManyStreams):
		code = codes.ResourceExhausted
	case errors.Is(err, context.Canceled):
		code = codes.Canceled
	}
	return status.Error(code, clip.Text(err.Error(), maxErrorBytes))
}

// ReadLog implements hostv1.HostServer.
func (h *Host) ReadLog(request *hostv1.ReadLogRequest, stream hostv1.Host_ReadLogServer) error {
	if err := h.understand(request); err != nil {
		return err
	}
	if request.GetTailLines() < 0 || request.GetLimitBytes() < 0 {
		return status.Error(codes.InvalidArgument, "tail_lines and limit_bytes may not be negative")
	}
	leave, err := h.readers.enter(cmp.Or(request.SnapshotId, request.Uid))
	if err != nil {
		return err
	}
	defer leave()
	options := podlog.ReadOptions{Follow: request.Follow, Timestamps: request.Timestamps, TailLines: request.TailLines, LimitBytes: request.LimitBytes}
	if request.Since != nil {
		options.Since = request.Since.AsTime()
	}
	out := &logSender{stream: stream}
	options.After, options.Mark = request.After, func(cursor uint64) { out.cursor = cursor }
	run := podlog.Run{Container: request.Container, Number: request.Run}
	if request.SnapshotId != "" {
		return accessError(h.snapshots.Read(request.SnapshotId, func(contents *snapshots.Contents) error {
			return worker.ReadSavedLog(stream.Context(), contents, run, options, out)
		}))
	}
	w, err := h.workerOf(request.Uid)
	if err != nil {
		return err
	}
	return accessError(w.ReadLog(stream.Context(), run, options, out))
}

type logSender struct {
	stream hostv1.Host_ReadLogServer
	cursor uint64
}

func (s *logSender) Write(text []byte) (int, error) {
	// A message must not change after it has been sent, and the caller reuses text.
	if err := s.stream.Send(&hostv1.ReadLogResponse{Text: append([]byte(nil), text...), Cursor: s.cursor}); err != nil {
		return 0, err
	}
	return len(text), nil
}

// Stream implements hostv1.HostServer.
func (h *Host) Stream(caller hostv1.Host_StreamServer) error {
	first, err := caller.Recv()
	if err != nil {
		return err
	}
	if err := h.understand(first); err != nil {
		return err
	}
	open := first.GetOpen()
	if open.GetTarget().GetKind() == nil {
		return status.Error(codes.InvalidArgument, "the first request of a stream must name its target")
	}
	w, err := h.workerOf(open.Uid)
	if err != nil {
		return err
	}
	target, err := w.Stream(caller.Context(), open.Target)
	if err != nil {
		return accessError(err)
	}
	defer target.Close()
	go forwardInput(caller, target)
	for {
		output, err := target.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return accessError(err)
		}
		if err := caller.Send(output); err != nil {
			return err
		}
	}
}

// forwardInput ends with the call. Its failures show on the output's side.
func forwardInput(caller hostv1.Host_StreamServer, target worker.Stream) {
	for open := true; ; {
		request, err := caller.Recv()
		if errors.Is(err, io.EOF) && open {
			_ = target.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_CloseStdin{CloseStdin: true}})
		}
		if err != nil {
			return
		}
		if input := request.GetInput(); input != nil {
			if target.Send(input) != nil {
				return
			}
			open = open && !input.GetCloseStdin()
		}
	}
}
