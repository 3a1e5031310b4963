package pods

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// A pod goes to sleep in these steps, any of which a new leader can take over:
//
//  1. beginSave records a fresh snapshot ID.
//  2. followSave has the host pause and save the VM, records the manifest, and waits for copies.
//  3. commit records in one write that the pod is asleep and has no host.
//  4. look removes the VM, whose placement that write has superseded.
//
// Before the commit, abandon may take the ID out of the record, and only after that is the VM
// resumed. Both writes need the version of the pod that names the ID, so just one can succeed, and
// no VM runs on after its snapshot was committed.

const (
	// A failed save is tried again after firstSavePause, and then after twice as long each time.
	firstSavePause = 5 * time.Second
	lastSavePause  = 5 * time.Minute
	settlePoll     = 200 * time.Millisecond
	// failingPatience is how long a pod stays paused while the copying of its snapshot fails.
	failingPatience = 15 * time.Second
	// copyPatience is how long it stays paused while the copying merely takes long.
	copyPatience = 30 * time.Minute
)

const (
	reasonInvalidAnnotation = "InvalidAnnotation"
	reasonSnapshotLost      = "SnapshotLost"
	noCopyLeft              = "No copy of the pod's snapshot is left, so it cannot wake unless a host that has one returns"
)

// saveMemo is what a term remembers of its tries at hibernating one pod.
type saveMemo struct {
	began time.Time
	// suspended is the snapshot ID in the last order, if the host has accepted that.
	suspended    string
	copyingSince time.Time
	failingSince time.Time
	failures     int
	retryAt      time.Time
	// bytes is the size of the last snapshot that came to nothing.
	bytes int64
}

func backOff(first, last time.Duration, failures int) time.Duration {
	return min(first<<min(failures, 16), last)
}

// lookAtSleep fills in what the situation says of hibernation.
func (p *pass) lookAtSleep() {
	var err error
	if p.wantsSleep, err = podspec.Hibernate(p.pod); err != nil {
		// A slip of the keyboard neither wakes a pod nor stops it.
		p.wantsSleep = p.sleep.Stage == placement.Saving || p.sleep.Stage == placement.Asleep
		p.complain(reasonInvalidAnnotation, "The pod stays as it is: "+err.Error())
	} else {
		delete(p.memo.complaints, reasonInvalidAnnotation)
	}
	save := &p.memo.save
	if !p.wantsSleep {
		save.failures, save.retryAt, save.bytes = 0, time.Time{}, 0
	}
	if p.sleep.Stage != placement.Awake {
		p.copies = p.Copies.Status(p.sleep.SnapshotID)
		p.countVolumes()
	}
	// No copy can be made while the pod's host is silent, so that time does not count.
	if p.sleep.Stage != placement.Saving || p.sleep.Manifest == "" || p.link != ledger.Known {
		save.copyingSince = time.Time{}
	} else if save.copyingSince.IsZero() {
		save.copyingSince = p.now
	}
	if save.copyingSince.IsZero() || !p.copies.Failing {
		save.failingSince = time.Time{}
	} else if save.failingSince.IsZero() {
		save.failingSince = p.now
	}
	p.save = *save
}

func (p *pass) beginSave(ctx context.Context) error {
	if err := p.Copies.CanKeep(p.pod.Namespace, p.save.bytes); err != nil && p.settling {
		// The other hosts may only be slow to answer a new leader.
		p.queue.AddAfter(p.pod.UID, settlePoll)
		return p.follow(ctx)
	} else if err != nil {
		return p.saveFailed(ctx, err.Error())
	}
	p.sleep = placement.Hibernation{Stage: placement.Saving, SnapshotID: copies.NewID()}
	p.memo.save.began = p.now
	return p.write(ctx, p.status(p.observed(p.sleep.Condition("The pod is being saved"))))
}

// followSave keeps the host at the save, and records the manifest once there is one.
func (p *pass) followSave(ctx context.Context) error {
	description := p.describe(ctx).Pod
	// A host that has lost its record of the pod says so only to an order.
	mute := p.report.GetVmState() == hostv1.VMState_VM_STATE_DOWN && p.suspension() == nil
	if mute || p.save.suspended != p.sleep.SnapshotID || digest(description) != p.memo.sent {
		suspend := &hostv1.Save{Name: p.sleep.Name(p.pod), SpecDigests: podspec.Digests(p.pod)}
		if err := p.resend(ctx, &hostv1.EnsurePodRequest{Pod: description, Suspend: suspend}); err != nil {
			return err
		}
		p.queue.Add(p.pod.UID)
		return nil
	}
	if p.sleep.Manifest = p.suspension().GetManifest(); p.sleep.Manifest == "" {
		return nil
	}
	if until, waiting := p.patienceEnds(); waiting {
		p.queue.AddAfter(p.pod.UID, until.Sub(p.now))
	}
	return p.write(ctx, p.status(p.observed(p.sleep.Condition("The pod is paused until its snapshot has enough copies"))))
}

