package guest

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/guest/system"
	"github.com/vmpool/vmpool/internal/guestlink"
)

var errFrozen = guestlink.Errorf(guestv1.Error_CODE_INVALID, "the pod is frozen")

func (a *agent) Freeze(ctx context.Context) (*guestv1.Frozen, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.Supervisor.Freeze(ctx)
}

func (a *agent) Thaw(thaw *guestv1.Thaw) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.Frozen() {
		return nil
	}
	prepare := thaw.GetPrepare()
	if prepare.GetNow() == nil || len(prepare.RandomSeed) == 0 {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "thawing a pod takes the time and a random seed")
	}
	if err := setClockAndSeed(prepare); err != nil {
		return err
	}
	complaint := a.complaint
	if thaw.Sync != nil {
		complaint = holdUnknown(thaw.Sync.Pod)
	}
	return a.Supervisor.Thaw(thaw.Sync, func(fork bool) error {
		if fork {
			a.complaint = "" // the original's events are not the fork's
		}
		a.complain(complaint)
		return a.renew(prepare, fork)
	})
}

// renew gives the VM its new place on the network. After an error it may be called again.
func (a *agent) renew(prepare *guestv1.Prepare, fork bool) error {
	before := a.prepared
	if prepare.Address == "" && before.Address != "" {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "the pod had an address, and is given none")
	}
	if prepare.Address != "" {
		if err := system.RenewNetwork(before, prepare); err != nil {
			return err
		}
	}
	if fork {
		if err := system.Rename(before.Hostname, prepare.Hostname); err != nil {
			return err
		}
	}
	// A fork may get the address that its original had, and still has no part in its connections.
	if moved := prepare.Address != before.Address; before.Address != "" && (moved || fork) {
		old, err := netip.ParseAddr(before.Address)
		if err != nil {
			return err
		}
		listeners, err := system.ResetConnections(old)
		if err != nil {
			return err
		}
		if moved && len(listeners) > 0 {
			a.Warn("StaleListener", fmt.Sprintf("Nothing can reach the sockets that listen on the address from before the snapshot, "+
				"and not on 0.0.0.0 or [::]: %s", strings.Join(listeners, ", ")))
		}
	}
	a.prepared = prepare
	return nil
}
