//go:build e2e

package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	// slowRounds is for the faults that take a minute.
	slowRounds = 3
	// apiOutage is longer than the Node's grace period.
	apiOutage = time.Minute
	probeGap  = 20 * time.Millisecond

	maxHandOver       = time.Second
	maxStartAfterLoss = 2 * time.Second
	maxGiveUp         = time.Minute
)

// A stopwatch keeps, for each round of a fault, the time until each thing that should follow.
type stopwatch struct {
	*harness.Env
	times map[string][]time.Duration
}

// A milestone is something that should follow a fault. Reached may be called from any goroutine.
type milestone struct {
	name    string
	reached func(context.Context) bool
}

// await polls the milestones side by side, and returns a function that records their times from a start.
func (w *stopwatch) await(milestones ...milestone) (record func(start time.Time)) {
	ctx, cancel := context.WithTimeout(w.T.Context(), harness.Patience)
	defer cancel()
	reachedAt := make([]time.Time, len(milestones))
	var polling sync.WaitGroup
	for i, m := range milestones {
		polling.Go(func() {
			// Polling must not slow what it times, so a long wait is measured to a hundredth.
			for began := time.Now(); ctx.Err() == nil && !m.reached(ctx); {
				time.Sleep(max(probeGap, time.Since(began)/100))
			}
			reachedAt[i] = time.Now()
		})
	}
	polling.Wait()
	require.NoError(w.T, ctx.Err(), "the milestones were reached at %v", reachedAt)
	return func(start time.Time) {
		for i, m := range milestones {
			w.times[m.name] = append(w.times[m.name], reachedAt[i].Sub(start).Round(10*time.Millisecond))
		}
	}
}

func (w *stopwatch) podIs(name, pod string, is func(*corev1.Pod) bool) milestone {
	return milestone{name, func(ctx context.Context) bool {
		now, err := w.Kube.CoreV1().Pods(w.Namespace).Get(ctx, pod, metav1.GetOptions{})
		return err == nil && is(now)
	}}
}

func has(condition corev1.PodConditionType, status corev1.ConditionStatus) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return harness.Condition(pod, condition).Status == status }
}

// startPod creates a pod, and returns the milestones of its start.
func (w *stopwatch) startPod(host string) []milestone {
	_, err := w.Kube.CoreV1().Pods(w.Namespace).Create(w.T.Context(), idlePod("next", harness.DefaultPool, host), metav1.CreateOptions{})
	require.NoError(w.T, err)
	return []milestone{
		w.podIs("placed", "next", has(api.ConditionPlaced, corev1.ConditionTrue)),
		w.podIs("ready", "next", has(corev1.PodReady, corev1.ConditionTrue)),
	}
}

func (w *stopwatch) lease(ctx context.Context) (*coordinationv1.Lease, error) {
	return w.Kube.CoordinationV1().Leases(devcluster.Namespace).Get(ctx, api.NodeName(harness.DefaultPool), metav1.GetOptions{})
}

// settle returns once every replica and host is ready, and each host has witnesses.
func (w *stopwatch) settle() {
	w.Eventually("the pool to be at rest", func() error {
		hosts, err := w.VMHosts.List(w.T.Context(), metav1.ListOptions{})
		if err != nil {
			return err
		}
		for _, host := range hosts.Items {
			leased := meta.FindStatusCondition(host.Status.Conditions, v1alpha1.HostLeased)
			if leased == nil || leased.Reason != "Witnessed" || !meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostReady) {
				return fmt.Errorf("%s has %v", host.Name, host.Status.Conditions)
			}
		}
		replicas, err := w.Machines(w.T.Context(), devcluster.RoleController)
		for _, replica := range replicas {
			_, notReady := w.Get(w.T.Context(), devcluster.ControlPlane, "http://"+replica.Address.String()+":9810/readyz")
			err = errors.Join(err, notReady)
		}
		return err
	})
}

// loseLeader signals the leader, keeps it from coming back, and creates a pod. It returns the last lease of
// that leader's that was seen, and when the signal was sent.
func (w *stopwatch) loseLeader(signal syscall.Signal, host string) (record func(time.Time), last *coordinationv1.Lease, sent time.Time) {
	leader, err := w.Leader(w.T.Context(), harness.DefaultPool)
	require.NoError(w.T, err)
	processes, err := w.Cluster.Processes(w.T.Context(), devcluster.ProgramController, leader.Name)
	require.NoError(w.T, err)
	last, err = w.lease(w.T.Context())
	require.NoError(w.T, err)
	old := *last.Spec.HolderIdentity
	sent = time.Now()
	require.NoError(w.T, w.Kill(w.T.Context(), processes[0], signal))
	if signal == syscall.SIGKILL {
		_, err = w.KeepDown(w.T.Context(), devcluster.ProgramController, leader.Name)
		require.NoError(w.T, err)
	} else {
		// Until the leader has stopped its work, it could still place the pod itself.
		w.await(milestone{reached: func(ctx context.Context) bool {
			lease, err := w.lease(ctx)
			return err == nil && *lease.Spec.HolderIdentity != old
		}})
	}
	record = w.await(append(w.startPod(host), milestone{"new leader", func(ctx context.Context) bool {
		lease, err := w.lease(ctx)
		if err == nil && *lease.Spec.HolderIdentity == old {
			last = lease
		}
		return err == nil && *lease.Spec.HolderIdentity != old && *lease.Spec.HolderIdentity != ""
	}})...)
	return record, last, sent
}

