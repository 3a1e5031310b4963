package snapshots

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	// A restore that can't get its data within these attempts is better placed elsewhere.
	useAttempts = 3
	refetchWait = time.Second
)

// Contents is a pod's snapshot or a volume's copy, for as long as the call that it was passed to.
type Contents struct {
	Digest   snapshot.Digest
	Manifest *snapshotv1.Manifest
	store    *snapshot.Store
}

// Open returns one of the snapshot's files.
func (c *Contents) Open(name string) (*io.SectionReader, error) {
	return c.store.OpenFile(c.Digest, name)
}

func (h *Holder) withContents(digest snapshot.Digest, use func(*Contents) error) error {
	manifest, err := h.store.Manifest(digest)
	if err != nil {
		return err
	}
	if !holdable(manifest.Kind) {
		return fmt.Errorf("%s is not the snapshot of a pod", digest)
	}
	return use(&Contents{Digest: digest, Manifest: manifest, store: h.store})
}

// Use fetches what the host lacks of a snapshot and calls use, without making it one that the host
// holds. If use meets damage, that is fetched again and use is repeated. source gives the newest
// word on where the snapshot is.
func (h *Holder) Use(ctx context.Context, manifest string, source func() *snapshotv1.Source, use func(*Contents) error) error {
	digest, err := snapshot.ParseDigest(manifest)
	if err != nil {
		return err
	}
	lease := h.store.Begin()
	defer lease.Close()
	for attempt := 1; ; attempt++ {
		err := h.makeWhole(ctx, lease, digest, source)
		fetched := err == nil
		if fetched {
			if err = h.withContents(digest, use); !errors.Is(err, snapshot.ErrDamaged) {
				return err
			}
		}
		if attempt == useAttempts || ctx.Err() != nil || errors.Is(err, snapshot.ErrNewerVersion) {
			return err
		}
		h.config.Logger.Warn("fetching a snapshot again", "manifest", digest, "error", err)
		if fetched {
			// This finds the damage in the files that use did not reach.
			_ = h.store.Verify(ctx, digest)
		} else if !ctxtime.Sleep(ctx, refetchWait) {
			return ctx.Err()
		}
	}
}

func (h *Holder) makeWhole(ctx context.Context, lease *snapshot.Lease, digest snapshot.Digest, source func() *snapshotv1.Source) error {
	if lease.Hold(digest) == nil && h.store.Check(digest) == nil {
		return nil
	}
	err := h.withinLimits(ctx, h.restores, h.checkRoom, func(ctx context.Context, _ *Slot) error {
		fetched, _, err := h.config.Transfers.Fetch(ctx, lease, source())
		if err == nil && fetched != digest {
			return fmt.Errorf("its source has %s instead of %s", fetched, digest)
		}
		return err
	})
	if h.metrics.count(operationRestore, err); err != nil {
		return fmt.Errorf("fetch it: %w", err)
	}
	if h.anyDamaged() {
		raise(h.damaged)
	}
	return nil
}

// withHeld keeps a snapshot that the host holds for the length of a call, even if it is dropped.
func (h *Holder) withHeld(id string, use func(snapshot.Digest) error) error {
	lease := h.store.Begin()
	defer lease.Close()
	report := h.report(id)
	if report == nil {
		return fmt.Errorf("%w %.140q", ErrNotHeld, id)
	}
	if err := lease.Hold(manifestOf(report)); err != nil {
		return err
	}
	return use(manifestOf(report))
}

// Read calls read with a snapshot that the host holds.
func (h *Holder) Read(id string, read func(*Contents) error) error {
	return h.withHeld(id, func(digest snapshot.Digest) error { return h.withContents(digest, read) })
}

// Push copies a snapshot that the host holds to a registry, and returns its reference there.
func (h *Holder) Push(ctx context.Context, id string, artifact *snapshotv1.Artifact) (reference string, err error) {
	if artifact == nil {
		return "", fmt.Errorf("%w: it names no artifact", ErrInvalid)
	}
	if err := h.pushes.Acquire(ctx, 1); err != nil {
		return "", err
	}
	defer h.pushes.Release(1)
	err = h.withHeld(id, func(digest snapshot.Digest) (err error) {
		reference, err = h.config.Transfers.Push(ctx, digest, artifact)
		return err
	})
	h.metrics.count(operationPush, err)
	return reference, err
}
