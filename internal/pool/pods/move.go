package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/failpoint"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/work"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// The leader's steps in a move, any of which a new leader can take over:
//
//  1. beginMove records the source, the target and the target's generation.
//  2. followMove has the target wait for the pod, and then the source send it.
//  3. The source commits by itself. switchHost then places the pod on the target, which is also
//     the leader's proof of the handover.
//  4. look removes the source's placement once the routes have changed.
//
// A move that fails is taken out of the record only when the source can no longer hand it over, and
// the target's placement is removed only after that write. breakMove is the one exception.

const (
	// A failed move is tried again after firstMovePause, and then after twice as long each time.
	firstMovePause = time.Second
	lastMovePause  = 2 * time.Minute
	// targetReview catches the changes that give a pod a target without making room.
	targetReview = 5 * time.Second
	moveReview   = time.Second
	// Progress is reported after firstProgress, and then after twice as long each time, since a pod
	// that has too many events loses the later ones.
	firstProgress, lastProgress = 5 * time.Second, 10 * time.Minute
)

// claimTarget brings the ledger in line with the record. It comes before the pod's own claim.
func (p *pass) claimTarget() {
	if podcache.Ended(p.pod) {
		p.move.From, p.move.To = "", ""
	}
	if !p.move.UnderWay() {
		p.Ledger.ReleaseMove(p.pod.UID)
		return
	}
	p.Ledger.RecordMove(p.pod.UID, p.move.Move, scheduler.ResourcesOf(p.machine().GetCharge()))
}

// lookAtMove fills in what the situation says of moving.
func (p *pass) lookAtMove() {
	uid, host := p.pod.UID, p.placed.Host
	if podcache.Ended(p.pod) {
		host = ""
	}
	if selector, err := podspec.HostSelector(p.pod); host != "" && err != nil {
		p.complain(podspec.ReasonUnsupported, fmt.Sprintf("The pod stays where it is, since %s is %v", api.AnnotationHostSelector, err))
	} else if host != "" && p.Ledger.Excludes(host, selector) {
		p.Moves.Ask(uid, moves.Request{Cause: moves.Selector, From: host})
	} else {
		p.Moves.Withdraw(uid, moves.Selector)
	}
	p.move.request, p.move.calledOff = p.Moves.Wanted(uid, host)

	memo := &p.memo.move
	switch {
	case p.move.UnderWay():
		if memo.generation != p.move.Generation {
			memo.attempt = attempt{generation: p.move.Generation}
		}
		if memo.cause == "" {
			memo.cause = p.move.request.Cause
		}
		target := p.Ledger.Pod(uid, p.move.To)
		p.move.targetLink, p.move.targetLease = target.Link, target.Lease
		if target.Reports[p.move.To].GetGeneration() == p.move.Generation {
			p.move.targetReport = target.Reports[p.move.To]
		}
	case p.move.request == moves.Request{}:
		*memo = moveMemo{}
	}
	p.move.moveMemo = *memo
}

// reportMove tells the board how far the pod is, unless beginMove is about to.
func (p *pass) reportMove(next step) {
	status := moves.Status{Failures: p.move.failures}
	switch {
	case next == beginMove:
		return
	case p.move.UnderWay():
		status.State, status.From, status.To = moves.Moving, p.move.From, p.move.To
		status.Stalled = p.link == ledger.Unreachable || p.link == ledger.Absent
		// Nothing else tells of a host that has fallen silent.
		p.queue.AddAfter(p.pod.UID, moveReview)
	case p.move.request == moves.Request{}:
	case p.now.Before(p.move.retryAt):
		if status.State, status.Why = moves.Failed, p.move.lastFailure; status.Why == "" {
			status.State = moves.Queued
		}
		p.queue.AddAfter(p.pod.UID, p.move.retryAt.Sub(p.now))
	case p.move.forwarding:
		status.State = moves.Queued
	default:
		status.State, status.Why = moves.Unsteady, cmp.Or(p.unsteady(), "it is falling asleep")
	}
	p.Moves.Report(p.pod.UID, status)
}

