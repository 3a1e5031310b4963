package hosts

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"k8s.io/apimachinery/pkg/api/meta"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/membership"
)

func healthy() observation {
	return observation{known: ledger.Host{
		Link:     ledger.Known,
		HostSpec: ledger.HostSpec{Block: netip.MustParsePrefix("10.0.0.0/24")},
		Info:     &hostv1.HostInfo{Accelerator: hostv1.Accelerator_ACCELERATOR_KVM},
		Capacity: &hostv1.Capacity{
			Offered: &podv1.Resources{MilliCpu: 4000, MemoryBytes: 4 << 30, Pods: 110},
			Used:    &podv1.Resources{MilliCpu: 250, MemoryBytes: 448 << 20, Pods: 1},
		},
	}}
}

func recorded(seen observation, spec v1alpha1.VMHostSpec) *v1alpha1.VMHost {
	host := &v1alpha1.VMHost{Spec: spec}
	host.Status = statusOf(host, seen, time.Unix(1000, 0))
	return host
}

func TestTheSummaryIsReadable(t *testing.T) {
	assert.Equal(t, v1alpha1.VMHostSummary{State: "Ready", Pods: "1/110", CPU: "0.25/4", Memory: "448Mi/4Gi"},
		recorded(healthy(), v1alpha1.VMHostSpec{}).Status.Summary)
}

func TestATakeoverChangesNeitherStatusNorCapacity(t *testing.T) {
	host := recorded(healthy(), v1alpha1.VMHostSpec{})
	awaited := observation{known: ledger.Host{Link: ledger.Awaited, Obstacle: ledger.NotAnswered, HostSpec: healthy().known.HostSpec}}
	unrouted := healthy()
	unrouted.known.Obstacle = ledger.RoutesPending
	for _, seen := range []observation{awaited, unrouted, healthy()} {
		assert.Equal(t, host.Status, statusOf(host, seen, time.Unix(2000, 0)))
		assert.EqualValues(t, 110, contribution(&host.Status, seen.known, membership.Member{}).Pods)
	}

	gossip := membership.Member{State: membership.Alive, Record: membership.Record{Capacity: &hostv1.Capacity{Offered: &podv1.Resources{Pods: 7}}}}
	assert.EqualValues(t, 7, contribution(&host.Status, awaited.known, gossip).Pods)
	assert.EqualValues(t, 110, contribution(&host.Status, healthy().known, gossip).Pods, "the host's own word outranks gossip")
}

func TestAnUnreachableHostOffersNothingMoreAndSaysWhy(t *testing.T) {
	seen := healthy()
	seen.known.Link, seen.known.Obstacle, seen.known.Detail = ledger.Unreachable, ledger.NoContact, strings.Repeat("é", 5000)
	status := recorded(seen, v1alpha1.VMHostSpec{}).Status
	ready := meta.FindStatusCondition(status.Conditions, v1alpha1.HostReady)
	assert.Equal(t, "Unreachable", ready.Reason)
	assert.LessOrEqual(t, len(ready.Message), maxMessage)
	assert.EqualValues(t, 1, contribution(&status, seen.known, membership.Member{}).Pods)

	seen.gossip.State = membership.Left
	assert.Equal(t, reasonLeft, readyCondition(&v1alpha1.VMHost{}, seen).Reason)
}

func TestDrainedNeedsTheHostsOwnWord(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*observation)
		want string
	}{
		"empty":                   {func(*observation) {}, reasonDrained},
		"a pod is placed":         {func(o *observation) { o.known.Placed = 1 }, reasonDraining},
		"a budget refuses":        {func(o *observation) { o.known.Placed, o.blocked = 1, hindrance{reasonBlocked, "no"} }, reasonBlocked},
		"an orphan runs":          {func(o *observation) { o.known.VMs = 1 }, reasonDraining},
		"a snapshot needs it":     {func(o *observation) { o.copiesLeft = 1 }, reasonHandingOver},
		"unreachable":             {func(o *observation) { o.known.Link = ledger.Unreachable }, reasonUnconfirmed},
		"declared dead":           {func(o *observation) { o.known.Link, o.known.Lease.Dead = ledger.Unreachable, true }, reasonDrained},
		"dead with a snapshot":    {func(o *observation) { o.known.Link, o.known.Lease.Dead, o.copiesLeft = ledger.Unreachable, true, 1 }, reasonHandingOver},
		"not heard from yet":      {func(o *observation) { o.known.Link = ledger.Awaited }, ""},
		"placements not yet shut": {func(o *observation) { o.known.Cordoned = false }, ""},
	} {
		seen := healthy()
		seen.known.Cordoned = true
		c.edit(&seen)
		reason := ""
		if condition := drainedCondition(&v1alpha1.VMHost{Spec: v1alpha1.VMHostSpec{Drain: true}}, seen); condition != nil {
			reason = condition.Reason
		}
		assert.Equal(t, c.want, reason, name)
	}
}

func TestADrainedHostStaysSoWhenHostdLeavesButNotWhenTheDrainEnds(t *testing.T) {
	seen := healthy()
	seen.known.Cordoned = true
	host := recorded(seen, v1alpha1.VMHostSpec{Drain: true})
	seen.known.Link, seen.known.Obstacle = ledger.Unreachable, ledger.NoContact
	assert.Equal(t, "NotReady,Drained", statusOf(host, seen, time.Now()).Summary.State)
	host.Spec.Drain = false
	assert.Equal(t, "Ready", statusOf(host, healthy(), time.Now()).Summary.State)
}

func TestOnlyADrainedHostIsReadyWithoutItsGuard(t *testing.T) {
	seen := healthy()
	seen.known.Obstacle = ledger.NotReserved
	assert.Equal(t, "NotReady", recorded(seen, v1alpha1.VMHostSpec{}).Status.Summary.State)
	seen.known.Cordoned = true
	assert.Equal(t, "Ready,Drained", recorded(seen, v1alpha1.VMHostSpec{Drain: true}).Status.Summary.State)
}

func TestTheLeaseIsShownAndItsRecordKept(t *testing.T) {
	seen := healthy()
	seen.known.Lease = ledger.Lease{Open: true, Renewed: true, Reason: "Witnessed"}
	host := recorded(seen, v1alpha1.VMHostSpec{})
	host.Status.Lease = &v1alpha1.HostLease{State: v1alpha1.LeaseHeld}
	assert.True(t, meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostLeased))

	seen.known.Lease, seen.known.Obstacle = ledger.Lease{}, ledger.LeasePending
	assert.Equal(t, host.Status, statusOf(host, seen, time.Now()), "a new leader has yet to hear the keeper")
	assert.EqualValues(t, 110, contribution(&host.Status, seen.known, membership.Member{}).Pods)

	seen.known.Lease, seen.known.Obstacle = ledger.Lease{Reason: "KeeperUnreachable"}, ledger.NoLease
	status := statusOf(host, seen, time.Now())
	assert.True(t, meta.IsStatusConditionFalse(status.Conditions, v1alpha1.HostLeased))
	assert.Equal(t, "NoLease", meta.FindStatusCondition(status.Conditions, v1alpha1.HostReady).Reason)
}

func TestOnlyFiguresCanWait(t *testing.T) {
	host, seen := recorded(healthy(), v1alpha1.VMHostSpec{}), healthy()
	seen.known.Capacity.Used.Pods++
	assert.False(t, urgent(&host.Status, new(statusOf(host, seen, time.Now()))))
	seen.known.Cordoned = true
	assert.True(t, urgent(&host.Status, new(statusOf(host, seen, time.Now()))))
}
