//go:build e2e

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/failpoint"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// tickerScript counts in memory, and writes each number to its log, its disk and one TCP connection.
const tickerScript = `{ n=0; while :; do n=$((n+1)); echo $n >&4; echo $n >> /tmp/ticks; echo $n; sleep 0.1; done | nc %s 9000; } 4>&1`

// A ticker is a pod that runs tickerScript and is never restarted, with the pod that listens to it.
type ticker struct {
	*harness.Env
	hosts []string
	born  *corev1.Pod
	// readiness prints the pod's Ready condition at each change of the pod.
	readiness *liveKubectl
}

func smallPodOn(host, name, script string) *corev1.Pod {
	pod := harness.Pod(name, script)
	pod.Annotations = map[string]string{api.AnnotationHostSelector: onlyHost(host)}
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("128Mi")}
	return pod
}

func startTicker(e *harness.Env) *ticker {
	k := &ticker{Env: e, hosts: e.Hosts(harness.DefaultPool, 2)[:2]}
	listener := e.Start(smallPodOn(k.hosts[0], "listener", "sleep inf | nc -l -p 9000"))
	e.WaitExec(listener.Name, "netstat -ltn | grep :9000")
	k.born = e.Start(smallPodOn(k.hosts[0], "ticker", fmt.Sprintf(tickerScript, listener.Status.PodIP)))
	k.readiness = startKubectl(e, nil, "get", "pod", "ticker", "--watch", `--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}{"\n"}`)
	k.readiness.await("True")
	e.WaitLog(listener.Name, "1\n")
	return k
}

func (k *ticker) moveToTheOtherHost() {
	k.T.Helper()
	k.Move("ticker", hostOutside(k.Env, k.hosts, harness.HostOf(k.GetPod("ticker"))))
}

// awaitOneCopy returns once the pod's host alone has a VM for it.
func (k *ticker) awaitOneCopy() {
	k.T.Helper()
	owner := harness.HostOf(k.GetPod("ticker"))
	k.Eventually("one VM of the pod, on "+owner, func() error {
		for _, host := range k.hosts {
			probe := k.born.DeepCopy()
			probe.Annotations[api.AnnotationHost] = host
			if pid := k.VMProcess(probe); (pid != "") != (host == owner) {
				return fmt.Errorf("%s has the process %q", host, pid)
			}
		}
		return nil
	})
}

// assertWhole checks that the pod still counts, and that no number is missing or repeated anywhere.
// It returns the last one that it has checked.
func (k *ticker) assertWhole() (last int) {
	k.T.Helper()
	last = len(strings.Fields(k.WaitExec("ticker", "cat /tmp/ticks"))) + 3
	mark := fmt.Sprintf("\n%d\n", last)
	assertCounts(k.T, "the log", k.WaitLog("ticker", mark), last)
	assertCounts(k.T, "the connection", k.WaitLog("listener", mark), last)
	assertCounts(k.T, "the disk", k.Exec("ticker", "cat /tmp/ticks"), last)

	now := k.GetPod("ticker")
	assert.Equal(k.T, k.born.Status.PodIP, now.Status.PodIP)
	assert.Equal(k.T, k.born.Status.ContainerStatuses, now.Status.ContainerStatuses)
	assert.NotContains(k.T, k.readiness.String(), "False", "Ready has flapped")
	return last
}

func assertCounts(t *testing.T, what, text string, last int) {
	t.Helper()
	numbers := strings.Fields(text)
	require.GreaterOrEqual(t, len(numbers), last, what)
	for i, number := range numbers[:last] {
		require.Equal(t, strconv.Itoa(i+1), number, "line %d of %s", i+1, what)
	}
}

func TestAPodMovesTenTimesInARow(t *testing.T) {
	k := startTicker(harness.Plain(t))
	follower := startKubectl(k.Env, nil, "logs", "ticker", "--follow")
	follower.await("1\n")
	for range 10 {
		k.moveToTheOtherHost()
	}
	last := k.assertWhole()
	follower.await(fmt.Sprintf("\n%d\n", last))
	assertCounts(t, "the followed log", follower.String(), last)
	k.awaitOneCopy()
	assert.Contains(t, harness.Condition(k.GetPod("ticker"), api.ConditionPlaced).Message, "generation 11", "a try has failed")
	awaitPodEvent(k.Env, "ticker", "Moved", "Moved from")

	k.AskToMove("ticker", "no-such-host")
	awaitPodEvent(k.Env, "ticker", "MoveWaiting", "match the host selector")
}

