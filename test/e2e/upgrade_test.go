//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestPodsMoveAndWakeAcrossAnUpgrade(t *testing.T) {
	const pool = harness.SecondPool
	e := harness.Plain(t)
	prefix := filepath.Join(string(e.Dir), "config", "next")
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(prefix)) })
	install := sync.OnceValues(func() (*bundle.Bundle, error) { return installNext(t.Context(), prefix) })
	go func() { _, _ = install() }()
	old, err := bundle.Open(filepath.Join(harness.Checkout(), "lib/vmpool/bundle"))
	require.NoError(t, err)

	upgraded := e.TemporaryHost(pool)
	podOn := func(name, host string) *corev1.Pod {
		pod := harness.OnPool(keeperPod(name, host), pool)
		// Every host has a template of the default size, and another would cost a boot.
		pod.Spec.Containers[0].Resources = corev1.ResourceRequirements{}
		return pod
	}
	runner, sleeper := startKeeper(e, podOn("runner", upgraded)), startKeeper(e, podOn("sleeper", upgraded))
	sleeper.askToSleep("true")
	sleeper.awaitSleep()
	qemuBefore := e.VMProcess(e.GetPod("runner"))
	assert.Equal(t, textOf(old), hostField(e, upgraded, "build"))
	assert.Empty(t, podsNotOn(e, pool, hostField(e, upgraded, "build")))

	next, err := install()
	require.NoError(t, err)
	t.Logf("From %s to %s", textOf(old), textOf(next))
	e.Must(exec.Command("grep", "--quiet", "--fixed-strings", nextVersion, next.Path(bundle.Initrd)))
	hostd := filepath.Join(prefix, "bin/hostd")
	upgrading := make(chan error, 1)
	go func() { upgrading <- e.UpgradeHost(t.Context(), upgraded, hostd) }()
	fresh, err := e.AddUpgradedHost(t.Context(), pool, hostd)
	require.NotEmpty(t, fresh, err)
	e.RemoveHostAfter(fresh)
	require.NoError(t, err)
	require.NoError(t, <-upgrading)

	// The new hostd drives the VM that the old one started.
	e.WaitExec("runner", "echo after the upgrade > /proc/1/fd/1")
	assert.Contains(t, e.WaitLog("runner", "after the upgrade"), "started")
	assert.Equal(t, qemuBefore, e.VMProcess(e.GetPod("runner")))
	assertRunsOn(e, "runner", old)
	runner.write(64)

	e.Start(podOn("newcomer", upgraded))
	assertRunsOn(e, "newcomer", next)
	awaitHostFields(e, upgraded, nextVersion, textOf(next), "1")
	assert.Equal(t, []string{"runner", "sleeper"}, podsNotOn(e, pool, hostField(e, upgraded, "build")))
	awaitLeaderMetrics(e, pool, `vmpool_pods_outdated{state="running"} 1`, fmt.Sprintf(`vmpool_build_hosts{build=%q} 2`, textOf(next)),
		buildUsers(old, "running_pod", 1), buildUsers(old, "hibernated_pod", 1), buildUsers(next, "running_pod", 1))

	assert.Equal(t, next.Digest, e.On(fresh, "ls", "/var/lib/vmpool/bundles"))
	assert.Empty(t, e.On(fresh, "ls", "/var/lib/vmpool/snapshots"))
	e.Move("runner", fresh)
	runner.assertKeptBy("runner")
	assertRunsOn(e, "runner", old)

	sleeper.wakeOn(fresh, `"false"`)
	assertRunsOn(e, "sleeper", old)
	awaitHostFields(e, fresh, nextVersion, textOf(next), "2")
	awaitHostFields(e, upgraded, nextVersion, textOf(next), "0")
	awaitLeaderMetrics(e, pool, `vmpool_pods_outdated{state="running"} 2`, buildUsers(old, "hibernated_pod", 0))

	// The new hostd also saves a VM of the old build.
	runner.askToSleep("true")
	runner.awaitSleep()
	runner.wakeOn(upgraded, `"false"`)
	assertRunsOn(e, "runner", old)
	assert.Regexp(t, `^started \S+\nafter the upgrade$`, e.Kubectl("logs", "runner"))
}

func textOf(b *bundle.Bundle) string {
	return fmt.Sprintf("QEMU %s, Linux %s, agent %s, bundle %.12s", b.QEMUVersion, b.KernelRelease, b.AgentVersion, b.Digest)
}

// assertRunsOn compares what the pod says of its build with its kernel and its QEMU.
func assertRunsOn(e *harness.Env, name string, want *bundle.Bundle) {
	e.T.Helper()
	assert.Equal(e.T, want.KernelRelease, e.WaitExec(name, "uname -r"))
	pod := e.GetPod(name)
	assert.Equal(e.T, textOf(want), pod.Annotations[api.AnnotationBuild])
	e.On(harness.HostOf(pod), "cmp", "/proc/"+e.VMProcess(pod)+"/exe", want.Path(bundle.QEMU))
}

// podsNotOn runs the command of docs/upgrades.md in the test's namespace.
func podsNotOn(e *harness.Env, pool, build string) []string {
	e.T.Helper()
	return strings.Fields(e.Kubectl("get", "pods", "--field-selector=spec.nodeName="+api.NodeName(pool),
		`--output=jsonpath={range .items[?(@.metadata.annotations.vmpool\.io/build!="`+build+`")]}{.metadata.name}{"\n"}{end}`))
}

func hostField(e *harness.Env, host, field string) string {
	e.T.Helper()
	return e.Kubectl("get", "vmhost", host, "--output=jsonpath={.status."+field+"}")
}

func awaitHostFields(e *harness.Env, host, version, build, outdatedPods string) {
	e.T.Helper()
	want := version + "|" + build + "|" + outdatedPods
	e.Eventually(host+" to show "+want, func() error {
		if got := e.Kubectl("get", "vmhost", host, "--output=jsonpath={.status.version}|{.status.build}|{.status.outdatedPods}"); got != want {
			return fmt.Errorf("it shows %s", got)
		}
		return nil
	})
}

func buildUsers(b *bundle.Bundle, kind string, count int) string {
	return fmt.Sprintf(`vmpool_build_users{build=%q,kind=%q} %d`, textOf(b), kind, count)
}

func awaitLeaderMetrics(e *harness.Env, pool string, lines ...string) {
	e.T.Helper()
	e.Eventually("the leader's metrics", func() error {
		leader, err := e.Leader(e.T.Context(), pool)
		if err != nil {
			return err
		}
		text, err := e.Get(e.T.Context(), devcluster.ControlPlane, "http://"+leader.Address.String()+":9810/metrics")
		for _, line := range lines {
			if err == nil && !strings.Contains(text, line+"\n") {
				err = fmt.Errorf("they lack %s", line)
			}
		}
		return err
	})
}
