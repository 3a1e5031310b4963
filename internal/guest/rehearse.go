package guest

import (
	"context"
	"errors"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/guest/supervisor"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// Rehearse goes through Prepare and Sync for a stand-in, and leaves the VM waiting for its pod.
func (a *agent) Rehearse(ctx context.Context, rehearse *guestv1.Rehearse) (*guestv1.Update, error) {
	prepare := rehearse.GetPrepare()
	if err := checkPreparation(prepare); err != nil {
		return nil, err
	}
	if prepare.Address != "" {
		return nil, guestlink.Errorf(guestv1.Error_CODE_INVALID, "a stand-in has no address")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.prepared != nil {
		return nil, guestlink.Errorf(guestv1.Error_CODE_INVALID, "the VM has been prepared for a pod")
	}
	if err := errors.Join(setClockAndSeed(prepare), a.setUp(prepare)); err != nil {
		return nil, err
	}
	if complaint := holdUnknown(rehearse.Sync.GetPod()); complaint != "" {
		return nil, guestlink.Errorf(guestv1.Error_CODE_UNIMPLEMENTED, "%s", complaint)
	}
	last, err := supervisor.Rehearse(ctx, a.runtime, rehearse.Sync)
	if err != nil {
		return nil, err
	}
	return last, a.runtime.Forget()
}
