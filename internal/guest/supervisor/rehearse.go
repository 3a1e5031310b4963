package supervisor

import (
	"context"
	"fmt"
	"slices"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
)

// Rehearse runs a pod under a supervisor of its own, removes its containers, and returns its last
// status. It fails unless the pod succeeds.
func Rehearse(ctx context.Context, runtime *container.Runtime, desired *guestv1.Sync) (*guestv1.Update, error) {
	s := newIdle(runtime)
	if err := s.Sync(desired); err != nil {
		return nil, err
	}
	for s.reconcile(); slices.ContainsFunc(s.status.Containers, isRunning); s.reconcile() {
		select {
		case record := <-s.changes:
			record()
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if s.status.Phase != podv1.Phase_PHASE_SUCCEEDED {
		return nil, fmt.Errorf("the stand-in pod did not succeed: %v %v", s.status.Containers, s.events)
	}
	for _, runs := range s.runs {
		for _, r := range runs {
			r.container.Log.Discard()
			r.container.Remove()
		}
	}
	return &guestv1.Update{Status: s.status, Events: s.events}, nil
}

func isRunning(c *podv1.ContainerStatus) bool { return c.GetRunning() != nil }