// TestFailover times the pool's recovery from each kind of loss, with default settings.
func TestFailover(t *testing.T) {
	e := harness.Private(t)
	hosts := e.Hosts(harness.DefaultPool, 3)
	// These leave each host with the image and the template.
	for _, host := range hosts {
		e.Start(idlePod(host, harness.DefaultPool, host))
		e.Kubectl("delete", "pod", host)
	}
	measure := func(name string, count int, limits map[string]time.Duration, round func(w *stopwatch, host string)) {
		t.Run(name, func(t *testing.T) {
			w := &stopwatch{Env: e.For(t), times: map[string][]time.Duration{}}
			for i := range count {
				w.settle()
				round(w, hosts[i%len(hosts)])
				require.NoError(t, w.HealAll(t.Context()))
				w.Kubectl("delete", "statefulsets,pods", "--all", "--cascade=foreground")
			}
			for name, times := range w.times {
				t.Logf("%-12s median %v, longest %v of %v", name+":", median(times), slices.Max(times), times)
			}
			for name, limit := range limits {
				assert.LessOrEqual(t, slices.Max(w.times[name]), limit, name)
			}
		})
	}

	measure("no fault", rounds, nil, func(w *stopwatch, host string) {
		created := time.Now()
		w.await(w.startPod(host)...)(created)
	})
	measure("from SIGTERM to the leader", rounds, map[string]time.Duration{"placed": maxHandOver}, func(w *stopwatch, host string) {
		record, _, sent := w.loseLeader(syscall.SIGTERM, host)
		record(sent)
	})
	measure("from the end of a killed leader's lease", rounds, map[string]time.Duration{"ready": maxStartAfterLoss}, func(w *stopwatch, host string) {
		record, last, _ := w.loseLeader(syscall.SIGKILL, host)
		record(last.Spec.RenewTime.Add(time.Duration(*last.Spec.LeaseDurationSeconds) * time.Second))
	})
	measure("from the API server's return", slowRounds, nil, loseAPIServer)
	measure("from a host's silence", slowRounds, map[string]time.Duration{"failed": maxGiveUp}, loseHost)
}

func loseAPIServer(w *stopwatch, host string) {
	outage, err := w.KeepDown(w.T.Context(), devcluster.ProgramAPIServer)
	require.NoError(w.T, err)
	time.Sleep(apiOutage)
	require.NoError(w.T, w.Heal(w.T.Context(), outage))
	w.await(milestone{reached: func(ctx context.Context) bool {
		return w.Kube.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error() == nil
	}})
	back := time.Now()
	w.await(w.startPod(host)...)(back)
}

func loseHost(w *stopwatch, _ string) {
	template, labels := idlePod("", harness.DefaultPool, "").Spec, map[string]string{"app": "db"}
	template.RestartPolicy, template.NodeName = corev1.RestartPolicyAlways, ""
	_, err := w.Kube.AppsV1().StatefulSets(w.Namespace).Create(w.T.Context(), &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: template},
		},
	}, metav1.CreateOptions{})
	require.NoError(w.T, err)
	pod := w.WaitReady("db-0")
	host, cut := harness.HostOf(pod), time.Now()
	require.NoError(w.T, w.CutHost(w.T.Context(), host))
	w.await(
		w.podIs("not ready", pod.Name, has(corev1.PodReady, corev1.ConditionFalse)),
		milestone{"paused", func(ctx context.Context) bool {
			vms, _ := w.Cluster.Processes(ctx, devcluster.ProgramQEMU, host)
			return slices.ContainsFunc(vms, func(vm devcluster.Process) bool { return vm.Pod == pod.UID && vm.Stopped })
		}},
		// The StatefulSet replaces a failed pod at once.
		w.podIs("failed", pod.Name, func(now *corev1.Pod) bool { return now.UID != pod.UID || now.Status.Phase == corev1.PodFailed }),
		w.podIs("replaced", pod.Name, func(now *corev1.Pod) bool {
			return now.UID != pod.UID && has(corev1.PodReady, corev1.ConditionTrue)(now)
		}),
	)(cut)
}