func (p *pass) beginMove(ctx context.Context) error {
	target, waiting := p.reserveTarget()
	if target == "" {
		waiting.Failures = p.move.failures
		p.Moves.Report(p.pod.UID, waiting)
		p.queue.AddAfter(p.pod.UID, targetReview)
		// Whoever else asks for a move says in its own place why that waits.
		if waits := describeWait(p.move.request); waiting.State == moves.NoTarget && waits != "" && !p.settling {
			p.moveWaits = waits + ": " + waiting.Why
			p.complain(placement.ReasonMoveWaiting, p.moveWaits)
		}
		return p.follow(ctx)
	}
	move, cause := placement.Move{From: p.placed.Host, To: target, Generation: p.lastGeneration + 1}, p.move.request.Cause
	if err := p.write(ctx, p.status(p.observed(move.Condition(describeCause(cause))))); err != nil {
		// A conflict is soon over. Any other failure must not keep the other pods from their turn.
		memo, status := &p.memo.move, moves.Status{State: moves.Queued, Failures: p.move.failures}
		memo.retryAt, memo.lastFailure = p.now.Add(busyPause), ""
		if !apierrors.IsConflict(err) {
			memo.retryAt, memo.lastFailure = p.now.Add(firstMovePause), "the move could not be recorded: "+err.Error()
			status.State, status.Why = moves.Failed, memo.lastFailure
		}
		p.Moves.Report(p.pod.UID, status)
		return fmt.Errorf("record the move: %w", err)
	}
	failpoint.Reach(failpoint.LeaderRecorded)
	p.memo.move.attempt = attempt{generation: move.Generation, cause: cause, began: p.now, recorded: true}
	delete(p.memo.complaints, placement.ReasonMoveWaiting)
	p.Recorder.Eventf(p.pod, corev1.EventTypeNormal, "Moving", "Moving from %s to %s. %s", move.From, move.To, describeCause(cause))
	return nil
}

func describeWait(request moves.Request) string {
	switch {
	case request.Cause == moves.Selector:
		return fmt.Sprintf("Host %s does not match the pod's host selector, and no other can take it", request.From)
	case request.Cause == moves.Operator && request.To != "":
		return fmt.Sprintf("Host %s cannot take the pod", request.To)
	case request.Cause == moves.Operator:
		return "No other host can take the pod"
	}
	return ""
}

func describeCause(cause moves.Cause) string {
	switch cause {
	case moves.Drain:
		return "The host is being drained"
	case moves.Operator:
		return "An operator has asked for it"
	case moves.Selector:
		return "The host does not match the pod's host selector"
	case moves.Gap:
		return "A waiting pod needs the room"
	}
	return "The pod is being moved"
}

// reserveTarget returns the host on which room is now held, or else why there is none.
func (p *pass) reserveTarget() (target string, waiting moves.Status) {
	request, err := p.Requester.Request(p.pod)
	if err != nil {
		return "", moves.Status{State: moves.NoTarget, Why: err.Error(), Misfit: &scheduler.Unschedulable{}}
	}
	request.Resources = scheduler.ResourcesOf(cmp.Or(p.report.GetCharge(), p.machine().GetCharge()))
	request.Platform = p.Ledger.Pod(p.pod.UID, p.placed.Host).Platform
	shunned := p.shunnedHosts()

	waiting.State = moves.Queued
	p.Moves.Admit(p.pod.UID, p.placed.Host, func(busy []string) string {
		// Hosts on which a try has failed come last, in the order of their failures.
		for forgiven := range len(p.move.failedOn) + 1 {
			request.Exclude = slices.Concat(shunned, busy, p.move.failedOn[forgiven:])
			if target, err = p.Ledger.ReserveMove(p.pod.UID, request, p.move.request.To); err == nil {
				return target
			}
		}
		misfit, _ := errors.AsType[*scheduler.Unschedulable](err)
		if !slices.ContainsFunc(busy, func(host string) bool { return misfit.Reasons[host] == scheduler.Refused }) {
			waiting = moves.Status{State: moves.NoTarget, Why: err.Error(), Misfit: misfit}
			if len(misfit.Reasons) == 0 {
				waiting.Why = "the pool has no other host"
			}
		}
		return ""
	})
	return target, waiting
}

func (p *pass) adoptMove(ctx context.Context) error {
	remark := fmt.Sprintf("The move was taken up again at %s", p.now.UTC().Format(time.RFC3339Nano))
	if err := p.write(ctx, p.status(p.observed(p.move.Condition(remark)))); err != nil {
		return err
	}
	p.memo.move.recorded = true
	return nil
}

