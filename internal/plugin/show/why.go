package show

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

// Explanation is the report of `why`.
type Explanation struct {
	Namespace string        `json:"namespace"`
	Name      string        `json:"name"`
	State     cluster.State `json:"state"`
	Host      string        `json:"host,omitempty"`
	Detail    string        `json:"detail,omitempty"`
	// Needs is what the VM would be charged. With Items, it is set for a pod that no host takes.
	Needs *Needs `json:"needs,omitempty"`
	// Estimated is set if the plugin has worked Items out, since the leader has not seen the pod.
	Estimated bool      `json:"estimated,omitempty"`
	Items     []Verdict `json:"items"`
	// Advice is about the pod as a whole.
	Advice string `json:"advice,omitempty"`
}

// Needs is the charge of a VM.
type Needs struct {
	MilliCPU    int64 `json:"milliCPU"`
	MemoryBytes int64 `json:"memoryBytes"`
	DiskBytes   int64 `json:"diskBytes"`
}

// Verdict is why one host does not take a pod.
type Verdict struct {
	// Host is empty for the Unnamed hosts of a large pool that share a reason.
	Host    string           `json:"host,omitempty"`
	Unnamed int              `json:"unnamed,omitempty"`
	Reason  scheduler.Reason `json:"reason"`
	Why     string           `json:"why"`
	Remedy  string           `json:"remedy"`
}

// Why says what a pod is doing, and if it has no host, what each has against it.
func Why(ctx context.Context, c *cluster.Client, pod *corev1.Pod) (Explanation, error) {
	e := Explanation{Namespace: pod.Namespace, Name: pod.Name, Host: cluster.HostOf(pod), Items: []Verdict{}}
	e.State, e.Detail = cluster.StateOf(pod)
	var misfits *placement.Misfits
	var err error
	switch e.State {
	case cluster.Hibernated:
		e.Advice = "To wake it: " + output.Plugin("wake", pod.Name, "-n", pod.Namespace)
	case cluster.Starting, cluster.Waking, cluster.NotReady:
		e.Advice = adviceOnStart(pod, e.State)
	case cluster.Waiting:
		e.Advice = adviceOnHold(pod)
		misfits, err = placement.MisfitsOf(pod)
	case cluster.Unscheduled:
		e.Advice = "kube-scheduler has not bound the pod to the pool's node, whose capacity is the sum of the hosts'."
		if misfits, err = estimate(ctx, c, pod); apierrors.IsForbidden(err) {
			e.Advice += " The pool's viewers also see each host's reason."
			err = nil
		}
		e.Estimated = misfits != nil
	}
	if err != nil || misfits == nil {
		return e, err
	}
	// A namespace's users get the reasons without the hosts' figures.
	hosts, err := c.Hosts(ctx, cluster.PoolOf(pod))
	if err != nil && !apierrors.IsForbidden(err) {
		return e, err
	}
	e.judge(pod, misfits, hosts)
	return e, nil
}

func estimate(ctx context.Context, c *cluster.Client, pod *corev1.Pod) (*placement.Misfits, error) {
	model, err := c.Model(ctx, cluster.PoolOf(pod))
	if err != nil {
		return nil, err
	}
	request, err := model.Request(pod)
	if err != nil {
		return nil, fmt.Errorf("the pool will refuse pod %s: %w", pod.Name, err)
	}
	reasons := scheduler.Misfits(model.Hosts, request)
	if len(reasons) < len(model.Hosts) {
		// Some host would do, so kube-scheduler's message is the whole cause.
		return nil, nil
	}
	return new(placement.NewMisfits(request.Resources, reasons)), nil
}

func (e *Explanation) judge(pod *corev1.Pod, misfits *placement.Misfits, hosts []v1alpha1.VMHost) {
	e.Needs = &Needs{misfits.MilliCPU, misfits.MemoryBytes, misfits.DiskBytes}
	byName := map[string]*v1alpha1.VMHost{}
	for i := range hosts {
		byName[hosts[i].Name] = &hosts[i]
	}
	for reason, names := range misfits.Hosts {
		for _, name := range names {
			why, remedy := misfit{pod: pod, needs: *e.Needs, name: name, host: byName[name]}.explain(reason)
			e.Items = append(e.Items, Verdict{Host: name, Reason: reason, Why: why, Remedy: remedy})
		}
	}
	slices.SortFunc(e.Items, func(a, b Verdict) int { return cmp.Compare(a.Host, b.Host) })
	for _, reason := range slices.Sorted(maps.Keys(misfits.Unnamed)) {
		why, remedy := misfit{pod: pod, needs: *e.Needs, name: "HOST"}.explain(reason)
		e.Items = append(e.Items, Verdict{Unnamed: misfits.Unnamed[reason], Reason: reason, Why: why, Remedy: remedy})
	}
	e.Advice = "A new host with that much room may take it too."
	if len(e.Items) == 0 {
		e.Advice = fmt.Sprintf("Add a host: %s", output.Command("kubectl", "label", "node", "NODE", api.LabelHostOf+"="+cluster.PoolOf(pod)))
	}
}

// Print writes the state, and two lines for each host.
func (e Explanation) Print(page *output.Page) {
	where := ""
	if e.Host != "" {
		where = " on " + e.Host
	}
	page.Line("Pod %s/%s: %s%s", e.Namespace, e.Name, e.State, where)
	if e.Detail != "" {
		page.Line("%s", e.Detail)
	}
	if e.Needs != nil {
		page.Line("Its VM needs %s CPU, %s of memory and %s of disk, overhead included.", output.Cores(e.Needs.MilliCPU), output.Bytes(e.Needs.MemoryBytes), output.Bytes(e.Needs.DiskBytes))
	}
	if e.Estimated {
		page.Line("kube-scheduler has not passed it to the pool, so these reasons are estimated.")
	}
	for _, verdict := range e.Items {
		page.Gap()
		page.Line("%s %s.", cmp.Or(verdict.Host, fmt.Sprintf("Each of %d more hosts", verdict.Unnamed)), verdict.Why)
		page.Line("  %s", verdict.Remedy)
	}
	if e.Advice != "" {
		page.Gap()
		page.Line("%s", e.Advice)
	}
}
