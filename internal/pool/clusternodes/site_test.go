package clusternodes

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/scheduler"
)

type scene struct {
	site
	known ledger.Host
}

// inService is a labelled node whose host has both guards and runs one pod.
func inService() *scene {
	s := &scene{
		site: site{pool: "p", name: "n", guards: GuardSettings{Image: "pool:1"}, hasBudget: true, node: &corev1.Node{}, host: &v1alpha1.VMHost{}},
		known: ledger.Host{
			Link: ledger.Known, Placed: 1, VMs: 1,
			Info: &hostv1.HostInfo{SetAside: &podv1.Resources{MilliCpu: 1500, MemoryBytes: 1 << 30, DiskBytes: 5}},
		},
	}
	s.node.Labels, s.host.UID = map[string]string{api.LabelHostOf: "p", api.LabelHostdOf: "p"}, "host"
	s.guard, s.tripwire = s.pod(guardRole, setAside(s.known)), s.pod(tripwireRole, tripwireRequests)
	s.guard.Status.Phase = corev1.PodRunning
	s.host.Status.Offered = s.guard.Spec.Containers[0].Resources.Requests
	return s
}

func cordon(s *scene)        { s.node.Spec.Unschedulable = true }
func evictTripwire(s *scene) { s.tripwire = nil }
func unlabel(s *scene)       { delete(s.node.Labels, api.LabelHostOf) }
func withoutHostd(s *scene)  { delete(s.node.Labels, api.LabelHostdOf) }
func unguarded(s *scene)     { s.guard, s.hasBudget = nil, false }
func unjoined(s *scene)      { unguarded(s); s.host, s.tripwire = nil, nil }
func marked(s *scene)        { s.host.Annotations = map[string]string{annotationLeaving: "true"} }
func unreachable(s *scene)   { s.known.Link = ledger.Unreachable }
func withAVM(s *scene)       { s.known.VMs = 1 }
func dead(s *scene)          { s.known.Lease.Dead = true }
func grown(s *scene)         { s.known.Info.SetAside.MemoryBytes *= 2 }
func saidDrained(s *scene) {
	s.host.Status.Conditions = []metav1.Condition{{Type: v1alpha1.HostDrained, Status: metav1.ConditionTrue}}
}
func drained(s *scene) { saidDrained(s); s.known.Cordoned, s.known.Placed, s.known.VMs = true, 0, 0 }

