package hosts

import (
	"context"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/membership"
	"github.com/vmpool/vmpool/scheduler"
)

// Between two sums of all hosts lies capacityInterval, or in a large pool more, in proportion to the work.
const (
	capacityInterval = 200 * time.Millisecond
	restPerWork      = 500
	longestRest      = 2 * time.Second
)

func (k *Keeper) keepCapacity(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.resized:
		}
		began := time.Now()
		k.SetCapacity(k.capacity())
		ctxtime.Sleep(ctx, max(capacityInterval, min(restPerWork*time.Since(began), longestRest)))
	}
}

func (k *Keeper) capacity() *podv1.Resources {
	var total scheduler.Resources
	for _, known := range k.Ledger.Hosts() {
		if host, member := k.Informer.Get(known.Name); member {
			gossip, _ := k.Gossip(known.Name)
			total = total.Add(contribution(&host.Status, known, gossip))
		}
	}
	return &podv1.Resources{MilliCpu: total.MilliCPU, MemoryBytes: total.MemoryBytes, DiskBytes: total.DiskBytes, Pods: total.Pods}
}

// contribution is a host's share of the Node's capacity. One that can take no pod adds only what it
// uses, because kube-scheduler still counts its pods against the Node. Until a host has answered
// this leader, gossip or its recorded status speaks for it, so a takeover changes nothing.
func contribution(recorded *v1alpha1.VMHostStatus, known ledger.Host, gossip membership.Member) scheduler.Resources {
	var offered, used scheduler.Resources
	capacity := known.Capacity
	if capacity == nil && gossip.State == membership.Alive {
		capacity = gossip.Record.Capacity
	}
	if capacity != nil {
		offered, used = scheduler.ResourcesOf(capacity.GetOffered()), scheduler.ResourcesOf(capacity.GetUsed())
	} else {
		offered, used = resourcesOf(recorded.Offered), resourcesOf(recorded.Used)
	}
	undecided := known.Obstacle == ledger.NotAnswered || known.Obstacle == ledger.RoutesPending || known.Obstacle == ledger.LeasePending
	if known.Obstacle == "" || undecided && meta.IsStatusConditionTrue(recorded.Conditions, v1alpha1.HostReady) {
		return offered
	}
	return used
}

func resourcesOf(list corev1.ResourceList) scheduler.Resources {
	return scheduler.Resources{
		MilliCPU: list.Cpu().MilliValue(), MemoryBytes: list.Memory().Value(), DiskBytes: list.StorageEphemeral().Value(), Pods: list.Pods().Value(),
	}
}