func (p *pass) commit(ctx context.Context) error {
	if p.link == ledger.Absent {
		if err := p.confirmRemoved(ctx, p.placed.Host); err != nil {
			return err
		}
	}
	seen := p.observed(placement.Unplaced(p.placed.Generation, string(placement.Asleep), "The pod is asleep"))
	seen.VMRunning, seen.Unreachable, seen.HostIP = false, false, ""
	p.sleep.Stage, p.placed = placement.Asleep, placement.Placement{Generation: p.placed.Generation}
	if err := p.write(ctx, p.status(seen)); err != nil {
		return fmt.Errorf("record the snapshot: %w", err)
	}
	p.metrics.hibernations.WithLabelValues("ok").Inc()
	if !p.save.began.IsZero() {
		p.metrics.hibernateDuration.Observe(time.Since(p.save.began).Seconds())
	}
	p.memo.save = saveMemo{}
	p.Recorder.Event(p.pod, corev1.EventTypeNormal, "Hibernated", describeCopies(p.copies))
	return nil
}

// abandon only changes the record. The next pass finds a VM that is paused for no reason.
func (p *pass) abandon(ctx context.Context) error {
	if why := p.saveFailure(); why != "" && p.wantsSleep && !p.ending() {
		return p.saveFailed(ctx, why)
	}
	p.sleep = placement.Hibernation{}
	if err := p.write(ctx, p.status(p.observed(placement.NotHibernated(placement.ReasonAwake, "")))); err != nil {
		return err
	}
	p.metrics.hibernations.WithLabelValues("withdrawn").Inc()
	return nil
}

func (p *pass) saveFailed(ctx context.Context, why string) error {
	message := "The pod runs on, and hibernating is tried again: " + why
	p.sleep = placement.Hibernation{}
	if err := p.write(ctx, p.status(p.observed(placement.NotHibernated(placement.ReasonSaveFailed, message)))); err != nil {
		return err
	}
	save := &p.memo.save
	save.retryAt = p.now.Add(backOff(firstSavePause, lastSavePause, save.failures))
	save.failures, save.bytes = save.failures+1, cmp.Or(p.copies.Bytes, save.bytes)
	p.queue.Add(p.pod.UID)
	p.metrics.hibernations.WithLabelValues("failed").Inc()
	p.Recorder.Event(p.pod, corev1.EventTypeWarning, "HibernateFailed", message)
	return nil
}

// mayResume makes sure that the record is not a stale copy before an order resumes a saved VM: the
// last leader may have committed the snapshot since.
func (p *pass) mayResume(ctx context.Context) error {
	if p.report.GetSuspension().GetManifest() == "" {
		return nil
	}
	return p.confirmCurrent(ctx)
}

// rest keeps the record of a sleeping pod true.
func (p *pass) rest(ctx context.Context) error {
	p.waitlist.remove(p.pod.UID)
	p.Ledger.Release(p.pod.UID)
	// It wakes with new tokens.
	p.resolver.Forget(p.pod.UID)
	p.memo.restore = restoreMemo{}
	if p.copies.Lost {
		p.complain(reasonSnapshotLost, noCopyLeft)
	}
	asleep := placement.Unplaced(p.placed.Generation, string(placement.Asleep), "The pod is asleep")
	return p.write(ctx, p.status(podstatus.Observation{Conditions: []corev1.PodCondition{asleep}}))
}

// sleepCondition returns the Hibernated condition where it follows from the situation alone.
func (p *pass) sleepCondition() (_ corev1.PodCondition, due bool) {
	current := placement.HibernatedConditionOf(p.pod)
	switch record := p.sleep; {
	case record.Stage.Saved():
		if !p.released() {
			record.Released = 0
		}
		if record.Stage = placement.Asleep; p.placed.Placed() {
			record.Stage = placement.Waking
			return record.Condition("The pod is being restored"), true
		}
		// Hosts that have yet to answer a new leader have lost nothing.
		if p.settling && !p.copies.Durable && current.Reason == string(placement.Asleep) {
			return corev1.PodCondition{}, false
		}
		record.Holders = slices.Sorted(slices.Values(p.copies.Holders))
		if p.copies.Artifact != "" {
			record.Artifact = p.copies.Artifact
		}
		return record.Condition(describeCopies(p.copies)), true
	case record.Stage == placement.Saving:
		return corev1.PodCondition{}, false
	case p.wantsSleep:
		waits := p.pod.Status.Phase != corev1.PodRunning
		return placement.NotHibernated(placement.ReasonNotRunning, "The pod will be hibernated once it runs"), waits
	}
	return placement.NotHibernated(placement.ReasonAwake, ""), current != nil
}

func describeCopies(status copies.Status) string {
	count := fmt.Sprintf("%d copies", len(status.Holders))
	if len(status.Holders) == 1 {
		count = "1 copy"
	}
	switch {
	case status.Lost:
		return noCopyLeft
	case !status.Durable:
		return fmt.Sprintf("Saved, but with %s of %d wanted for now: %s", count, status.Wanted, status.Why)
	case status.Shortfall != "":
		return fmt.Sprintf("Saved with only %s: %s", count, status.Shortfall)
	}
	return "Saved with " + count
}
