package pods

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/volumes"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	// volumePatience is how long a placed pod waits for its volumes without an event.
	volumePatience = 5 * time.Second
	// sourceRenewal is how often a host that has yet to start a pod is told anew where its volumes are.
	sourceRenewal = 15 * time.Second
)

// Volumes gives pods their persistent volumes. It is asked only about pods that have claims.
type Volumes interface {
	Inspect(pod *corev1.Pod, wakes bool) (volumes.Needs, *volumes.Obstacle)
	Attach(ctx context.Context, pod *corev1.Pod, to volumes.Target) (*volumes.Obstacle, error)
	Uses(pod *corev1.Pod, host string, generation uint64) ([]*hostv1.VolumeUse, error)
	Unsaved(pod *corev1.Pod, snapshot string) (why string, failing bool)
	OnChange(changed func(types.UID))
}

// volumeMemo is what a term remembers of a pod's wait for its volumes.
type volumeMemo struct{ waitingSince, renewAt time.Time }

// ordersWithVolumes completes every order that may admit a pod with claims.
type ordersWithVolumes struct {
	Orders
	volumes Volumes
	pods    *podcache.Cache
}

func (o ordersWithVolumes) EnsurePod(host string, request *hostv1.EnsurePodRequest, trace *tracing.Span) (err error) {
	if len(request.GetPod().Claims()) > 0 {
		if pod := o.pods.ByUID(types.UID(request.GetPod().GetUid())); pod != nil {
			if request.Volumes, err = o.volumes.Uses(pod, host, request.GetGeneration()); err != nil {
				return err
			}
		}
	}
	return o.Orders.EnsurePod(host, request, trace)
}

func (p *pass) hasClaims() bool { return len(podspec.Claims(p.pod)) > 0 }

// seekVolumes adds what the pod's volumes ask of its host to a request, or says why it can have none.
func (p *pass) seekVolumes(request *scheduler.Request) *volumes.Obstacle {
	if !p.hasClaims() {
		return nil
	}
	needs, blocked := p.Volumes.Inspect(p.pod, p.sleep.Stage.Saved())
	if request.Resources.DiskBytes += needs.Bytes; len(needs.Hosts) > 0 {
		request.Holders = needs.Hosts
	}
	return blocked
}

func (p *pass) holdForVolumes(ctx context.Context, blocked *volumes.Obstacle) error {
	// The host that has the volume may only be slow to answer a new leader.
	if p.settling && blocked.Reason == volumes.ReasonUnavailable {
		p.queue.AddAfter(p.pod.UID, settlePoll)
		return nil
	}
	return p.holdBack(ctx, blocked.Reason, blocked.Message)
}

// startWithVolumes gives a placement its volumes before its host hears of it.
func (p *pass) startWithVolumes(ctx context.Context) error {
	if !p.hasClaims() {
		return p.start(ctx)
	}
	to := volumes.Target{Host: p.placed.Host, Generation: p.placed.Generation}
	if p.sleep.Stage.Saved() {
		to.Wakes = p.sleep.SnapshotID
	}
	switch blocked, err := p.Volumes.Attach(ctx, p.pod, to); {
	case err != nil:
		return err
	case blocked == nil:
		p.memo.volumes = volumeMemo{renewAt: p.now.Add(sourceRenewal)}
		return p.start(ctx)
	case blocked.Passing || p.settling:
		p.awaitVolumes(blocked)
		return nil
	case blocked.Reason == volumes.ReasonHostUnfit:
		p.shun(shunTime)
		p.Recorder.Event(p.pod, corev1.EventTypeNormal, "HostRefused", blocked.Message)
	}
	return p.withdraw()
}

// moveWithVolumes gives a move's target the volumes before it hears of the pod.
func (p *pass) moveWithVolumes(ctx context.Context) error {
	if !p.hasClaims() {
		return p.followMove(ctx)
	}
	switch blocked, err := p.Volumes.Attach(ctx, p.pod, volumes.Target{Host: p.move.To, Generation: p.move.Generation, Moved: true}); {
	case err != nil:
		return err
	case blocked == nil:
		p.memo.volumes = volumeMemo{}
		return p.followMove(ctx)
	case blocked.Passing:
		p.awaitVolumes(blocked)
	default:
		p.memo.move.stop = blocked.Message
		p.queue.Add(p.pod.UID)
	}
	return p.copyReport(ctx)
}

func (p *pass) awaitVolumes(blocked *volumes.Obstacle) {
	memo := &p.memo.volumes
	if memo.waitingSince.IsZero() {
		memo.waitingSince = p.now
	}
	if p.now.Sub(memo.waitingSince) >= volumePatience {
		p.complain(blocked.Reason, blocked.Message)
	}
	p.queue.AddAfter(p.pod.UID, volumePatience)
}

// countVolumes makes a pod's snapshot count as durable only with its volumes' copies. A host that is
// lost, or has lost the pod, makes none, and the pod is then better asleep than failed: it can wake if the host returns.
func (p *pass) countVolumes() {
	lost := over(p.link, p.lease) || p.link == ledger.Known && p.report == nil
	if p.sleep.Stage != placement.Saving || p.sleep.Manifest == "" || lost || !p.copies.Durable || !p.hasClaims() {
		return
	}
	if why, failing := p.Volumes.Unsaved(p.pod, p.sleep.SnapshotID); why != "" {
		p.copies.Durable, p.copies.Why, p.copies.Failing = false, why, failing
	}
}

// renewSources has the next step send the pod again while its host may be fetching a volume, since
// grants expire and holders change.
func (p *pass) renewSources() {
	if p.report.GetVmState() != hostv1.VMState_VM_STATE_STARTING || !p.hasClaims() {
		return
	}
	if memo := &p.memo.volumes; !p.now.Before(memo.renewAt) {
		memo.renewAt = p.now.Add(sourceRenewal)
		clear(p.memo.sent[:])
	}
	p.queue.AddAfter(p.pod.UID, sourceRenewal)
}
