package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
)

// A Process is one on a machine of the cluster.
type Process struct {
	// PID is as the machine sees it.
	PID     string
	Args    []string
	Cgroups string
	// VM is set for a QEMU.
	VM devcluster.VM
}

// Processes lists those of a machine that is on.
func (e *Env) Processes(machine string) []Process {
	e.T.Helper()
	proc, err := e.Path(e.T.Context(), machine, "/proc")
	require.NoError(e.T, err)
	dirs, err := filepath.Glob(filepath.Join(proc, "[0-9]*"))
	require.NoError(e.T, err)
	var processes []Process
	for _, dir := range dirs {
		// A process that has just ended has neither.
		args, _ := os.ReadFile(filepath.Join(dir, "cmdline"))
		cgroups, _ := os.ReadFile(filepath.Join(dir, "cgroup"))
		if len(args) > 0 {
			vm, _ := devcluster.VMAt(dir)
			processes = append(processes, Process{filepath.Base(dir), strings.Split(strings.TrimSuffix(string(args), "\x00"), "\x00"), string(cgroups), vm})
		}
	}
	return processes
}

// IsQEMU reports whether the process is a VM's.
func (p Process) IsQEMU() bool { return strings.HasPrefix(filepath.Base(p.Args[0]), "qemu") }

// VMProcess returns the process ID of a pod's QEMU on its host, and nothing if there is none.
func (e *Env) VMProcess(pod *corev1.Pod) string {
	e.T.Helper()
	for _, process := range e.Processes(HostOf(pod)) {
		if process.VM.Pod != "" && process.VM.Pod == pod.UID {
			return process.PID
		}
	}
	return ""
}

// PoolNode returns a pool's Node.
func (e *Env) PoolNode(pool string) *corev1.Node {
	e.T.Helper()
	node, err := e.Kube.CoreV1().Nodes().Get(e.T.Context(), api.NodeName(pool), metav1.GetOptions{})
	require.NoError(e.T, err)
	return node
}

// WaitEmpty returns once a pool has no pods, so that those of earlier tests take no room.
func (e *Env) WaitEmpty(pool string) {
	e.T.Helper()
	e.Eventually("pool "+pool+" to be empty", func() error {
		pods, err := e.Kube.CoreV1().Pods("").List(e.T.Context(), metav1.ListOptions{FieldSelector: "spec.nodeName=" + api.NodeName(pool)})
		if err == nil && len(pods.Items) > 0 {
			return fmt.Errorf("it has %s/%s", pods.Items[0].Namespace, pods.Items[0].Name)
		}
		return err
	})
}

// TemporaryHost adds a host to a pool, and after the test removes it, its pods and its VMHost.
func (e *Env) TemporaryHost(pool string) string {
	e.T.Helper()
	host := e.Devcluster("host", "add", "--pool="+pool)
	e.RemoveHostAfter(host)
	return host
}

// RemoveHostAfter removes a host, its VMHost and the namespace's pods after the test.
func (e *Env) RemoveHostAfter(host string) {
	e.T.Cleanup(func() {
		e.Kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
		_ = Try(DevclusterCommand(e.Dir, "host", "remove", host)) // fails if the test has done it
		e.Kubectl("delete", "vmhost", host, "--ignore-not-found")
	})
}