func (p *pass) followMove(ctx context.Context) error {
	p.reportProgress()
	// The move does not wait for the status, nor the status for it.
	return errors.Join(p.orderMove(ctx), p.copyReport(ctx))
}

func (p *pass) reportProgress() {
	memo, report := &p.memo.move, p.moveReport()
	if memo.toldAt.IsZero() {
		memo.toldAt = p.now
	}
	if report.GetSentBytes() == 0 || p.now.Sub(memo.toldAt) < backOff(firstProgress, lastProgress, memo.told) {
		return
	}
	memo.toldAt, memo.told = p.now, memo.told+1
	p.Recorder.Eventf(p.pod, corev1.EventTypeNormal, "MoveProgress", "Sent %s of memory and disk to %s, and about %s is left",
		copies.ShortBytes(report.GetSentBytes()), p.move.To, copies.ShortBytes(report.GetRemainingBytes()))
}

func (p *pass) orderMove(ctx context.Context) error {
	memo, description := &p.memo.move, p.describe(ctx).Pod
	if memo.offered && memo.ordered && digest(description) == p.memo.sent {
		return nil
	}
	memo.ordered = false
	// The target's reply has the pod looked at again, so a source that fails must not repeat the offer.
	if offer := digest(description); !memo.offered || offer != memo.offer {
		if err := p.offerMove(description); err != nil {
			return p.moveRefused(p.move.To, err)
		}
		memo.offered, memo.offer = true, offer
	}
	failpoint.Reach(failpoint.LeaderOffered)

	moveTo := &hostv1.MoveTo{Target: p.Ledger.Host(p.move.To).Peer(), Generation: p.move.Generation}
	if err := p.send(ctx, &hostv1.EnsurePodRequest{Pod: description, MoveTo: moveTo}); err != nil {
		return p.moveRefused(p.move.From, err)
	}
	memo.ordered = true
	failpoint.Reach(failpoint.LeaderOrdered)
	return nil
}

func (p *pass) offerMove(description *podv1.Pod) error {
	subject := &snapshotv1.Subject{Kind: &snapshotv1.Subject_MovingPod{MovingPod: string(p.pod.UID)}}
	grant, err := p.Grant(subject, p.move.To)
	if err != nil {
		return fmt.Errorf("let host %s fetch what the pod runs on: %w", p.move.To, err)
	}
	source := &snapshotv1.Source{Subject: subject, Grant: grant, Peers: []*snapshotv1.PeerAddress{p.Ledger.Host(p.move.From).Peer()}}
	return p.Orders.EnsurePod(p.move.To, &hostv1.EnsurePodRequest{
		Generation: p.move.Generation, Pod: description, Incoming: &hostv1.Incoming{Source: source, Generation: p.placed.Generation},
	}, nil)
}

// moveRefused has the move cancelled if the error is a definite no, and returns any other.
func (p *pass) moveRefused(host string, err error) error {
	refusal := hostclient.RefusalOf(err)
	if refusal == nil && grpcstatus.Code(err) != codes.DataLoss || refusal.GetReason() == hostv1.Refusal_REASON_STALE_EPOCH {
		return err
	}
	p.memo.move.stop = fmt.Sprintf("host %s refused: %.500s", host, err)
	p.queue.Add(p.pod.UID)
	return nil
}

// moveCondition returns the Moving condition of a pod that waits for a target, or has stopped to.
func (p *pass) moveCondition() (_ corev1.PodCondition, due bool) {
	if p.moveWaits != "" {
		return placement.NotMoving(p.move.Generation, placement.ReasonMoveWaiting, p.moveWaits), true
	}
	current := placement.MovingConditionOf(p.pod)
	over := current != nil && current.Reason == placement.ReasonMoveWaiting && p.move.request == moves.Request{}
	return placement.NotMoving(p.move.Generation, placement.ReasonMoveCancelled, "The pod need not move any more"), over
}

// retryMoves has the pods that lack a target looked at again whenever there is new room.
func (r *Reconciler) retryMoves(ctx context.Context, room work.Signal) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-room:
		}
		r.Moves.Retry(moves.NoTarget)
		ctxtime.Sleep(ctx, 10*busyPause)
	}
}
