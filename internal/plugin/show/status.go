package show

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/scheduler"
)

// shown is how many waiting pods, and how many hosts that are not ready, the text names.
const shown = 5

// Pool is the status of one pool.
type Pool struct {
	Name string `json:"name"`
	// Leader is empty if there is none, or if LeaderUnknown says why it cannot be read.
	Leader        string `json:"leader"`
	LeaderUnknown string `json:"leaderUnknown,omitempty"`
	// Hosts and Pods are counts by state.
	Hosts          map[string]int        `json:"hosts"`
	EmulatingHosts int                   `json:"emulatingHosts"`
	Pods           map[cluster.State]int `json:"pods"`
	// NotReady has the hosts that cannot start a pod.
	NotReady []Host `json:"notReady"`
	// Use is that of the hosts that are ready.
	Use Use `json:"use"`
	// Waiting has the pods without a host that want one, oldest first.
	Waiting []Pod `json:"waiting"`
	// LargestPod has the limits of the largest pod that would start now, if any would.
	LargestPod corev1.ResourceList `json:"largestPod"`
}

// PoolList is the report of `status`.
type PoolList struct {
	Items []Pool `json:"items"`
}

// Status sums up a pool, or with no name each.
func Status(ctx context.Context, c *cluster.Client, name string) (list PoolList, _ error) {
	pools, err := c.Pools(ctx, name)
	if err != nil {
		return list, err
	}
	for _, pool := range pools {
		hosts, err := c.Hosts(ctx, pool.Name)
		if err != nil {
			return list, err
		}
		pods, err := c.PodsOf(ctx, pool.Name)
		if err != nil {
			return list, err
		}
		status := sumUp(pool, hosts, pods)
		if status.Leader, err = c.Leader(ctx, pool); err != nil {
			status.LeaderUnknown = err.Error()
		}
		list.Items = append(list.Items, status)
	}
	return list, nil
}

func sumUp(pool cluster.Pool, hosts []v1alpha1.VMHost, pods []corev1.Pod) Pool {
	status := Pool{Name: pool.Name, Hosts: map[string]int{}, Pods: map[cluster.State]int{}, NotReady: []Host{}, Waiting: []Pod{}}
	status.LargestPod, _ = fit.ParseSize(pool.Node.Annotations[api.AnnotationLargestPod]) // "none" is no size.
	var used, offered scheduler.Resources
	for _, host := range hosts {
		status.Hosts[describeHost(&host).State]++
		if host.Status.Accelerator == "emulation" {
			status.EmulatingHosts++
		}
		if cluster.Ready(&host) {
			used, offered = used.Add(cluster.Amounts(host.Status.Used)), offered.Add(cluster.Amounts(host.Status.Offered))
		} else {
			status.NotReady = append(status.NotReady, describeHost(&host))
		}
	}
	status.Use = useOf(used, offered)
	for i := range pods {
		state, _ := cluster.StateOf(&pods[i])
		if status.Pods[state]++; state == cluster.Waiting || state == cluster.Unscheduled {
			status.Waiting = append(status.Waiting, describePod(&pods[i], []cluster.Pool{pool}))
		}
	}
	slices.SortStableFunc(status.Waiting, func(a, b Pod) int { return a.Created.Compare(b.Created.Time) })
	return status
}

// Print writes a block for each pool.
func (l PoolList) Print(page *output.Page) {
	for _, pool := range l.Items {
		leader := cmp.Or(pool.Leader, "none, so no pod starts and the figures below are the last that were written")
		if pool.LeaderUnknown != "" {
			leader = "unknown: " + pool.LeaderUnknown
		}
		hosts := counts(pool.Hosts)
		if pool.EmulatingHosts > 0 {
			hosts += fmt.Sprintf(" (%d under emulation, which is no security boundary)", pool.EmulatingHosts)
		}
		largest := "none fits"
		if pool.LargestPod != nil {
			largest = describeLimits(pool.LargestPod)
		}
		rows := [][]string{
			{"Pool:", pool.Name}, {"Leader:", leader}, {"Hosts:", hosts}, {"Pods:", counts(pool.Pods)},
			{"CPU:", pool.Use.MilliCPU.bar(output.Cores)}, {"Memory:", pool.Use.MemoryBytes.bar(output.Bytes)}, {"Disk:", pool.Use.DiskBytes.bar(output.Bytes)},
			{"Largest pod:", largest}, {"Waiting:", output.Count(len(pool.Waiting), "pod")},
		}
		page.Gap()
		page.Rows(rows...)
		for _, pod := range pool.Waiting[:min(len(pool.Waiting), shown)] {
			page.Line("  %s/%s, %s old: %s", pod.Namespace, pod.Name, age(pod.Created), pod.Detail)
		}
		if more := len(pool.Waiting) - shown; more > 0 {
			page.Line("  and %d more: %s", more, output.Plugin("pods", "-A", "-o", "wide"))
		}
		for _, host := range pool.NotReady[:min(len(pool.NotReady), shown)] {
			page.Line("%s is not ready: %s", host.Name, cmp.Or(host.Detail, "it is joining"))
		}
		if more := len(pool.NotReady) - shown; more > 0 {
			page.Line("Nor are %d more: %s", more, output.Plugin("hosts", "-o", "wide"))
		}
	}
}

func counts[State ~string](byState map[State]int) string {
	var parts []string
	for _, state := range slices.Sorted(maps.Keys(byState)) {
		parts = append(parts, fmt.Sprintf("%d %s", byState[state], state))
	}
	return cmp.Or(strings.Join(parts, "; "), "none")
}

// describeLimits is exact, so that its figures can go into a manifest.
func describeLimits(limits corev1.ResourceList) string {
	return fmt.Sprintf("cpu: %s, memory: %s, ephemeral-storage: %s", limits.Cpu(), limits.Memory(), limits.StorageEphemeral())
}