func TestPlan(t *testing.T) {
	type edits = []func(*scene)
	for name, c := range map[string]struct {
		edits  edits
		drains bool
		want   []action
	}{
		"in service":                     {},
		"newly labelled":                 {edits: edits{unjoined, withoutHostd}, want: []action{admitHostd}},
		"another pool's hostd":           {edits: edits{unjoined, func(s *scene) { s.node.Labels[api.LabelHostdOf] = "other" }}},
		"a pool's own Node":              {edits: edits{unjoined, withoutHostd, func(s *scene) { s.node.Labels[api.LabelPool] = "p" }}},
		"just joined":                    {edits: edits{unguarded, evictTripwire}, want: []action{createTripwire, createBudget, createGuard}},
		"a new image":                    {edits: edits{func(s *scene) { s.guards.Image = "pool:2" }}, want: []action{upgradeTripwire, upgradeGuard}},
		"a new size under VMs":           {edits: edits{grown}},
		"a new size when empty":          {edits: edits{grown, func(s *scene) { s.known.Placed, s.known.VMs = 0, 0 }}, want: []action{deleteGuard}},
		"a new size for a waiting guard": {edits: edits{grown, func(s *scene) { s.guard.Status.Phase = corev1.PodPending }}, want: []action{deleteGuard}},
		"a failed guard":                 {edits: edits{func(s *scene) { s.guard.Status.Phase = corev1.PodFailed }}, want: []action{deleteGuard}},
		"joined anew":                    {edits: edits{func(s *scene) { s.host.UID = "other" }}, want: []action{deleteTripwire, deleteGuard}},
		"its VMHost deleted":             {edits: edits{func(s *scene) { s.host = nil }}, want: []action{deleteGuard, deleteTripwire, deleteBudget}},

		"cordoned":                  {edits: edits{cordon}},
		"kubectl drain":             {edits: edits{cordon, evictTripwire}, drains: true},
		"a new size during a drain": {edits: edits{cordon, evictTripwire, grown}, drains: true},
		"a stale Drained":           {edits: edits{cordon, evictTripwire, saidDrained}, drains: true},
		"kubectl drain is done":     {edits: edits{cordon, evictTripwire, drained}, drains: true, want: []action{deleteGuard, deleteBudget}},
		"uncordoned":                {edits: edits{evictTripwire, drained, unguarded}, want: []action{createTripwire, createBudget, createGuard}},
		"uncordoned under spec.drain": {
			edits: edits{evictTripwire, drained, unguarded, func(s *scene) { s.host.Spec.Drain = true }}, want: []action{createTripwire},
		},

		"unlabelled":                      {edits: edits{unlabel}, drains: true},
		"unlabelled and drained":          {edits: edits{unlabel, drained, unguarded}, drains: true, want: []action{markLeaving}},
		"unlabelled and silent with a VM": {edits: edits{unlabel, drained, unreachable, withAVM}, drains: true},
		"unlabelled and dead with a VM":   {edits: edits{unlabel, drained, unguarded, unreachable, withAVM, dead}, drains: true, want: []action{markLeaving}},
		"marked":                          {edits: edits{unlabel, drained, unguarded, marked}, drains: true, want: []action{dismissHostd}},
		"hostd has yet to stop":           {edits: edits{unlabel, drained, unguarded, marked, withoutHostd}, drains: true},
		"hostd has stopped":               {edits: edits{unlabel, drained, unguarded, marked, withoutHostd, unreachable}, drains: true, want: []action{deleteHost}},
		"labelled again in time":          {edits: edits{marked}, want: []action{unmarkLeaving}},
		"unlabelled before join":          {edits: edits{unlabel, unjoined}, want: []action{dismissHostd}},
		"hostd not by the chart":          {edits: edits{unlabel, withoutHostd, unreachable}},
		"node deleted under pods":         {edits: edits{unguarded, evictTripwire, unreachable, func(s *scene) { s.node = nil }}},
		"no such node at join":            {edits: edits{unguarded, evictTripwire, unreachable, drained, func(s *scene) { s.node, s.host.Status.Offered = nil, nil }}},
		"node deleted when empty":         {edits: edits{unguarded, evictTripwire, unreachable, drained, func(s *scene) { s.node = nil }}, want: []action{deleteHost}},
	} {
		s := inService()
		for _, edit := range c.edits {
			edit(s)
		}
		assert.Equal(t, c.want, s.plan(s.known), name)
		if s.host != nil {
			assert.Equal(t, c.drains, s.standing().Drain != "", name)
		}
	}
}

func TestOnlyARunningGuardReserves(t *testing.T) {
	s := inService()
	assert.Equal(t, scheduler.Resources{MilliCPU: 1500, MemoryBytes: 1 << 30}, s.standing().Reserved)

	s.guard.Status = corev1.PodStatus{Phase: corev1.PodPending, Conditions: []corev1.PodCondition{
		{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "1 Insufficient memory"},
	}}
	assert.Zero(t, s.standing().Reserved)
	assert.Contains(t, s.standing().Unreserved, "Insufficient memory")

	s.guard, s.guards.Image = nil, ""
	assert.Contains(t, s.standing().Unreserved, "--guard-image")
}

func TestLongNodeNamesGiveValidAndDistinctNames(t *testing.T) {
	for length := range 80 {
		node := strings.Repeat("a", length+1) + ".example.com"
		name := guardRole.objectName("default", node)
		assert.Empty(t, append(validation.IsDNS1123Subdomain(name), validation.IsValidLabelValue(name)...))
		assert.NotEqual(t, name, guardRole.objectName("default", node+"x"))
	}
}
