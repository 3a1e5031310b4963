package pods

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

// searchReview is how often a pod whose record was erased looks whether every host has answered.
const searchReview = 2 * time.Second

// reportSilence warns when a pod's host falls silent, and again if it does so after its return.
func (p *pass) reportSilence(next step) {
	if !p.lease.Silent {
		delete(p.memo.complaints, podstatus.ReasonUnreachable)
	} else if next == await || next == follow {
		p.complain(podstatus.ReasonUnreachable, fmt.Sprintf("Host %s is silent, so the pod may be paused or gone", p.placed.Host))
	}
}

// keepReadiness is for a pod of which hostd says nothing. A host that renews its lease runs its VMs,
// which is enough to undo the node lifecycle controller's mark, but not the pool's own.
func (p *pass) keepReadiness(ctx context.Context) error {
	seen := podstatus.Observation{VMRunning: !p.lease.Silent, Reason: p.pod.Status.Reason, Message: p.pod.Status.Message}
	if p.lease.Silent || p.link == ledger.Unreachable && p.lease.Renewed && podstatus.MarkedNotReady(p.pod) {
		return p.write(ctx, p.status(seen))
	}
	return nil
}

// giveUp fails a pod whose host is over. Its VM goes when that host answers, before it gets a new lease.
func (p *pass) giveUp(ctx context.Context) error {
	reason, what := reasonHostLost, "was silent until its lease had run out"
	switch {
	case p.link == ledger.Absent:
		if err := p.confirmRemoved(ctx, p.placed.Host); err != nil {
			return err
		}
		reason, what = reasonHostRemoved, "was removed from the pool"
	case p.lease.Dead:
		reason, what = reasonHostDead, "was declared dead"
	}
	// If the lease was ended by the operator's word, the VM may be running.
	if p.link == ledger.Known {
		if err := p.remove(); err != nil {
			return err
		}
	}
	outcome := podstatus.Ended(reason, fmt.Sprintf("The pod's host %s %s", p.placed.Host, what))
	if err := p.fail(ctx, outcome, disruption(outcome)); err != nil {
		return err
	}
	if p.unsaved {
		p.Recorder.Eventf(p.pod, corev1.EventTypeWarning, reasonNotSaved, "The pod is deleted without waiting for its VMSnapshot, since its host %s", what)
	}
	return nil
}

// removeEverywhere is for a pod that has run and whose record was erased, so that any host may have it.
func (p *pass) removeEverywhere() (gone bool, err error) {
	gone = true
	for _, host := range p.Ledger.Hosts() {
		known := p.Ledger.Pod(p.pod.UID, host.Name)
		if report := known.Reports[host.Name]; report != nil {
			if err := p.Orders.RemovePod(host.Name, p.pod.UID, report.GetGeneration()); err != nil {
				return false, err
			}
		}
		gone = gone && (known.Link == ledger.Known || over(known.Link, known.Lease))
	}
	if !gone {
		p.queue.AddAfter(p.pod.UID, searchReview)
	}
	return gone, nil
}
