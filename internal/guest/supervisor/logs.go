package supervisor

import (
	"context"
	"slices"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// ReadLog follows the log of a run, and waits for one that has not begun. The log of a run that
// had no process, will never happen or is long past is empty.
func (s *Supervisor) ReadLog(ctx context.Context, request *guestv1.ReadLog, send func(*guestv1.LogChunk) error) error {
	for {
		s.mu.Lock()
		runs, status, pod, changed := slices.Clone(s.runs[request.Container]), s.status, s.desired.GetPod(), s.changed
		s.mu.Unlock()
		if !slices.ContainsFunc(pod.GetContainers(), func(spec *podv1.Container) bool { return spec.Name == request.Container }) {
			return guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "the pod has no container %q", request.Container)
		}
		if i := slices.IndexFunc(runs, func(r *run) bool { return r.number == request.Run }); i >= 0 {
			return runs[i].container.Log.Follow(ctx, request.Offset, func(offset uint64, lines []byte) error {
				return send(&guestv1.LogChunk{Offset: offset, Lines: lines})
			})
		}
		if isPast(status, request) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func isPast(status *podv1.Status, request *guestv1.ReadLog) bool {
	return status.Phase.IsTerminal() || slices.ContainsFunc(status.Containers, func(c *podv1.ContainerStatus) bool {
		ended := func(end *podv1.Terminated) bool { return end != nil && end.Run >= request.Run }
		return c.Name == request.Container && (ended(c.GetTerminated()) || ended(c.LastTermination))
	})
}
