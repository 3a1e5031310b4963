package backend

import (
	"context"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

const (
	// movePatience is how long a read waits for a host that has the log of a moving pod.
	movePatience = 30 * time.Second
	rereadPause  = 100 * time.Millisecond
)

// pieceReader reads a log from the host on which the pod is placed.
type pieceReader func(ctx context.Context, pod *corev1.Pod, request *hostv1.ReadLogRequest, receive func(*hostv1.ReadLogResponse) error) error

// readAcrossMoves copies a log, and goes on from the same place on another host when the pod moves.
// latest returns the pod as it is now, or nil.
func readAcrossMoves(ctx context.Context, read pieceReader, pod *corev1.Pod, latest func() *corev1.Pod, request *hostv1.ReadLogRequest, out io.Writer) error {
	// next is the request that would get what has not been written yet.
	next := proto.CloneOf(request)
	for brokeAt := (time.Time{}); ; {
		var writeErr error
		err := read(ctx, pod, proto.CloneOf(next), func(piece *hostv1.ReadLogResponse) error {
			brokeAt, next.After, next.TailLines = time.Time{}, new(piece.GetCursor()), nil
			if next.LimitBytes != nil {
				*next.LimitBytes -= int64(len(piece.GetText()))
			}
			if len(piece.GetText()) > 0 {
				_, writeErr = out.Write(piece.GetText())
			}
			return writeErr
		})
		if err == nil || writeErr != nil || status.Code(err) == codes.InvalidArgument {
			return err
		}
		if next.LimitBytes != nil && *next.LimitBytes <= 0 {
			return nil
		}
		if brokeAt.IsZero() {
			brokeAt = time.Now()
		}
		if !ctxtime.Sleep(ctx, rereadPause) || time.Since(brokeAt) > movePatience {
			return err
		}
		if pod = latest(); pod == nil {
			return err
		}
		if record, _ := placement.HibernationOf(pod); record.Stage.Saved() { // An unreadable record is of no help.
			return fmt.Errorf("pod %s/%s has been hibernated", pod.Namespace, pod.Name)
		}
		if !movedLately(pod, time.Now()) {
			return err
		}
	}
}

func movedLately(pod *corev1.Pod, now time.Time) bool {
	moving := placement.MovingConditionOf(pod)
	return moving != nil && (moving.Status == corev1.ConditionTrue || now.Sub(moving.LastTransitionTime.Time) < movePatience)
}
