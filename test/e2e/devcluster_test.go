//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// describeMachine prints what a dev cluster promises not to change.
const describeMachine = `
ip -brief link; ip route show table all | sed 's/expires [0-9]*sec//'; ip rule; ip netns; nft --stateless list ruleset
cat /proc/self/mounts /etc/hosts /etc/resolv.conf; hostname
cd /proc/sys; grep . vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops kernel/keys/root_max* net/ipv4/ip_forward
cat net/netfilter/nf_conntrack_max 2>/dev/null
ls -d /var/lib/{vmpool,kubelet,containerd,cni} /var/log/{pods,containers} /run/containerd /opt/containerd /usr/libexec/kubernetes 2>/dev/null; true`

func TestDevClusterLeavesTheMachineAsItWas(t *testing.T) {
	before := harness.Try(exec.Command("bash", "-c", describeMachine))
	require.NoError(t, before.Err)
	flags := []string{"--hosts=1", "--controllers=1", "--real-node"}
	e := harness.Private(t, flags...)
	up := append([]string{"up"}, flags...)
	e.Start(harness.Pod("in-a-vm", harness.Idle))
	e.Start(harness.OnRealNode(harness.Pod("in-a-container", harness.Idle)))

	assert.Equal(t, before.Stdout, e.Must(exec.Command("bash", "-c", describeMachine))+"\n")
	pid, err := supervisor.PID(string(e.Dir))
	require.NoError(t, err)
	var listening []string
	for line := range strings.Lines(e.Must(exec.Command("ss", "--no-header", "--listening", "--numeric", "--tcp", "--udp", "--processes"))) {
		if strings.Contains(line, fmt.Sprintf("pid=%d,", pid)) {
			listening = append(listening, strings.Fields(line)[4])
		}
	}
	assert.ElementsMatch(t, []string{strings.TrimPrefix(e.REST.Host, "https://"), e.PushAddress()}, listening)
	for _, address := range listening {
		assert.Regexp(t, `^127\.0\.0\.1:`, address)
	}

	e.Devcluster(up...)
	e.WaitReady("in-a-vm")
	assert.ErrorContains(t, harness.Try(harness.DevclusterCommand(e.Dir, "up", "--hosts=2")).Err, "other options")

	t.Log("up starts afresh after a crash")
	cgroups := cgroupsOf(t, e.Dir)
	crash(e, cgroups)
	assert.ErrorContains(t, harness.Try(harness.DevclusterCommand(e.Dir, "status")).Err, "not running")
	e.Devcluster("up", "--pools=", "--hosts=0")
	assert.Empty(t, e.Kubectl("get", "pods", "--all-namespaces", "--output=name"))

	t.Log("down cleans up after a crash, and spares what is not its own")
	crash(e, cgroups)
	foreign := filepath.Join(string(e.Dir), "notes.txt")
	require.NoError(t, os.WriteFile(foreign, nil, 0o600))
	e.Devcluster("down")
	left, err := filepath.Glob(filepath.Join(string(e.Dir), "*"))
	require.NoError(t, err)
	assert.Equal(t, []string{foreign}, left)
	require.NoError(t, os.Remove(foreign))
	for _, dir := range cgroups {
		assert.NoDirExists(t, dir.Path)
	}
	assert.Equal(t, before.Stdout, e.Must(exec.Command("bash", "-c", describeMachine))+"\n")
	e.Devcluster("down")
}

func cgroupsOf(t *testing.T, dir devcluster.Dir) sandbox.Cgroup {
	content, err := os.ReadFile(filepath.Join(string(dir), "cluster.json"))
	require.NoError(t, err)
	var state struct{ Cgroup sandbox.Cgroup }
	require.NoError(t, json.Unmarshal(content, &state))
	require.NotEmpty(t, state.Cgroup)
	return state.Cgroup
}

// crash kills the supervisor alone, and waits until every process in the cluster's cgroups has gone with it.
func crash(e *harness.Env, cgroups sandbox.Cgroup) {
	members := func() string {
		return harness.Try(exec.Command("find", cgroups[0].Path, "-name", "cgroup.procs", "-exec", "cat", "{}", "+")).Stdout
	}
	require.NotEmpty(e.T, members())
	pid, err := supervisor.PID(string(e.Dir))
	require.NoError(e.T, err)
	require.NoError(e.T, syscall.Kill(pid, syscall.SIGKILL))
	e.Eventually("the cluster's processes to die", func() error {
		if left := members(); left != "" {
			return errors.New("these are left: " + strconv.Quote(left))
		}
		return nil
	})
}

func TestEnvPointsAShellAtTheCluster(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	shell := exec.Command("sh", "-ec", e.Devcluster("env")+"\nkubectl get node vmpool-default --output=name; helm list --short")
	shell.Env = []string{"PATH=/usr/bin:/bin", "HOME=" + t.TempDir()}
	assert.Equal(t, "node/vmpool-default", e.Must(shell))
}

func TestBareMachineKeepsItsFilesToItself(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	machine := e.Devcluster("machine", "add")
	defer e.Devcluster("machine", "remove", machine)
	files := []string{"/usr/bin/" + e.Namespace, "/etc/" + e.Namespace, "/var/lib/" + e.Namespace, "/var/log/" + e.Namespace, "/run/" + e.Namespace}

	e.On(machine, append([]string{"touch"}, files...)...)

	e.On(machine, append([]string{"ls"}, files...)...)
	for _, file := range files {
		assert.NoFileExists(t, file)
	}
	assert.Equal(t, machine, e.On(machine, "hostname"))
	assert.Contains(t, e.On(machine, "dpkg-query", "--status", "dpkg"), "installed")
	assert.Equal(t, 9, harness.Try(e.CommandOn(machine, "sh", "-c", "exit 9")).ExitCode)
}
