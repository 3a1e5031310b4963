package show

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// Pod is one line of Pods.
type Pod struct {
	Namespace string        `json:"namespace"`
	Name      string        `json:"name"`
	Pool      string        `json:"pool"`
	Host      string        `json:"host,omitempty"`
	State     cluster.State `json:"state"`
	Detail    string        `json:"detail,omitempty"`
	Address   string        `json:"address,omitempty"`
	// MilliCPU and MemoryBytes are what the containers use now, of the VM's size.
	MilliCPU    Share       `json:"milliCPU"`
	MemoryBytes Share       `json:"memoryBytes"`
	Created     metav1.Time `json:"created"`
}

// PodList is the report of `pods`.
type PodList struct {
	Items []Pod `json:"items"`
	// NoUsage says why pods lack their figures of use.
	NoUsage string `json:"noUsage,omitempty"`

	scope Scope
}

// Scope narrows a list of pods. An empty field leaves none out.
type Scope struct{ Pool, Namespace, Host string }

// Pods lists pods by host.
func Pods(ctx context.Context, c *cluster.Client, scope Scope) (PodList, error) {
	list := PodList{Items: []Pod{}, scope: scope}
	pools, err := c.Pools(ctx, scope.Pool)
	// A namespace's users may not read nodes, and then get the usual default size.
	if err != nil && (scope.Namespace == "" || !apierrors.IsForbidden(err)) {
		return list, err
	}
	if scope.Host != "" && err == nil {
		if _, err := c.Host(ctx, scope.Pool, scope.Host); err != nil {
			return list, err
		}
	}
	pods, err := podsIn(ctx, c, scope, pools)
	if err != nil {
		return list, err
	}
	usage := map[string]map[types.NamespacedName]cluster.Usage{}
	for i := range pods {
		described := describePod(&pods[i], pools)
		if scope.Host != "" && described.Host != scope.Host {
			continue
		}
		if _, asked := usage[described.Pool]; !asked && described.Host != "" {
			if usage[described.Pool], err = c.Usage(ctx, described.Pool, scope.Namespace); err != nil {
				list.NoUsage = "Pods' use is not shown, since the metrics API gives none: " + err.Error()
			}
		}
		if used, known := usage[described.Pool][types.NamespacedName{Namespace: described.Namespace, Name: described.Name}]; known && described.Host != "" {
			described.MilliCPU.Used, described.MemoryBytes.Used = &used.MilliCPU, &used.MemoryBytes
		}
		list.Items = append(list.Items, described)
	}
	slices.SortFunc(list.Items, func(a, b Pod) int {
		return cmp.Or(cmp.Compare(a.Host, b.Host), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return list, nil
}

func podsIn(ctx context.Context, c *cluster.Client, scope Scope, pools []cluster.Pool) ([]corev1.Pod, error) {
	if scope.Namespace != "" {
		return c.PodsIn(ctx, scope.Namespace, scope.Pool)
	}
	var all []corev1.Pod
	for _, pool := range pools {
		pods, err := c.PodsOf(ctx, pool.Name)
		if err != nil {
			return nil, err
		}
		all = append(all, pods...)
	}
	return all, nil
}

func describePod(pod *corev1.Pod, pools []cluster.Pool) Pod {
	described := Pod{
		Namespace: pod.Namespace, Name: pod.Name, Pool: cluster.PoolOf(pod), Host: cluster.HostOf(pod), Address: pod.Status.PodIP, Created: pod.CreationTimestamp,
	}
	described.State, described.Detail = cluster.StateOf(pod)
	sizing := podspec.DefaultSizing()
	if at := slices.IndexFunc(pools, func(pool cluster.Pool) bool { return pool.Name == described.Pool }); at >= 0 {
		sizing = pools[at].Sizing()
	}
	machine := podspec.Size(pod, sizing)
	described.MilliCPU.Total, described.MemoryBytes.Total = machine.GetCharge().GetMilliCpu(), machine.GetMemoryBytes()
	if machine.GetDiskBoot() != nil {
		// A full VM's use is measured from outside, QEMU included.
		described.MemoryBytes.Total = machine.GetCharge().GetMemoryBytes()
	}
	return described
}

// Print writes a table.
func (l PodList) Print(page *output.Page) {
	switch {
	case len(l.Items) == 0 && l.scope.Namespace != "":
		page.Line("No pods found in namespace %s. -A lists those of all namespaces.", l.scope.Namespace)
		return
	case len(l.Items) == 0:
		page.Line("No pods found.")
		return
	}
	output.Table(page, l.Items, []output.Column[Pod]{
		{Title: "NAMESPACE", Wide: l.scope.Namespace != "", Cell: func(p Pod) string { return p.Namespace }},
		{Title: "NAME", Cell: func(p Pod) string { return p.Name }},
		{Title: "HOST", Cell: func(p Pod) string { return p.Host }},
		{Title: "STATE", Cell: func(p Pod) string { return string(p.State) }},
		{Title: "ADDRESS", Cell: func(p Pod) string { return p.Address }},
		{Title: "CPU", Cell: func(p Pod) string { return p.MilliCPU.bar(output.Cores) }},
		{Title: "MEMORY", Cell: func(p Pod) string { return p.MemoryBytes.bar(output.Bytes) }},
		{Title: "POOL", Wide: true, Cell: func(p Pod) string { return p.Pool }},
		{Title: "AGE", Wide: true, Cell: func(p Pod) string { return age(p.Created) }},
		{Title: "DETAIL", Wide: true, Cell: func(p Pod) string { return p.Detail }},
	}...)
	if l.NoUsage != "" {
		page.Line("%s", l.NoUsage)
	}
}
