//go:build e2e

package bench

import (
	"fmt"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// createsAtOnce keeps pods waiting for kube-scheduler throughout a turn.
const createsAtOnce = 8

// byRuntimeClass sends a pod to the pool with the tolerations that it needs there, as the webhook does too.
func byRuntimeClass(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.RuntimeClassName = new(api.NodeName(harness.DefaultPool))
	return pod
}

// A turn is what it took to make a batch of pods Ready.
type turn struct {
	pods int
	// took and cpu end with the last Ready. Writes are counted until settling is over too.
	took, settling time.Duration
	cpu            processorTimes
	// podWrites leaves out creation and binding.
	podWrites, hostWrites, events float64
}

func (t turn) rate() float64 { return float64(t.pods) / t.took.Seconds() }

func (t turn) add(other turn) turn {
	return turn{
		t.pods + other.pods, t.took + other.took, t.settling + other.settling, t.cpu.add(other.cpu),
		t.podWrites + other.podWrites, t.hostWrites + other.hostWrites, t.events + other.events,
	}
}

func (t turn) String() string {
	return fmt.Sprintf("%d pods in %.1f s (%.0f/s), at rest %.1f s later; writes: %.0f of pods, %.0f of VMHosts, %.0f events; CPU: %v",
		t.pods, t.took.Seconds(), t.rate(), t.settling.Seconds(), t.podWrites, t.hostWrites, t.events, t.cpu)
}

func (p *simulatedPool) takeTurn(on side, count int) turn {
	requests, cpu := p.apiMetrics(), p.processorTimes()
	goal, began := p.pods.readyCount()+count, time.Now()
	var creating errgroup.Group
	creating.SetLimit(createsAtOnce)
	for range count {
		pod := p.nextPod(on)
		creating.Go(func() error { return p.createPod(pod) })
	}
	require.NoError(p.T, creating.Wait())
	took := p.pods.awaitReady(goal).Sub(began)
	done := turn{pods: count, took: took, cpu: p.processorTimes().since(cpu)}
	p.awaitRest()
	done.settling = time.Since(began) - took
	after := p.apiMetrics()
	done.podWrites = after.changesOf("pods") - requests.changesOf("pods")
	done.hostWrites = after.changesOf("vmhosts") - requests.changesOf("vmhosts")
	done.events = after.writesOf("events") - requests.writesOf("events")
	p.T.Log(done)
	return done
}

func (p *simulatedPool) nextPod(on side) *corev1.Pod {
	p.podsNamed++
	pod := on(harness.Untargeted(harness.Pod(fmt.Sprint("pod-", p.podsNamed), harness.Idle)))
	if pod.Spec.RuntimeClassName != nil {
		p.podsPlaced++
	}
	return pod
}

func (p *simulatedPool) createPod(pod *corev1.Pod) error {
	_, err := p.pods.client.CoreV1().Pods(p.Namespace).Create(p.T.Context(), pod, metav1.CreateOptions{})
	return err
}