func TestAMoveSurvivesAKillOfEachPartyAtEachStep(t *testing.T) {
	k := startTicker(harness.Plain(t))
	t.Cleanup(func() { assert.NoError(t, k.Disarm()) })
	for _, step := range append([]string{
		failpoint.SourceOffered, failpoint.SourceCopying, failpoint.SourceDiverted, failpoint.SourceLoaded, failpoint.SourceCommitted, failpoint.SourceProved,
		failpoint.TargetOffered, failpoint.TargetPrepared, failpoint.TargetLoaded, failpoint.TargetProved, failpoint.TargetResumed,
	}, failpoint.LeaderSteps...) {
		t.Log("killing at", step)
		require.NoError(t, k.Arm(step))
		k.moveToTheOtherHost()
		require.Eventually(t, func() bool { return !k.Armed(step) }, harness.Patience, 25*time.Millisecond, "the move never came to %s", step)
		k.awaitOneCopy()
		k.assertWhole()
	}
}

func TestAMoveSurvivesTheTargetsLossOfPower(t *testing.T) {
	k := startTicker(harness.Plain(t))
	source, target := k.hosts[0], k.hosts[1]
	// So that the slow link carries the pod itself, and for long enough.
	k.Start(smallPodOn(target, "neighbour", harness.Idle))
	k.Exec("ticker", "head -c 16777216 /dev/urandom > /tmp/ballast && sync")
	speedUp := slowLink(k.Env, source, "8mbit")
	k.AskToMove("ticker", target)
	awaitPodEvent(k.Env, "ticker", "MoveProgress", "to "+target)
	k.Devcluster("host", "kill", target)
	powerOn := sync.OnceFunc(func() { k.Devcluster("host", "start", target) })
	t.Cleanup(powerOn)
	speedUp()
	k.WaitPod("ticker", "to stay", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, api.ConditionMoving).Status == corev1.ConditionFalse
	})
	require.Equal(t, source, harness.HostOf(k.GetPod("ticker")))
	k.assertWhole()
	powerOn()
	k.Move("ticker", target)
	k.awaitOneCopy()
	k.assertWhole()
}

// slowLink limits what a host sends, until the test ends or the returned function is called.
func slowLink(e *harness.Env, host, rate string) (speedUp func()) {
	e.On(host, "tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms")
	speedUp = sync.OnceFunc(func() { e.On(host, "tc", "qdisc", "del", "dev", "eth0", "root") })
	e.T.Cleanup(speedUp)
	return speedUp
}

// churnScript rewrites 32 MiB, and ends if it ever reads back something else. The noise goes on while it compares.
const churnScript = `cd /dev/shm; head -c 1048576 /dev/urandom > seed; echo started
while :; do dd if=/dev/urandom of=noise bs=1M count=8 conv=notrunc 2>/dev/null; done &
n=0; while [ ! -e enough ]; do
  n=$((n+1)); { head -c $n seed; cat seed seed seed; } > want
  for f in a b c d e f g h; do dd if=want of=$f bs=1M conv=notrunc 2>/dev/null; done
  cmp want $(echo a b c d e f g h | cut -d' ' -f$((n%8+1))) || exit 1; echo $n > round
done; echo whole`

func TestAPodThatDirtiesMemoryFasterThanTheLinkIsThrottledAndMoved(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	born := e.Start(smallPodOn(hosts[0], "churn", churnScript))
	e.WaitExec(born.Name, "test -s /dev/shm/round")
	// So that the slow link need not carry what the pod runs on.
	e.Start(smallPodOn(hosts[1], "neighbour", harness.Idle))
	slowLink(e, hosts[0], "160mbit")

	moved := e.Move(born.Name, hosts[1])
	awaitPodEvent(e, born.Name, "MoveThrottled", "MoveThrottled")
	e.TryKubectl("exec", born.Name, "--", "touch", "/dev/shm/enough") // fails if the pod has ended already
	e.WaitPod(born.Name, "to end", func(pod *corev1.Pod) bool { return pod.Status.Phase != corev1.PodRunning })
	assert.Equal(t, "started\nwhole", e.Kubectl("logs", born.Name))
	t.Log(harness.Condition(moved, api.ConditionMoving).Message)
}
