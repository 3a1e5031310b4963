package pods

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/kubelet/podstatus"
	"github.com/vmpool/vmpool/kubelet/translate"
)

const (
	// quietStart is how long a new pod's steps towards Ready go unwritten. Most get there sooner,
	// and kube-scheduler scans all of the Node's pods for each write.
	quietStart = time.Second
	// burstQuietStart takes its place in a burst of pods, when a write can least be afforded.
	burstQuietStart = 10 * time.Second
	// shunTime is how long a host that refused a pod is passed over for it.
	shunTime = 10 * time.Second
	// rejectionTime is how long a pod whose description is invalid waits before another try.
	rejectionTime = time.Minute
	// stopSlack is how long past its grace period a VM may take before it is removed by force.
	stopSlack = time.Minute
)

// start sends a placed pod to its host. Only a refusal leads to another host: after any other
// failure the pod may be running, so the same host is asked again.
func (p *pass) start(ctx context.Context) error {
	from, blocked := p.findBase()
	if blocked != nil {
		return p.lackBase()
	}
	p.adopt(from)
	description := p.describe(ctx)
	// Like any pod that has run, a waking one keeps the files that it cannot get anew.
	if description.Held && !p.sleep.Stage.Saved() {
		return p.write(ctx, p.status(podstatus.Observation{HostIP: p.hostIP}))
	}
	restore, err := p.restoreOrder(from)
	if err != nil {
		return err
	}
	err = p.send(ctx, &hostv1.EnsurePodRequest{Pod: description.Pod, Restore: restore})
	if err == nil {
		p.memo.admittedAt = time.Now()
	}
	refusal := hostclient.RefusalOf(err)
	if refusal == nil || refusal.GetReason() == hostv1.Refusal_REASON_STALE_EPOCH {
		return err
	}

	p.memo.refused = p.placed.Generation
	if refusal.GetReason() == hostv1.Refusal_REASON_INVALID {
		p.memo.rejection = fmt.Sprintf("host %s cannot run the pod as it is described: %v", p.placed.Host, err)
		p.memo.rejectedUntil = p.now.Add(rejectionTime)
	} else {
		p.shun(shunTime)
		p.Recorder.Eventf(p.pod, corev1.EventTypeNormal, "HostRefused", "Host %s refused the pod, so another is tried: %v", p.placed.Host, err)
	}
	p.queue.Add(p.pod.UID)
	return nil
}

func (p *pass) follow(ctx context.Context) error {
	// Neither direction waits for the other to succeed.
	return errors.Join(p.copyReport(ctx), p.update(ctx))
}

func (p *pass) copyReport(ctx context.Context) error {
	if ended(p.report.GetStatus()) {
		return nil
	}
	status := p.status(p.observed())
	if quiet := p.quietLeft(hasRun(&corev1.Pod{Status: status})); quiet > 0 && !isReady(&status) {
		p.queue.AddAfter(p.pod.UID, quiet)
		return nil
	}
	if err := p.write(ctx, status); err != nil {
		return err
	}
	if !p.memo.restore.began.IsZero() {
		p.restored("fork")
	}
	if isReady(&status) {
		p.starting.remove(p.pod.UID)
	}
	if isReady(&status) && !p.memo.placedAt.IsZero() {
		p.metrics.startDuration.Observe(time.Since(p.memo.placedAt).Seconds())
		p.memo.placedAt = time.Time{}
	}
	return nil
}

// quietLeft returns how much longer a new pod's steps go unwritten, as far as can be told now. The time
// that the pod spent in the leader's own queue does not count. That a container has started is not held
// back for a burst: only the written status keeps it from being run again if its host loses its records.
func (p *pass) quietLeft(started bool) time.Duration {
	if p.memo.placedAt.IsZero() {
		return 0
	}
	starting := p.now.Sub(p.memo.admittedAt)
	if starting >= quietStart && !started && p.burst.lasts(p.now) {
		return min(burstQuietStart-starting, quietStart)
	}
	return quietStart - starting
}

// update sends the pod's description again if it has changed, or if the VM waits to be rebooted or
// resumed.
func (p *pass) update(ctx context.Context) error {
	waits := p.report.GetVmState() == hostv1.VMState_VM_STATE_DOWN || p.report.GetSuspension() != nil || p.save.suspended != ""
	if !waits && p.deferResend() {
		return nil
	}
	if p.overdue() {
		p.Recorder.Eventf(p.pod, corev1.EventTypeWarning, "StopTimedOut", "The VM has outlasted its grace period by %s, and is removed by force", stopSlack)
		return p.endWithoutVM(ctx, podstatus.Ended("", ""))
	}
	description := p.describe(ctx).Pod
	if !waits && digest(description) == p.memo.sent {
		return nil
	}
	return p.resend(ctx, &hostv1.EnsurePodRequest{Pod: description})
}

