package snapshots

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/snapshot"
)

// roomInterval is how often a job measures the disk. A snapshot's size is known only afterwards.
const roomInterval = 100 * time.Millisecond

// Job is the making or fetching of one snapshot.
type Job struct {
	name *hostv1.SnapshotName
	// manifest is what the job must end with, if that is known.
	manifest string
	// order is the latest that asked for it. It needs the holder's lock.
	order  records.Order
	cancel context.CancelCauseFunc

	done    chan struct{}
	outcome Outcome
	err     error
}

// Outcome is a snapshot that the host holds.
type Outcome struct {
	Report       *hostv1.SnapshotReport
	FetchedBytes int64
}

// Wait returns the job's outcome. The job goes on if ctx ends.
func (j *Job) Wait(ctx context.Context) (Outcome, error) {
	select {
	case <-j.done:
		return j.outcome, j.err
	case <-ctx.Done():
		return Outcome{}, ctx.Err()
	}
}

// Produce commits a snapshot through a lease.
type Produce func(context.Context, *snapshot.Lease, *Slot) (snapshot.Digest, error)

// Save makes a snapshot, unless the host has it or is getting it. A new job lasts as long as ctx.
func (h *Holder) Save(ctx context.Context, order records.Order, name *hostv1.SnapshotName, produce Produce) (*Job, error) {
	return h.begin(ctx, order, &Job{name: name}, func(ctx context.Context, lease *snapshot.Lease, held *hostv1.SnapshotReport) (digest snapshot.Digest, err error) {
		if held != nil {
			return manifestOf(held), nil
		}
		err = h.withinLimits(ctx, h.saves, h.checkRoomToKeep, func(ctx context.Context, slot *Slot) (err error) {
			began := time.Now()
			if digest, err = produce(ctx, lease, slot); err == nil {
				h.metrics.saveSeconds.Observe(time.Since(began).Seconds())
			}
			return err
		})
		h.metrics.count(operationSave, err)
		return digest, err
	})
}

// Hold fetches what the host lacks of a snapshot. A new job lasts as long as ctx.
func (h *Holder) Hold(ctx context.Context, order records.Order, name *hostv1.SnapshotName, source *snapshotv1.Source) (*Job, error) {
	job := &Job{name: name, manifest: source.GetSubject().GetManifest()}
	if source.GetSubject().GetKind() != nil || source.GetArtifact() == nil {
		if _, err := snapshot.ParseDigest(job.manifest); err != nil {
			return nil, fmt.Errorf("%w: the source needs a manifest or an artifact: %w", ErrInvalid, err)
		}
	}
	return h.begin(ctx, order, job, func(ctx context.Context, lease *snapshot.Lease, held *hostv1.SnapshotReport) (digest snapshot.Digest, err error) {
		if held != nil && h.store.Check(manifestOf(held)) == nil {
			return manifestOf(held), nil
		}
		err = h.withinLimits(ctx, h.copies, h.checkRoomToKeep, func(ctx context.Context, _ *Slot) (err error) {
			if held != nil {
				// Damage seldom comes alone, and a fetch mends only what has been found.
				_ = h.store.Verify(ctx, manifestOf(held))
				source = proto.CloneOf(source)
				source.Subject = &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: held.Manifest}}
			}
			var stats snapshot.FetchStats
			digest, stats, err = h.config.Transfers.Fetch(ctx, lease, source)
			job.outcome.FetchedBytes = stats.Bytes
			return err
		})
		h.metrics.count(operationCopy, err)
		// Other snapshots may share what was mended.
		if held != nil {
			raise(h.damaged)
		}
		return digest, err
	})
}

// work makes a snapshot whole in a lease. held is the host's copy, if it has one.
type work func(ctx context.Context, lease *snapshot.Lease, held *hostv1.SnapshotReport) (snapshot.Digest, error)

