package host

import (
	"time"

	"github.com/vmpool/vmpool/internal/host/records"
)

const (
	sweepInterval = 10 * time.Minute
	// tombstoneAge covers a leader that gives new orders from an outdated view of Kubernetes.
	// Orders that were merely delayed are held off by the fence's floor, however late they come.
	tombstoneAge = 6 * time.Hour
)

func (h *Host) sweep() {
	for {
		select {
		case <-h.ctx.Done():
			return
		case <-time.After(sweepInterval):
		}
		h.records.KeepBallast()
		if volumes := h.config.Workers.Volumes; volumes != nil {
			volumes.Sweep(time.Now().Add(-tombstoneAge))
		}
		if err := h.collectTombstones(time.Now().Add(-tombstoneAge)); err != nil {
			h.logger.Error("cannot collect tombstones", "error", err)
		}
	}
}

// collectTombstones deletes those written before a time, once the floor has risen past them.
func (h *Host) collectTombstones(before time.Time) error {
	uids, err := h.records.Tombstones()
	if err != nil {
		return err
	}
	var floor records.Order
	old := map[string]records.Order{}
	for _, uid := range uids {
		if tombstone, err := h.records.Tombstone(uid); err != nil {
			h.logger.Error("a tombstone cannot be read, and is kept", "error", err)
		} else if tombstone.Written.Before(before) {
			old[uid], floor = tombstone.Order, floor.Later(tombstone.Order)
		}
	}
	floor = floor.Later(h.snapshots.LatestDrop(before))
	if len(old) == 0 && floor == (records.Order{}) {
		return nil
	}
	if err := h.fence.raiseFloor(floor); err != nil {
		return err
	}
	if err := h.snapshots.ForgetDrops(before); err != nil {
		return err
	}
	for uid, order := range old {
		if err := h.deleteTombstone(uid, order); err != nil {
			return err
		}
	}
	return nil
}

// deleteTombstone keeps one that has been used again, or whose pod is still being removed.
func (h *Host) deleteTombstone(uid string, order records.Order) error {
	defer h.orders.lock(uid)()
	tombstone, err := h.records.Tombstone(uid)
	if err != nil || tombstone.Order != order || h.pod(uid) != nil {
		return err
	}
	return h.records.DeleteTombstone(uid)
}