// resend is send for a pod that its host has already.
func (p *pass) resend(ctx context.Context, request *hostv1.EnsurePodRequest) error {
	err := p.send(ctx, request)
	if grpcstatus.Code(err) == codes.DataLoss {
		switch {
		case p.held():
			return p.withdraw()
		case p.move.UnderWay():
			// The record that is lost may be that of a handover, so the target decides.
			return p.remove()
		}
		return p.failLost(ctx, err.Error())
	}
	if refusal := hostclient.RefusalOf(err); refusal != nil && refusal.GetReason() != hostv1.Refusal_REASON_STALE_EPOCH {
		p.Recorder.Eventf(p.pod, corev1.EventTypeWarning, "UpdateRefused", "Host %s refused a change to the pod: %v", p.placed.Host, err)
	}
	return err
}

// deferResend puts off the first send of a term for a pod that has not changed since it began.
func (p *pass) deferResend() bool {
	if p.memo.inherited != p.pod.ResourceVersion || p.pod.DeletionTimestamp != nil {
		return false
	}
	if p.memo.resendAt.IsZero() {
		p.memo.resendAt = p.now.Add(p.resends.Reserve().Delay())
	}
	wait := p.memo.resendAt.Sub(p.now)
	if wait > 0 {
		p.queue.AddAfter(p.pod.UID, wait)
	}
	return wait > 0
}

// overdue reports whether a deleted pod has had all the time to stop that it will get. It counts
// from when this leader first saw the deletion, since the guest may have heard of it no sooner.
func (p *pass) overdue() bool {
	grace := p.pod.DeletionGracePeriodSeconds
	if !p.deleted() || grace == nil {
		return false
	}
	if p.memo.stoppingSince.IsZero() {
		p.memo.stoppingSince = p.now
	}
	const year = 365 * 24 * 60 * 60 // Longer would overflow a Duration sooner or later.
	left := time.Duration(min(*grace, year))*time.Second + stopSlack - p.now.Sub(p.memo.stoppingSince)
	if left > 0 {
		p.queue.AddAfter(p.pod.UID, left)
	}
	return left <= 0
}

func (p *pass) describe(ctx context.Context) translate.Result {
	defer p.memo.trace.Step("describe").End(nil)
	result := p.resolver.Resolve(ctx, p.pod, translate.Placement{
		Machine: p.machine(), PodIP: p.placed.Address.String(), HostIP: p.hostIP,
	})
	if p.unsaved {
		result.Pod.Stop = nil
	}
	if network := result.Pod.GetNetwork(); network != nil {
		network.Policy = p.Policies.PolicyOf(p.pod)
		if names := network.Policy.GetTooLarge(); len(names) > 0 {
			p.complain("NetworkPolicyTooLarge", fmt.Sprintf("These policies admit nothing, since a pod may have at most %d pairs of a peer and a port: %.500s",
				podv1.MaxPolicyRules, strings.Join(names, ", ")))
		}
	}
	for _, warning := range result.Warnings {
		recordEvent(p.Recorder, p.pod, warning)
	}
	return result
}

// send completes the request. Only its description counts towards the digest: grants are always new.
func (p *pass) send(ctx context.Context, request *hostv1.EnsurePodRequest) error {
	if request.GetSuspend() == nil {
		if err := p.mayResume(ctx); err != nil {
			return err
		}
		if request.GetRestore() == nil && p.Shared != nil {
			request.Shared = p.Shared(p.placed.Host, request.GetPod())
		}
	}
	request.Generation, p.memo.save.suspended = p.placed.Generation, ""
	err := p.Orders.EnsurePod(p.placed.Host, request, p.memo.trace)
	if err == nil {
		p.memo.sent, p.memo.save.suspended = digest(request.GetPod()), request.GetSuspend().GetName().GetId()
		return nil
	}
	// The host may have this description now, so the last one must not count as current.
	p.memo.sent = [sha256.Size]byte{}
	if failure, ok := errors.AsType[*hostclient.Error](err); ok && failure.Refusal == nil && grpcstatus.Code(err) != codes.Canceled {
		p.Recorder.Eventf(p.pod, corev1.EventTypeWarning, "HostCallFailed", "Host %s has not confirmed the pod, and is asked again: %v", p.placed.Host, err)
	}
	return err
}

// digest stands for a description, which is too large to keep and holds secrets.
func digest(description *podv1.Pod) [sha256.Size]byte {
	// What cannot be encoded cannot be sent either, and that reports the error.
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(description)
	return sha256.Sum256(encoded)
}

func ended(status *podv1.Status) bool { return status.GetPhase().IsTerminal() }
