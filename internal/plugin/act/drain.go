package act

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// Drained is the report of a drain.
type Drained struct {
	Host string `json:"host"`
	// Items says what became of each pod that was there.
	Items   []Outcome `json:"items"`
	Message string    `json:"message"`
}

// Print writes the message. The items were shown as progress.
func (d Drained) Print(page *output.Page) { page.Line("%s", d.Message) }

// Drain empties a host, and returns once it runs no VM and no snapshot or volume depends on it. With force,
// pods that cannot be moved now are evicted.
func (a Actor) Drain(ctx context.Context, host *v1alpha1.VMHost, force bool) (Drained, error) {
	return a.drain(ctx, host, object{"drain": true, "forceDrain": force})
}

func (a Actor) drain(ctx context.Context, host *v1alpha1.VMHost, spec object) (Drained, error) {
	began := time.Now()
	pods, err := a.BoundPods(ctx, host.Spec.Pool)
	if err != nil {
		return Drained{}, err
	}
	left := slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return cluster.HostOf(&pod) != host.Name })
	if host, err = a.setSpec(ctx, host, spec); err != nil {
		return Drained{}, err
	}
	total := len(left)
	a.say("Draining %s, which has %s", host.Name, output.Count(total, "pod"))

	report, listed := Drained{Host: host.Name, Items: []Outcome{}}, ""
	err = a.awaitHost(ctx, host, func(now *v1alpha1.VMHost) (sighting, error) {
		seen, err := drainOf(now, host.Generation)
		// A large pool has many pods, so they are listed only when the host has news.
		if err != nil || len(left) == 0 || now.ResourceVersion == listed {
			return seen, err
		}
		pods, err := a.BoundPods(ctx, host.Spec.Pool)
		if err != nil {
			return sighting{}, err
		}
		listed = now.ResourceVersion
		byUID := map[types.UID]*corev1.Pod{}
		for i := range pods {
			byUID[pods[i].UID] = &pods[i]
		}
		left = slices.DeleteFunc(left, func(pod corev1.Pod) bool {
			outcome, gone := departure(&pod, byUID[pod.UID], host.Name)
			if gone {
				report.Items = append(report.Items, outcome)
				a.say("[%d/%d] %s", len(report.Items), total, outcome.Message)
			}
			return gone
		})
		return seen, nil
	})
	if err != nil && host.Spec.Dead {
		return report, fmt.Errorf("%s is not drained: %w\nIt stays declared dead. Bring its disk back, or give up what only it holds: %s",
			host.Name, err, output.Command("kubectl", "delete", "vmhost", host.Name))
	} else if err != nil {
		return report, fmt.Errorf("%s is not drained: %w\nA drain goes on until it is called off: %s", host.Name, err, output.Plugin("uncordon", host.Name))
	}
	report.Message = fmt.Sprintf("%s is drained, after %s", host.Name, time.Since(began).Round(100*time.Millisecond))
	return report, nil
}

// drainOf reads a drain that was asked for in a generation of the host's spec. No hindrance counts
// as an obstacle, since a drain is meant to wait for room and for budgets.
func drainOf(host *v1alpha1.VMHost, generation int64) (sighting, error) {
	drained := cluster.HostCondition(host, v1alpha1.HostDrained)
	isDrained := drained.Status == metav1.ConditionTrue
	switch {
	case !host.Spec.Drain:
		return sighting{}, errors.New("someone has called the drain off")
	// The leader leaves the condition of a drained host that is off as it was.
	case isDrained && !cluster.Ready(host):
		return sighting{done: true}, nil
	case drained.ObservedGeneration < generation:
		return sighting{}, nil
	case drained.Reason == "Draining":
		return sighting{quiet: true, note: drained.Message}, nil
	}
	return sighting{done: isDrained, note: drained.Message}, nil
}

// departure says what has become of a pod, if it has left the host. now is nil for one that is deleted.
func departure(before, now *corev1.Pod, host string) (_ Outcome, gone bool) {
	outcome := Outcome{Kind: "Pod", Namespace: before.Namespace, Name: before.Name}
	var what string
	switch {
	case now == nil:
		what = "Evicted or deleted"
	case podcache.Ended(now):
		what = "Ended as " + string(now.Status.Phase)
	case cluster.HostOf(now) == host:
		return outcome, false
	case cluster.HostOf(now) == "":
		state, _ := cluster.StateOf(now)
		what = string(state)
	case cluster.PodCondition(now, api.ConditionMoving).Reason == "Moved":
		outcome.Host, what = cluster.HostOf(now), cluster.Remark(cluster.PodCondition(now, api.ConditionMoving))
	default:
		outcome.Host, what = cluster.HostOf(now), "Now on "+cluster.HostOf(now)
	}
	outcome.Message = fmt.Sprintf("%s/%s: %s", before.Namespace, before.Name, what)
	return outcome, true
}
