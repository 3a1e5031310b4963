package pods

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/failpoint"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

const (
	// gatewayLag is how long a source forwards after every host has the new route: gateways confirm none.
	gatewayLag = 500 * time.Millisecond
	// longestForwarding bounds the wait for hosts that do not confirm it.
	longestForwarding = 10 * time.Second
	routesPoll        = 50 * time.Millisecond
)

func (p *pass) cancelMove(ctx context.Context) error {
	if p.memo.move.stop = p.moveObstacle(); p.move.stopped {
		return p.copyReport(ctx)
	}
	description := p.describe(ctx).Pod
	if err := p.resend(ctx, &hostv1.EnsurePodRequest{Pod: description}); err != nil {
		return err
	}
	p.memo.move.stopped = true
	p.queue.Add(p.pod.UID)
	return nil
}

// breakMove removes the target's placement while the record still names it. The source may have
// handed the pod over, and its proof may yet arrive.
func (p *pass) breakMove(ctx context.Context) error {
	// Either host may only be missing from the cache.
	for host, link := range map[string]ledger.Link{p.move.From: p.link, p.move.To: p.move.targetLink} {
		if link != ledger.Absent {
			continue
		}
		if err := p.confirmRemoved(ctx, host); err != nil {
			return err
		}
	}
	if p.move.targetLink == ledger.Known {
		if err := p.confirmCurrent(ctx); err != nil {
			return err
		}
		if err := p.Orders.RemovePod(p.move.To, p.pod.UID, p.move.Generation); err != nil {
			return err
		}
	}
	return p.dropMove(ctx, fmt.Sprintf("host %s is gone or given up, or has lost the pod", p.move.From))
}

func (p *pass) dropMove(ctx context.Context, why string) error {
	why = cmp.Or(why, fmt.Sprintf("host %s no longer runs the pod", p.move.From))
	reason, result, kind := placement.ReasonMoveFailed, "failed", corev1.EventTypeWarning
	message := fmt.Sprintf("The move to %s has failed: %.600s", p.move.To, why)
	if why == stopNotNeeded {
		reason, result, kind = placement.ReasonMoveCancelled, "cancelled", corev1.EventTypeNormal
		message = fmt.Sprintf("The move to %s is called off, since %s", p.move.To, why)
	}
	seen := p.observed(placement.NotMoving(p.move.Generation, reason, message))
	if err := p.write(ctx, p.status(seen)); err != nil {
		return err
	}
	memo := &p.memo.move
	if memo.attempt = (attempt{}); reason == placement.ReasonMoveFailed {
		memo.retryAt = p.now.Add(backOff(firstMovePause, lastMovePause, memo.failures))
		memo.failures, memo.lastFailure = memo.failures+1, message
		memo.failedOn = append(slices.DeleteFunc(memo.failedOn, func(host string) bool { return host == p.move.To }), p.move.To)
	}
	// The source's last order must not go on naming the move.
	p.memo.sent = [sha256.Size]byte{}
	p.Moves.Report(p.pod.UID, moves.Status{State: moves.Failed, Why: message, Failures: memo.failures})
	p.metrics.moves.WithLabelValues(string(p.move.cause), result).Inc()
	p.Recorder.Event(p.pod, kind, reason, message)
	return nil
}

func (p *pass) switchHost(ctx context.Context) error {
	failpoint.Reach(failpoint.LeaderSeen)
	message := fmt.Sprintf("Moved from %s to %s", p.move.From, p.move.To)
	pause := p.moveReport().GetPause()
	if pause != nil {
		message += fmt.Sprintf(", with a pause of %s", pause.AsDuration().Round(time.Millisecond))
	}
	p.placed.Host, p.placed.Generation, p.lease = p.move.To, p.move.Generation, p.move.targetLease
	// The containers stay as they are until the target has spoken.
	seen := podstatus.Observation{
		VMRunning:  true,
		Conditions: []corev1.PodCondition{p.placed.Condition(), placement.NotMoving(p.move.Generation, placement.ReasonMoved, message)},
	}
	if address := p.Ledger.Host(p.move.To).Address; address.IsValid() {
		seen.HostIP = address.String()
	}
	if err := p.write(ctx, p.status(seen)); err != nil {
		return fmt.Errorf("record the handover: %w", err)
	}
	failpoint.Reach(failpoint.LeaderSwitched)
	p.memo.move, p.memo.sent, p.memo.inherited = moveMemo{}, [sha256.Size]byte{}, ""
	p.Moves.Wanted(p.pod.UID, p.placed.Host)
	p.Moves.Report(p.pod.UID, moves.Status{})
	p.metrics.moves.WithLabelValues(string(p.move.cause), "ok").Inc()
	if !p.move.began.IsZero() {
		p.metrics.moveDuration.Observe(time.Since(p.move.began).Seconds())
	}
	p.Recorder.Event(p.pod, corev1.EventTypeNormal, placement.ReasonMoved, message)
	return nil
}

// keepsForwarding reports whether a host that has handed the pod over is still needed: to pass on
// traffic that follows old routes, or its proof and the pod's connections to a target in doubt.
func (p *pass) keepsForwarding(host string, report, own *hostv1.PodReport) bool {
	if report.GetVmState() != hostv1.VMState_VM_STATE_HANDED_OVER || !p.placed.Placed() || podcache.Ended(p.pod) {
		return false
	}
	memo := &p.memo.forward
	if memo.generation != report.GetGeneration() {
		*memo = forwardMemo{generation: report.GetGeneration(), until: p.now.Add(longestForwarding)}
	}
	arrived := own != nil && own.GetVmState() != hostv1.VMState_VM_STATE_INCOMING
	if !memo.routed && arrived && p.Orders.Routed(p.placed.Address, p.placed.Host, host) {
		memo.routed, memo.until = true, p.now.Add(gatewayLag)
	}
	wait := memo.until.Sub(p.now)
	if wait > 0 && !memo.routed {
		wait = routesPoll
	}
	if wait > 0 {
		p.queue.AddAfter(p.pod.UID, wait)
	}
	return wait > 0
}

// forwardMemo says until when the source that had one generation goes on forwarding.
type forwardMemo struct {
	generation uint64
	until      time.Time
	routed     bool
}
