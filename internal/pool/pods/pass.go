package pods

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// pass is one look at one pod that exists.
type pass struct {
	*Reconciler
	situation
	memo   *memo
	hostIP string
	// lastGeneration is the highest that the pod's record or any host has.
	lastGeneration uint64
	// notSaved is why the save that a deletion waits for has failed.
	notSaved string
	// moveWaits is why a pod that its owner wants elsewhere has no target.
	moveWaits string
}

func (r *Reconciler) reconcile(ctx context.Context, uid types.UID) error {
	m := r.memoOf(uid)
	pod := r.Pods.ByUID(uid)
	if pod == nil {
		return r.reconcileMissing(ctx, uid, m)
	}
	r.setOrphan(m, false)
	if m.written != nil && podcache.Newer(m.written, pod) {
		pod = m.written
	} else {
		m.written = nil
	}

	p := &pass{Reconciler: r, memo: m, situation: situation{pod: pod, now: time.Now()}}
	var err error
	if p.placed, err = placement.Of(pod); err == nil {
		p.sleep, err = placement.HibernationOf(pod)
	}
	if err == nil {
		p.move.Move, err = placement.MoveOf(pod)
	}
	if err != nil {
		if r.reminderDue(uid, m) {
			r.Recorder.Eventf(pod, corev1.EventTypeWarning, "UnreadablePlacement", "The pool leaves the pod as it is: %v", err)
		}
		return nil
	}
	// The pod need not wait for its finalizer.
	return errors.Join(p.keepFinalizer(ctx), p.advance(ctx))
}

func (p *pass) advance(ctx context.Context) error {
	p.watchSnapshot(p.pod.UID, p.pod.Namespace, p.awaitedSnapshot())
	if err := p.look(); err != nil {
		return err
	}
	p.lookAtSleep()
	p.lookAtMove()
	p.saveOnDelete(ctx)
	p.unhosted.count(p.pod, p.resting())
	if p.resting() {
		p.countAsleep(p.pod.UID, p.pod)
	} else {
		p.countAsleep(p.pod.UID, nil)
	}
	next := decide(p.situation)
	p.reportMove(next)
	p.reportSilence(next)
	p.renewSources()
	p.beginTrace(next)
	defer p.settleTrace()
	return p.take(ctx, next)
}

// look fills in the situation, after clearing away what earlier placements have left on hosts.
func (p *pass) look() error {
	if p.placed.Generation <= p.memo.refused && !p.released() {
		p.placed = placement.Placement{Generation: p.placed.Generation}
	}
	p.claimTarget()
	// In this order, the address of a pod that falls asleep or wakes is never free in between.
	if p.placed.Placed() && !podcache.Ended(p.pod) {
		p.waitlist.remove(p.pod.UID)
		p.claim(p.pod, p.placed, p.machine())
	}
	p.keep(p.pod, p.sleep, p.memo)
	if !p.placed.Placed() {
		p.Ledger.Withdraw(p.pod.UID)
	}
	p.settling = p.waitlist.settling(p.now)

	known := p.Ledger.Pod(p.pod.UID, p.placed.Host)
	p.link, p.lease, p.contested, p.lastGeneration = known.Link, known.Lease, known.Contested, max(p.placed.Generation, p.move.Generation)
	if known.HostAddress.IsValid() {
		p.hostIP = known.HostAddress.String()
	}
	recorded := p.placed
	for _, host := range slices.Sorted(maps.Keys(known.Reports)) {
		report := known.Reports[host]
		p.lastGeneration = max(p.lastGeneration, report.GetGeneration())
		gone := superseded(host, report, recorded) || leftBehind(host, report, recorded, p.move.Move)
		if gone && p.keepsForwarding(host, report, known.Reports[recorded.Host]) {
			p.move.forwarding = true
		} else if gone || host != p.placed.Host && podcache.Ended(p.pod) && ledger.HasVM(report) {
			if err := p.Orders.RemovePod(host, p.pod.UID, report.GetGeneration()); err != nil {
				return err
			}
		} else if host == p.placed.Host {
			if p.report = report; report.GetVmState() != hostv1.VMState_VM_STATE_INCOMING {
				p.placed.Generation = report.GetGeneration()
			}
		}
	}
	return nil
}

func (p *pass) take(ctx context.Context, next step) error {
	if deadline, ok := podstatus.Deadline(p.pod); ok && p.now.Before(deadline) && next != follow && next != retire {
		p.queue.AddAfter(p.pod.UID, deadline.Sub(p.now))
	}
	if p.now.Before(p.save.retryAt) {
		p.queue.AddAfter(p.pod.UID, p.save.retryAt.Sub(p.now))
	}
	if p.settling && p.sleep.Stage != placement.Awake {
		p.queue.AddAfter(p.pod.UID, settleTime)
	}
	switch next {
	case await:
		return p.keepReadiness(ctx)
	case beginMove:
		return p.beginMove(ctx)
	case adoptMove:
		return p.adoptMove(ctx)
	case followMove:
		return p.moveWithVolumes(ctx)
	case cancelMove:
		return p.cancelMove(ctx)
	case dropMove:
		return p.dropMove(ctx, cmp.Or(p.move.stop, p.moveReport().GetFailure()))
	case breakMove:
		return p.breakMove(ctx)
	case switchHost:
		return p.switchHost(ctx)
	case prove:
		return p.update(ctx)
	case beginSave:
		return p.beginSave(ctx)
	case followSave:
		return p.followSave(ctx)
	case commit:
		return p.commit(ctx)
	case abandon:
		return p.abandon(ctx)
	case rest:
		return p.rest(ctx)
	case followRestore:
		return p.followRestore(ctx)
	case awaken:
		return p.awaken(ctx)
	case restoreElsewhere:
		return p.restoreElsewhere(ctx)
	case release:
		return p.release(ctx)
	case leaveHost:
		return p.leaveHost(ctx)
	case place:
		return p.place(ctx)
	case start:
		return p.startWithVolumes(ctx)
	case follow:
		return p.follow(ctx)
	case finish:
		return p.finish(ctx)
	case withdraw:
		return p.withdraw()
	case cancel:
		return p.endWithoutVM(ctx, podstatus.Ended("", ""))
	case expire:
		return p.endWithoutVM(ctx, podstatus.DeadlineExceeded())
	case failLost:
		return p.failLost(ctx, "its host no longer has it")
	case giveUp:
		return p.giveUp(ctx)
	case destroy:
		return p.remove()
	case retire:
		return p.retire(ctx)
	}
	return nil
}
