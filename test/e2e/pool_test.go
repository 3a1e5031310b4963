//go:build e2e

package e2e

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestMakeDevShowsTheExamplePod(t *testing.T) {
	e := harness.Plain(t).In(metav1.NamespaceDefault)
	defer e.Kubectl("delete", "pod", "hello", "--ignore-not-found")
	script := exec.Command(filepath.Join(harness.Checkout(), "scripts/first-pod"))
	script.Env = append(append(os.Environ(), e.Dir.ClientEnv()...), "VMPOOL_DEV_DIR="+string(e.Dir))

	output := e.Must(script)

	host := harness.HostOf(e.GetPod("hello"))
	kernel := e.Kubectl("get", "vmhost", host, "--output=jsonpath={.status.guestKernel}")
	require.NotEmpty(t, kernel)
	assert.Contains(t, output, "Hello from a microVM running Linux "+kernel)
	assert.Regexp(t, `Host: +`+host+`\nGuest kernel: +\Q`+kernel+`\E`, output)
}

func TestDeploymentSpreadsAndItsPodsReachEachOther(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 3)
	e.WaitEmpty(harness.DefaultPool)

	e.Kubectl("apply", "--filename="+filepath.Join(harness.Checkout(), "examples/web.yaml"))
	e.Kubectl("rollout", "status", "deployment/web", "--timeout="+harness.Patience.String())

	list, err := e.Kube.CoreV1().Pods(e.Namespace).List(t.Context(), metav1.ListOptions{})
	require.NoError(t, err)
	require.Len(t, list.Items, 6)
	perHost := map[string]int{}
	var names, addresses []string
	for _, pod := range list.Items {
		perHost[harness.HostOf(&pod)]++
		names, addresses = append(names, pod.Name), append(addresses, pod.Status.PodIP)
	}
	assert.Subset(t, hosts, slices.Collect(maps.Keys(perHost)))
	assert.Len(t, perHost, min(len(hosts), 6), "every host gets a share: %v", perHost)
	assert.LessOrEqual(t, slices.Max(slices.Collect(maps.Values(perHost))), 2, "%v", perHost)

	for _, name := range names {
		answers := e.Exec(name, "for address in "+strings.Join(addresses, " ")+"; do timeout 60 wget -q -O - http://$address:8080; done")
		assert.Equal(t, names, strings.Fields(answers), "what %s gets from each pod", name)
		assert.Equal(t, "serving as "+name, e.Kubectl("logs", name))
	}
	assert.Contains(t, names, e.WaitExec(names[0], "timeout 10 wget -q -O - http://web"), "the example's Service")
}

func TestExecCarriesInputAndExitCode(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Start(harness.Pod("shell", harness.Idle))

	cmd := e.KubectlCommand("exec", "--stdin", "shell", "--", "sh", "-c", "tr a-z A-Z; echo trouble >&2; exit 7")
	cmd.Stdin = strings.NewReader("through the pool\n")
	result := harness.Try(cmd)

	assert.Equal(t, "THROUGH THE POOL\n", result.Stdout)
	assert.Contains(t, result.Stderr, "trouble")
	assert.Equal(t, 7, result.ExitCode)
}

func TestFinishedPodsKeepTheirResultAndLogs(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Apply(`
apiVersion: batch/v1
kind: Job
metadata: {name: sum}
spec:
  backoffLimit: 0
  template:
    spec:
      runtimeClassName: vmpool-default
      restartPolicy: Never
      containers: [{name: main, image: registry.test/busybox:1, command: [sh, -c, "expr 40 + 2"]}]
`)
	e.Create(harness.Pod("failing", "echo giving up >&2; exit 3"))

	failed := e.WaitPhase("failing", corev1.PodFailed)
	e.Kubectl("wait", "job/sum", "--for=condition=Complete", "--timeout="+harness.Patience.String())
	succeeded := e.GetPod(e.Kubectl("get", "pods", "--selector=job-name=sum", "--output=jsonpath={.items[0].metadata.name}"))

	assert.Equal(t, corev1.PodSucceeded, succeeded.Status.Phase)
	end := failed.Status.ContainerStatuses[0].State.Terminated
	require.NotNil(t, end)
	assert.EqualValues(t, 3, end.ExitCode)
	assert.Equal(t, "Error", end.Reason)
	waitForNoVM(e, failed)
	waitForNoVM(e, succeeded)
	assert.Equal(t, "42", e.Kubectl("logs", "job/sum"))
	assert.Equal(t, "giving up", e.Kubectl("logs", "failing"))
}

