//go:build e2e

package bench

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	startRounds = 15
	burstRounds = 3
	burstPods   = 30
	idlePods    = 50

	stocklessPool = "stockless"
)

// A side sends a pod to what is measured, or to its reference.
type side func(*corev1.Pod) *corev1.Pod

func onPool(pod *corev1.Pod) *corev1.Pod { return pod }

func withoutStock(pod *corev1.Pod) *corev1.Pod { return harness.OnPool(pod, stocklessPool) }

// A race times the same pods on the pool and on the stock kubelet.
type race struct {
	*harness.Env
	// host is the one with warm VMs.
	host  string
	named int
}

// TestStartingPods takes turns between the pool and the kubelet, so that both meet the same machine.
func TestStartingPods(t *testing.T) {
	e := harness.Private(t, "--pools="+harness.DefaultPool+","+stocklessPool, "--hosts=0", "--controllers=1", "--host-memory=48Gi", "--host-cpu=32", "--real-node")
	host, err := e.AddOutsideHost(t.Context(), harness.DefaultPool, fmt.Sprint("--warm-vms=", config.DefaultWarmVMs))
	require.NoError(t, err)
	_, err = e.AddOutsideHost(t.Context(), stocklessPool, "--warm-vms=0")
	require.NoError(t, err)
	r := &race{Env: e, host: host}
	// These leave each side with the image, and the hosts with the template and their stock.
	r.delete(r.start(onPool, burstPods))
	r.delete(r.start(withoutStock, 1))
	r.delete(r.start(harness.OnRealNode, 1))
	compare := func(name string, on side, rounds int, atMost float64, round func(side) time.Duration) {
		t.Run(name, func(t *testing.T) {
			r.Env = e.For(t)
			var ours, reference []time.Duration
			for range rounds {
				ours, reference = append(ours, round(on)), append(reference, round(harness.OnRealNode))
			}
			report(t, figure{name: name, unit: seconds, ours: timings(ours), reference: timings(reference), atMost: atMost})
		})
	}
	timeStart := func(count int) func(side) time.Duration {
		return func(on side) time.Duration {
			pods := r.pods(on, count, harness.Idle)
			defer r.delete(pods)
			return r.time(pods, r.create, isReady)
		}
	}

	compare("create to Ready", onPool, startRounds, 0.5, timeStart(1))
	compare("the same with no warm VM", withoutStock, startRounds, 1.5, timeStart(1))
	compare(fmt.Sprint(burstPods, " pods to Ready"), onPool, burstRounds, 1.5, timeStart(burstPods))
	compare("create to Succeeded", onPool, startRounds, 1, func(on side) time.Duration {
		pods := r.pods(on, 1, "true")
		defer r.delete(pods)
		return r.time(pods, r.create, hasSucceeded)
	})
	compare("delete to gone", onPool, startRounds, 1, func(on side) time.Duration { return r.delete(r.start(on, 1)) })
	t.Run("memory", func(t *testing.T) {
		r.Env = e.For(t)
		r.awaitQuiet()
		before := r.proportionalMemory(host)
		defer r.delete(r.start(onPool, idlePods))
		r.awaitQuiet()
		each := float64(r.proportionalMemory(host)-before) / idlePods
		report(t, figure{name: fmt.Sprint("PSS of an idle pod, over ", idlePods), unit: megabytes, ours: sample{each}, atMost: 60})
	})
}

func (r *race) pods(on side, count int, script string) []*corev1.Pod {
	pods := make([]*corev1.Pod, count)
	for i := range pods {
		r.named++
		pods[i] = on(harness.Pod(fmt.Sprint("pod-", r.named), script))
	}
	return pods
}

func (r *race) start(on side, count int) []*corev1.Pod {
	pods := r.pods(on, count, harness.Idle)
	r.time(pods, r.create, isReady)
	return pods
}

func (r *race) create(ctx context.Context, pod *corev1.Pod) error {
	_, err := r.Kube.CoreV1().Pods(r.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	return err
}

func (r *race) delete(pods []*corev1.Pod) time.Duration {
	return r.time(pods, func(ctx context.Context, pod *corev1.Pod) error {
		return r.Kube.CoreV1().Pods(r.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{})
	}, isGone)
}

// An outcome is what a change of a pod has to show.
type outcome func(watch.EventType, *corev1.Pod) bool

func isReady(_ watch.EventType, pod *corev1.Pod) bool {
	return harness.Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
}

func hasSucceeded(_ watch.EventType, pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded
}

func isGone(change watch.EventType, _ *corev1.Pod) bool { return change == watch.Deleted }

// time acts on all pods at once, on a quiet machine, and returns how long the last took to its outcome.
func (r *race) time(pods []*corev1.Pod, act func(context.Context, *corev1.Pod) error, reached outcome) time.Duration {
	r.awaitQuiet()
	ctx, cancel := context.WithTimeout(r.T.Context(), harness.Patience)
	defer cancel()
	changes, err := r.Kube.CoreV1().Pods(r.Namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: "0"})
	require.NoError(r.T, err)
	defer changes.Stop()
	waiting, began := map[string]bool{}, time.Now()
	var acting errgroup.Group
	for _, pod := range pods {
		waiting[pod.Name] = true
		acting.Go(func() error { return act(ctx, pod) })
	}
	require.NoError(r.T, acting.Wait())
	for change := range changes.ResultChan() {
		pod, ok := change.Object.(*corev1.Pod)
		require.True(r.T, ok, change.Object)
		if reached(change.Type, pod) {
			delete(waiting, pod.Name)
		}
		if len(waiting) == 0 {
			return time.Since(began)
		}
	}
	r.T.Fatalf("gave up waiting for %v", waiting)
	return 0
}

// awaitQuiet keeps what one side does after a round, such as restocking, out of the other's time.
func (r *race) awaitQuiet() {
	r.WaitStocked(r.host, 0)
	const window, maxBusyShare = 300 * time.Millisecond, 0.35
	r.Eventually("the machine to be quiet", func() error {
		idleBefore, allBefore := r.processorTicks()
		time.Sleep(window)
		idle, all := r.processorTicks()
		if busy := 1 - float64(idle-idleBefore)/float64(all-allBefore); busy > maxBusyShare {
			return fmt.Errorf("its processors are %.0f%% busy", 100*busy)
		}
		return nil
	})
}

func (r *race) processorTicks() (idle, all int64) {
	stat, err := os.ReadFile("/proc/stat")
	require.NoError(r.T, err)
	var user, nice, system, waiting, interrupts, softInterrupts int64
	_, err = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &interrupts, &softInterrupts)
	require.NoError(r.T, err)
	return idle, user + nice + system + idle + waiting + interrupts + softInterrupts
}

// proportionalMemory sums the PSS of all of a host's processes.
func (r *race) proportionalMemory(host string) (bytes int64) {
	proc, err := r.Path(r.T.Context(), host, "/proc")
	require.NoError(r.T, err)
	for _, process := range r.Processes(host) {
		// A process that has just ended has none.
		rollup, _ := os.ReadFile(filepath.Join(proc, process.PID, "smaps_rollup"))
		if _, rest, found := strings.Cut(string(rollup), "\nPss:"); found {
			kib, err := strconv.ParseInt(strings.Fields(rest)[0], 10, 64)
			require.NoError(r.T, err)
			bytes += kib << 10
		}
	}
	return bytes
}