// begin runs a job, or returns the one that is under way for its snapshot.
func (h *Holder) begin(ctx context.Context, order records.Order, job *Job, do work) (*Job, error) {
	if err := CheckName(job.name); err != nil {
		return nil, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	id := job.name.Id
	if err := h.unreadable[id]; errors.Is(err, records.ErrNewer) {
		return nil, err
	}
	if entry := h.entries[id]; entry.Dropped && !entry.Order.Before(order) {
		return nil, ErrDropped
	}
	held := h.held(id)
	if held != nil {
		if err := job.agrees(held.Name, held.Manifest); err != nil {
			return nil, err
		}
	}
	if running := h.jobs[id]; running != nil {
		if err := job.agrees(running.name, running.manifest); err != nil {
			return nil, err
		}
		running.order = running.order.Later(order)
		return running, nil
	}
	job.order, job.done = order, make(chan struct{})
	ctx, job.cancel = context.WithCancelCause(ctx)
	h.jobs[id] = job
	h.working.Go(func() {
		defer close(job.done)
		defer job.cancel(nil)
		lease := h.store.Begin()
		digest, err := do(ctx, lease, held)
		report := held
		if err == nil && (held == nil || held.Damage != "" && h.store.Check(digest) == nil) {
			report, err = h.describe(job.name, digest)
		}
		job.outcome.Report, job.err = h.finish(job, report, err)
		if lease.Close(); job.err != nil {
			raise(h.littered)
		}
	})
	return job, nil
}

// agrees keeps one ID from naming two snapshots.
func (j *Job) agrees(name *hostv1.SnapshotName, manifest string) error {
	switch {
	case name.Namespace != j.name.Namespace:
		return fmt.Errorf("%w: the host has snapshot %s in another namespace", ErrInvalid, name.Id)
	case manifest != "" && j.manifest != "" && manifest != j.manifest:
		return fmt.Errorf("%w: the host has snapshot %s with the manifest %s, not %s", ErrInvalid, name.Id, manifest, j.manifest)
	default:
		return nil
	}
}

func holdable(kind snapshotv1.Kind) bool {
	return kind == snapshotv1.Kind_KIND_POD || kind == snapshotv1.Kind_KIND_VOLUME
}

func (h *Holder) describe(name *hostv1.SnapshotName, digest snapshot.Digest) (*hostv1.SnapshotReport, error) {
	manifest, err := h.store.Manifest(digest)
	switch {
	case err != nil:
		return nil, err
	case !holdable(manifest.Kind):
		return nil, fmt.Errorf("%w: %s is not the snapshot of a pod", ErrInvalid, digest)
	case manifest.Origin.GetNamespace() != name.Namespace:
		return nil, fmt.Errorf("%w: the snapshot was not taken in namespace %.80q, and may be used in no other than its own", ErrInvalid, name.Namespace)
	}
	size, err := h.store.StoredBytes(digest)
	return &hostv1.SnapshotReport{Name: name, Manifest: digest.String(), Origin: manifest.Origin, StoredBytes: size}, err
}

// finish ends a job, and makes its snapshot the host's unless it failed or was dropped meanwhile.
func (h *Holder) finish(job *Job, report *hostv1.SnapshotReport, err error) (*hostv1.SnapshotReport, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	id := job.name.Id
	if h.jobs[id] != job {
		return nil, ErrDropped
	}
	delete(h.jobs, id)
	if err != nil {
		h.config.Logger.Warn("cannot get a snapshot", "snapshot", id, "error", err)
		return nil, err
	}
	entry, isNew := h.entries[id], h.held(id) == nil
	if isNew {
		entry.Checked = time.Now()
	} else if entry.Report.Message.Damage != "" && h.store.Check(manifestOf(report)) != nil {
		// The damage was found while the job ran.
		report = entry.Report.Message
	}
	entry.Order, entry.Dropped, entry.Report = entry.Order.Later(job.order), false, records.WireOf(report)
	if err = h.store.Pin(pinPrefix+id, manifestOf(report), nil); err == nil {
		err = h.config.Records.PutSnapshot(id, entry)
	}
	if err != nil {
		if isNew && h.unreadable[id] == nil {
			h.unpin(id)
		}
		return nil, fmt.Errorf("record the snapshot: %w", err)
	}
	h.entries[id] = entry
	delete(h.unreadable, id)
	h.reporter.PutSnapshot(report)
	if isNew {
		h.config.Logger.Info("snapshot held", "snapshot", id, "manifest", report.Manifest, "bytes", report.StoredBytes)
	}
	return report, nil
}

// withinLimits runs work once it has a slot, and ends it if the disk runs low.
func (h *Holder) withinLimits(ctx context.Context, slots *semaphore.Weighted, checkRoom func() error, work func(context.Context, *Slot) error) error {
	slot := &Slot{slots: slots}
	if err := slot.take(ctx); err != nil {
		return err
	}
	defer slot.release()
	if err := checkRoom(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	h.working.Go(func() {
		for ctxtime.Sleep(ctx, roomInterval) {
			if err := checkRoom(); err != nil {
				// With this cause a fetch frees what it has, instead of keeping it to resume with.
				cancel(lowDisk{err})
			}
		}
	})
	switch err := work(ctx, slot); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, snapshot.ErrFull), errors.Is(err, syscall.ENOSPC):
		return fmt.Errorf("%w: %w", ErrNoRoom, err)
	default:
		return err
	}
}

// lowDisk makes an error the store's ErrFull without changing its text.
type lowDisk struct{ error }

func (e lowDisk) Unwrap() []error { return []error{e.error, snapshot.ErrFull} }

// checkRoomToKeep is for what stays in the store. VMs' disks are sparse, so free space alone would
// let snapshots take what those have been promised.
func (h *Holder) checkRoomToKeep() error {
	if err := h.checkRoom(); err != nil {
		return err
	}
	if h.allowance() < h.config.MinFreeBytes {
		return fmt.Errorf("%w: the store has %dMi, and the rest is promised to pods or kept by snapshot-min-free", ErrNoRoom, h.store.Stats().Bytes>>20)
	}
	return nil
}

func (h *Holder) checkRoom() error {
	free, err := h.config.FreeBytes()
	if err == nil && free < uint64(h.config.MinFreeBytes) {
		err = fmt.Errorf("%w: %dMi is free, and snapshot-min-free keeps %dMi", ErrNoRoom, free>>20, h.config.MinFreeBytes>>20)
	}
	return err
}
