package pods

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/podstatus"
	"github.com/vmpool/vmpool/kubelet/translate"
	"github.com/vmpool/vmpool/scheduler"
)

// Why a pod has no host, in its status, its Placed condition and its events.
const (
	reasonNoHost    = "NoHostFits"
	reasonRangeFull = "AddressRangeFull"
	reasonRejected  = "RejectedByHost"
	reasonDaemonSet = "DaemonSetPod"
	reasonVolumes   = "WaitingForVolumes"
	reasonEnded     = "PodEnded"
)

// place records a host, a generation and an address in the pod's status. No host hears of the pod
// before that write has succeeded, and it succeeds only on the version of the pod that we saw.
func (p *pass) place(ctx context.Context) error {
	if owner := daemonSetOf(p.pod); owner != "" {
		return p.holdDaemonSetPod(ctx, owner)
	}
	request, err := p.Requester.Request(p.pod)
	if unsupported := podspec.Check(p.pod); unsupported != nil {
		err = unsupported
	}
	if err != nil {
		return p.holdBack(ctx, podspec.ReasonUnsupported, err.Error())
	}
	if p.now.Before(p.memo.rejectedUntil) {
		p.queue.AddAfter(p.pod.UID, p.memo.rejectedUntil.Sub(p.now))
		return p.holdBack(ctx, reasonRejected, p.memo.rejection)
	}

	from, blocked := p.findBase()
	if blocked != nil {
		if blocked.reason == reasonNoSnapshot && p.settling && placement.ConditionOf(p.pod) != nil {
			p.queue.AddAfter(p.pod.UID, settleTime)
			return nil
		}
		return p.holdBack(ctx, blocked.reason, blocked.message)
	}
	p.adopt(from)

	machine := p.machine()
	request.Resources, request.Exclude = scheduler.ResourcesOf(machine.GetCharge()), p.shunnedHosts()
	if from != nil {
		request.Platform, request.Holders = scheduler.PlatformOf(from.Origin.GetPlatform()), from.Holders
	}
	if blocked := p.seekVolumes(&request); blocked != nil {
		return p.holdForVolumes(ctx, blocked)
	}
	placing := p.memo.trace.Step("place")
	chosen, err := p.waitlist.reserve(p.pod, request)
	placing.With(tracing.Host, chosen.Host).End(err)
	if _, full := errors.AsType[*ledger.RangeFull](err); full {
		return p.hold(ctx, reasonRangeFull, err.Error())
	} else if err != nil {
		// Hosts that have yet to answer a new leader would only make every message change twice.
		if p.settling && placement.ConditionOf(p.pod) != nil {
			p.queue.AddAfter(p.pod.UID, settleTime)
			return nil
		}
		if failure := p.memo.restore.lastFailure; failure != "" {
			return p.hold(ctx, reasonNoHost, err.Error()+". "+failure)
		}
		return p.hold(ctx, reasonNoHost, err.Error())
	}

	chosen.Generation = p.lastGeneration + 1
	unplaced := p.placed
	p.placed = chosen
	if address := p.Ledger.Host(chosen.Host).Address; address.IsValid() {
		p.hostIP = address.String()
	}
	// As on a kubelet, a pod that waits for a volume has its room but shows no address.
	var description translate.Result
	if p.pod.Status.PodIP == "" {
		description = p.describe(ctx)
	}
	if description.Held {
		p.placed = unplaced
		if description.OverLimit != "" {
			p.hostIP = ""
			return p.holdBack(ctx, podspec.ReasonUnsupported, description.OverLimit)
		}
		waiting := placement.Unplaced(unplaced.Generation, reasonVolumes, "A volume cannot be set up: see the pod's events")
		return p.write(ctx, p.status(podstatus.Observation{HostIP: p.hostIP, Conditions: []corev1.PodCondition{waiting}}))
	}
	seen := podstatus.Observation{PodIP: chosen.Address.String(), HostIP: p.hostIP, Conditions: []corev1.PodCondition{chosen.Condition()}}
	if err := p.write(ctx, p.status(seen)); err != nil {
		// The reservation stays: the write may have been applied.
		return fmt.Errorf("record the placement: %w", err)
	}
	p.claim(p.pod, chosen, machine)
	p.memo.placedAt, p.memo.restore.began = time.Now(), time.Time{}
	if from != nil {
		p.memo.placedAt, p.memo.restore.began = time.Time{}, time.Now()
	}
	p.starting.add(p.pod.UID, time.Now())
	p.burst.notePlacement(time.Now())
	p.metrics.placements.Inc()
	p.Recorder.Eventf(p.pod, corev1.EventTypeNormal, "Placed", "Placed on %s with address %s. %s", chosen.Host, chosen.Address, podspec.DescribeSize(machine))
	return nil
}

// holdBack holds a pod that more room would not help.
func (p *pass) holdBack(ctx context.Context, reason, message string) error {
	p.waitlist.remove(p.pod.UID)
	p.Ledger.Release(p.pod.UID)
	return p.hold(ctx, reason, message)
}

// hold keeps the pod Pending, and says why.
func (p *pass) hold(ctx context.Context, reason, message string) error {
	news := p.pod.Status.Reason != reason || p.pod.Status.Message != message
	if err := p.writeHeld(ctx, reason, message); err != nil {
		return err
	}
	if p.reminderDue(p.pod.UID, p.memo) || news {
		p.Recorder.Event(p.pod, corev1.EventTypeWarning, reason, message)
	}
	return nil
}

func (p *pass) writeHeld(ctx context.Context, reason, message string) error {
	return p.write(ctx, p.status(podstatus.Observation{
		Reason: reason, Message: message,
		Conditions: []corev1.PodCondition{placement.Unplaced(p.placed.Generation, reason, message)},
	}))
}

func (p *pass) shun(duration time.Duration) {
	if p.memo.shunned == nil {
		p.memo.shunned = map[string]time.Time{}
	}
	p.memo.shunned[p.placed.Host] = p.now.Add(duration)
}

// shunnedHosts lists the hosts that have just refused the pod, and comes back when that is over.
func (p *pass) shunnedHosts() []string {
	for host, until := range p.memo.shunned {
		if p.now.Before(until) {
			p.queue.AddAfter(p.pod.UID, until.Sub(p.now))
		} else {
			delete(p.memo.shunned, host)
		}
	}
	return slices.Sorted(maps.Keys(p.memo.shunned))
}

// withdraw gives up a placement that has not started, such as one whose address another pod has too
// after a late write from a deposed leader. The host first promises never to start it.
func (p *pass) withdraw() error {
	if err := p.remove(); err != nil {
		return err
	}
	p.memo.refused = p.placed.Generation
	p.queue.Add(p.pod.UID)
	return nil
}