func waitForNoVM(e *harness.Env, pod *corev1.Pod) {
	e.T.Helper()
	e.Eventually("the VM of "+pod.Name+" to go", func() error {
		if pid := e.VMProcess(pod); pid != "" {
			return fmt.Errorf("it is process %s", pid)
		}
		return nil
	})
}

func TestAddedHostRaisesCapacityAndTakesAWaitingPod(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.SecondPool, 1)
	e.WaitEmpty(harness.SecondPool)
	offered := resource.MustParse(e.Options().HostCPU)
	overHalfAHost := func(name string) *corev1.Pod {
		pod := harness.OnPool(harness.Pod(name, harness.Idle), harness.SecondPool)
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: *resource.NewMilliQuantity(offered.MilliValue()*5/8, resource.DecimalSI)}
		return pod
	}
	waitForCPU := func(hosts int) {
		e.Eventually(fmt.Sprintf("the Node to have the CPUs of %d hosts", hosts), func() error {
			if cpu := e.PoolNode(harness.SecondPool).Status.Capacity.Cpu(); cpu.MilliValue() != int64(hosts)*offered.MilliValue() {
				return fmt.Errorf("it has %s", cpu)
			}
			return nil
		})
	}
	waitForCPU(len(hosts))
	for _, host := range hosts {
		e.Start(overHalfAHost("filling-" + host))
	}
	e.Create(overHalfAHost("waiting"))
	e.WaitPod("waiting", "to be refused", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, corev1.PodScheduled).Status == corev1.ConditionFalse || harness.Condition(pod, api.ConditionPlaced).Status == corev1.ConditionFalse
	})

	added := e.TemporaryHost(harness.SecondPool)

	waitForCPU(len(hosts) + 1)
	assert.Equal(t, added, harness.HostOf(e.WaitReady("waiting")))

	// The Node's total now has room for one more, but no one host has.
	e.Create(overHalfAHost("unplaced"))
	unplaced := e.WaitPod("unplaced", "to say why it waits", func(pod *corev1.Pod) bool {
		return strings.Contains(harness.Condition(pod, api.ConditionPlaced).Message, fmt.Sprintf("0/%d hosts: %[1]d lack CPU", len(hosts)+1))
	})
	assert.Equal(t, corev1.PodPending, unplaced.Status.Phase)
	e.Kubectl("delete", "pod", "waiting")
	assert.Equal(t, added, harness.HostOf(e.WaitReady("unplaced")))
}

func TestEachPoolGetsOnlyItsOwnPods(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	pools := []string{harness.DefaultPool, harness.SecondPool}
	e.Create(harness.Untargeted(harness.Pod("untargeted", harness.Idle)))
	for _, pool := range pools {
		e.Create(harness.OnPool(harness.Pod(pool, harness.Idle), pool))
	}

	for _, pool := range pools {
		pod := e.WaitReady(pool)
		assert.Equal(t, api.NodeName(pool), pod.Spec.NodeName)
		assert.Contains(t, e.Hosts(pool, 1), harness.HostOf(pod))
		assert.NotEmpty(t, e.VMProcess(pod))
	}
	assert.Equal(t, devcluster.RealNode, e.WaitReady("untargeted").Spec.NodeName)

	// Even with no other node to go to, such a pod waits.
	stranded := harness.Untargeted(harness.Pod("stranded", harness.Idle))
	stranded.Spec.NodeSelector = map[string]string{api.LabelPool: harness.DefaultPool}
	e.Create(stranded)
	e.WaitPod("stranded", "to be refused for the taint", func(pod *corev1.Pod) bool {
		return strings.Contains(harness.Condition(pod, corev1.PodScheduled).Message, "untolerated taint")
	})
}

