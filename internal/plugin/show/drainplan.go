package show

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/scheduler"
)

// Fate is what a drain would do with a pod.
type Fate string

// The fates.
const (
	Move  Fate = "Move"
	Evict Fate = "Evict"
	// Wait holds the drain up, and Leave is a pod that goes by itself.
	Wait  Fate = "Wait"
	Leave Fate = "Leave"
)

// Step is one pod's part in a DrainPlan.
type Step struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Fate      Fate   `json:"fate"`
	// To is a host that has room. The leader may pick another.
	To  string `json:"to,omitempty"`
	Why string `json:"why,omitempty"`
}

// DrainPlan is the report of `drain --dry-run`.
type DrainPlan struct {
	Host      string `json:"host"`
	Items     []Step `json:"items"`
	Snapshots int32  `json:"snapshots"`
}

// PlanDrain estimates what a drain would do now.
func PlanDrain(ctx context.Context, c *cluster.Client, host *v1alpha1.VMHost, force bool) (DrainPlan, error) {
	model, err := c.Model(ctx, host.Spec.Pool)
	if err != nil {
		return DrainPlan{}, err
	}
	return DrainPlan{Host: host.Name, Items: planDrain(model, host.Name, force), Snapshots: host.Status.Snapshots}, nil
}

func planDrain(model *cluster.Model, name string, force bool) []Step {
	steps := []Step{}
	hosts := slices.Clone(model.Hosts)
	named := func(name string) int {
		return slices.IndexFunc(hosts, func(host scheduler.Host) bool { return host.Name == name })
	}
	source := named(name)
	if source < 0 {
		return steps
	}
	hosts[source].Cordoned = true

	type lodger struct {
		pod        *corev1.Pod
		request    scheduler.Request
		unreadable error
	}
	var lodgers []lodger
	for i := range model.Pods {
		if pod := &model.Pods[i]; cluster.HostOf(pod) == name {
			request, err := model.Request(pod)
			request.Platform = hosts[source].Platform
			lodgers = append(lodgers, lodger{pod, request, err})
		}
	}
	// As in the drain itself, the largest go first.
	slices.SortStableFunc(lodgers, func(a, b lodger) int {
		return cmp.Compare(b.request.Resources.MemoryBytes, a.request.Resources.MemoryBytes)
	})

	for _, l := range lodgers {
		step := Step{Namespace: l.pod.Namespace, Name: l.pod.Name, Fate: Wait}
		state, _ := cluster.StateOf(l.pod)
		target, misfit := scheduler.Place(hosts, l.request, scheduler.Spread)
		switch {
		case state == cluster.Terminating || state == cluster.Saving:
			step.Fate, step.Why = Leave, "It is "+string(state)
		case l.unreadable != nil:
			step.Why = l.unreadable.Error()
		case cluster.PodCondition(l.pod, corev1.PodReady).Reason == "HostUnreachable":
			step.Why = "Its host does not answer"
		case misfit == nil:
			step.Fate, step.To = Move, target
			hosts[named(target)] = hosts[named(target)].With(l.request)
		case suitsAnother(hosts, name, l.request):
			step.Why = "No host can take it now (" + misfit.Error() + ")"
		case metav1.GetControllerOf(l.pod) != nil:
			step.Fate, step.Why = Evict, "It can run on no other host"
		default:
			step.Why = "It can run on no other host, and has no controller to replace it"
		}
		if force && step.Fate == Wait {
			step.Fate = Evict
		}
		if step.Fate != Wait {
			hosts[source] = hosts[source].Without(l.request)
		}
		steps = append(steps, step)
	}
	return steps
}

// suitsAnother reports whether some other host could take the pod if it were open and empty.
func suitsAnother(hosts []scheduler.Host, own string, request scheduler.Request) bool {
	return slices.ContainsFunc(hosts, func(host scheduler.Host) bool {
		bare := scheduler.Host{Name: host.Name, Architecture: host.Architecture, Labels: host.Labels, Platform: host.Platform, Ready: true}
		reasons := scheduler.Misfits([]scheduler.Host{bare}, scheduler.Request{Architecture: request.Architecture, Selector: request.Selector, Platform: request.Platform})
		// A host that has never answered may turn out to suit.
		return host.Name != own && (len(reasons) == 0 || host.Architecture == "")
	})
}

// Print writes a line for each pod.
func (p DrainPlan) Print(page *output.Page) {
	if len(p.Items) > 0 {
		output.Table(page, p.Items, []output.Column[Step]{
			{Title: "NAMESPACE", Cell: func(s Step) string { return s.Namespace }},
			{Title: "NAME", Cell: func(s Step) string { return s.Name }},
			{Title: "WOULD", Cell: func(s Step) string { return string(s.Fate) }},
			{Title: "TO", Cell: func(s Step) string { return s.To }},
			{Title: "WHY", Cell: func(s Step) string { return s.Why }},
		}...)
	}
	page.Line("%s has %s, and %s to hand over, counting copies of volumes. Nothing was changed.",
		p.Host, output.Count(len(p.Items), "pod"), output.Count(int(p.Snapshots), "snapshot"))
}
