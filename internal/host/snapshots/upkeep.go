package snapshots

import (
	"context"
	"errors"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	checkInterval = 10 * time.Minute
	// upkeepPause lets a burst of drops, or of reads that meet damage, cost one pass.
	upkeepPause = time.Second
	scrubPoll   = time.Minute
	// scrubRest is how many times as long as it took to read a snapshot the scrub then rests.
	scrubRest = 9
)

// Run looks for damage and collects what nothing needs, until ctx ends.
func (h *Holder) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { h.keepScrubbing(ctx) })
	running.Go(func() { repeat(ctx, checkInterval, h.damaged, func() { h.checkAll(ctx) }) })
	repeat(ctx, h.config.CollectInterval, h.littered, func() { h.collect(ctx) })
}

func (h *Holder) collect(ctx context.Context) {
	err := h.store.Collect(ctx)
	if err != nil && ctx.Err() == nil {
		h.unpinDamagedCaches()
		err = h.store.Collect(ctx)
	}
	if ctx.Err() != nil {
		return
	}
	if h.metrics.count(operationCollect, err); err != nil {
		h.config.Logger.Error("cannot collect the snapshot store", "error", err)
	}
}

// unpinDamagedCaches lets go of bundles, templates and images whose pin or manifest can't be read,
// which would stop collection for good. They are put again when they are next needed.
func (h *Holder) unpinDamagedCaches() {
	for _, pin := range h.store.Pins() {
		if strings.HasPrefix(pin.Name, pinPrefix) || errors.Is(pin.Err, snapshot.ErrNewerVersion) {
			continue
		}
		if pin.Err == nil {
			if _, err := h.store.Closure(pin.Manifest); !isDamage(err) {
				continue
			}
		}
		h.config.Logger.Warn("dropping a damaged entry from the snapshot store", "pin", pin.Name, "error", h.store.Unpin(pin.Name))
	}
}

// repeat makes a pass now, whenever it is asked to, and every so often.
func repeat(ctx context.Context, every time.Duration, asked <-chan struct{}, pass func()) {
	for ctx.Err() == nil {
		pass()
		ctxtime.Sleep(ctx, upkeepPause)
		select {
		case <-ctx.Done():
		case <-asked:
		case <-time.After(every):
		}
	}
}

func (h *Holder) heldIDs() (ids []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range h.entries {
		if h.held(id) != nil {
			ids = append(ids, id)
		}
	}
	return ids
}

func (h *Holder) anyDamaged() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range h.entries {
		if h.held(id).GetDamage() != "" {
			return true
		}
	}
	return false
}

// checkAll reports which snapshots lack a part, and which are whole again. It reads no chunk.
func (h *Holder) checkAll(ctx context.Context) {
	for _, id := range h.heldIDs() {
		report := h.report(id)
		if report == nil || ctx.Err() != nil {
			continue
		}
		err := h.store.Check(manifestOf(report))
		if err != nil && !isDamage(err) {
			h.config.Logger.Error("cannot check a snapshot", "snapshot", id, "error", err)
			continue
		}
		h.mu.Lock()
		// Another report means that the copy was mended or dropped meanwhile.
		if h.held(id) == report {
			h.setDamage(id, err)
		}
		h.mu.Unlock()
	}
}

func isDamage(err error) bool {
	return errors.Is(err, snapshot.ErrDamaged) || errors.Is(err, snapshot.ErrNotFound)
}

// keepScrubbing reads one snapshot at a time, so that damage is found while other copies are whole.
func (h *Holder) keepScrubbing(ctx context.Context) {
	poll := min(scrubPoll, h.config.ScrubInterval)
	// read says when each manifest was last read, since many snapshots share what they require.
	read := map[snapshot.Digest]time.Time{}
	for rest := poll; ctxtime.Sleep(ctx, rest); {
		rest = poll
		if id := h.dueForScrub(); id != "" {
			began := time.Now()
			maps.DeleteFunc(read, func(_ snapshot.Digest, at time.Time) bool { return began.Sub(at) >= h.config.ScrubInterval })
			h.scrub(ctx, id, read)
			rest = min(scrubRest*time.Since(began), h.config.ScrubInterval)
		}
	}
}

// dueForScrub returns the snapshot that has gone unread the longest, if that is too long.
func (h *Holder) dueForScrub() (due string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	oldest := time.Now().Add(-h.config.ScrubInterval)
	for id, entry := range h.entries {
		if !entry.Dropped && entry.Checked.Before(oldest) {
			due, oldest = id, entry.Checked
		}
	}
	return due
}

func (h *Holder) scrub(ctx context.Context, id string, read map[snapshot.Digest]time.Time) {
	err := h.withHeld(id, func(digest snapshot.Digest) error {
		closure, err := h.store.Closure(digest)
		for _, member := range closure {
			if _, done := read[member]; !done || member == digest {
				read[member] = time.Now()
				err = errors.Join(err, h.store.VerifyOwn(ctx, member))
			}
		}
		return err
	})
	switch {
	case ctx.Err() != nil, errors.Is(err, ErrNotHeld):
		return
	case isDamage(err):
		raise(h.damaged)
	case err != nil:
		h.config.Logger.Error("cannot read a snapshot through", "snapshot", id, "error", err)
	}
	h.metrics.count(operationScrub, err)
	h.mu.Lock()
	defer h.mu.Unlock()
	if entry := h.entries[id]; h.held(id) != nil {
		entry.Checked = time.Now()
		h.entries[id] = entry
		if err := h.config.Records.PutSnapshot(id, entry); err != nil {
			h.config.Logger.Error("cannot record a scrub", "snapshot", id, "error", err)
		}
	}
}