func TestRecreatedPodGetsANewVM(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	previous := e.Start(harness.Pod("phoenix", harness.Idle))

	// A forced deletion frees the name while the old VM still runs.
	for _, flags := range [][]string{nil, {"--force", "--grace-period=0"}} {
		require.NotEmpty(t, e.VMProcess(previous))
		e.Exec("phoenix", "touch /dev/shm/old")

		e.Kubectl(append([]string{"delete", "pod", "phoenix"}, flags...)...)
		current := e.Start(harness.Pod("phoenix", harness.Idle))

		assert.NotEqual(t, previous.UID, current.UID)
		assert.Empty(t, e.Exec("phoenix", "ls /dev/shm"))
		waitForNoVM(e, previous)
		previous = current
	}
	assert.NotEmpty(t, e.VMProcess(previous), "the last VM is not taken for an old one")
}

func TestDeletedPodsLeaveNothingOnTheHosts(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 3)
	names := []string{"graceful", "forced", "stubborn"}
	stubborn := harness.Pod("stubborn", "sleep inf")
	stubborn.Spec.TerminationGracePeriodSeconds = new(int64(2))
	e.Create(harness.Pod("graceful", harness.Idle), harness.Pod("forced", harness.Idle), stubborn, harness.Pod("finished", "true"))
	pods := []*corev1.Pod{e.WaitPhase("finished", corev1.PodSucceeded)}
	for _, name := range names {
		pod := e.WaitReady(name)
		found := remains(e, harness.HostOf(pod), pod)
		for _, kind := range []string{"VM", "tap", "address", "file", "cgroup"} {
			require.Contains(t, found, kind, "the search finds what running pod %s has", name)
		}
		pods = append(pods, pod)
	}

	e.Kubectl("delete", "pod", "forced", "--force", "--grace-period=0")
	e.Kubectl("delete", "pods", "--all")
	e.WaitEmpty(harness.DefaultPool)

	for _, host := range hosts {
		e.Eventually(host+" to be clean", func() error {
			if found := remains(e, host, pods...); len(found) > 0 {
				return fmt.Errorf("it has %v", found)
			}
			status, err := e.VMHosts.Get(t.Context(), host, metav1.GetOptions{})
			if err == nil && (!status.Status.Used.Pods().IsZero() || !status.Status.Used.Memory().IsZero()) {
				return fmt.Errorf("its VMHost says that %v are used", status.Status.Used)
			}
			return err
		})
	}
}

var (
	podsTap    = regexp.MustCompile(`vmp[0-9a-f]{8}`)
	warmCgroup = regexp.MustCompile(`(?m)^/sys/.*/vmpool/(warm-\d+)$`)
)

// remains returns, by kind, any VM, tap or cgroup on a host but those of its stock, and whatever
// there bears a pod's address or UID.
func remains(e *harness.Env, host string, pods ...*corev1.Pod) map[string]string {
	found := map[string]string{}
	waiting := map[string]bool{}
	for _, process := range e.Processes(host) {
		if process.VM.Waiting {
			waiting[process.VM.Cgroup] = true
		} else if process.IsQEMU() {
			found["VM"] = process.PID
		}
	}
	if taps := e.On(host, "ip", "-brief", "link", "show", "type", "tun"); podsTap.MatchString(taps) {
		found["tap"] = taps
	}
	network := strings.FieldsFunc(e.On(host, "sh", "-c", "ip route show table all; ip neighbour; nft list ruleset"), func(r rune) bool {
		return r != '.' && r != '/' && (r < '0' || r > '9')
	})
	// Files come and go under find, which then complains. Tombstones stay, to refuse late orders.
	paths := harness.Try(e.CommandOn(host, "find", "/var/lib", "/var/log", "/sys/fs/cgroup", "-not", "-path", "*/tombstones/*")).Stdout
	for _, match := range warmCgroup.FindAllStringSubmatch(paths, -1) {
		if !waiting[match[1]] {
			found["cgroup"] = match[0]
		}
	}
	for _, pod := range pods {
		if slices.Contains(network, pod.Status.PodIP) {
			found["address"] = pod.Status.PodIP
		}
		for path := range strings.Lines(paths) {
			if strings.Contains(path, string(pod.UID)) && strings.HasPrefix(path, "/sys") {
				found["cgroup"] = path
			} else if strings.Contains(path, string(pod.UID)) {
				found["file"] = path
			}
		}
	}
	return found
}
