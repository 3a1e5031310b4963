package harness

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/internal/devcluster"
)

// Patience is how long a test waits for a condition or a command. Emulated guests on a busy machine are slow.
const Patience = 4 * time.Minute

// An Env is one test's view of a cluster. Its methods fail the test on any error, except those named Try.
type Env struct {
	*devcluster.Cluster
	T *testing.T
	// Namespace is the test's own, and kubectl's default. It is deleted after the test.
	Namespace string
}

func newEnv(t *testing.T, cluster *devcluster.Cluster) *Env {
	t.Helper()
	e := &Env{Cluster: cluster, T: t}
	e.Namespace = e.NewNamespace(nil)
	t.Cleanup(func() {
		if t.Failed() {
			e.dump()
		}
	})
	return e
}

// For returns the same namespace for a subtest.
func (e *Env) For(t *testing.T) *Env { return &Env{Cluster: e.Cluster, T: t, Namespace: e.Namespace} }

// In returns a view of another namespace.
func (e *Env) In(namespace string) *Env {
	return &Env{Cluster: e.Cluster, T: e.T, Namespace: namespace}
}

// NewNamespace makes a namespace that is ready for pods, and deletes it after the test.
func (e *Env) NewNamespace(labels map[string]string) string {
	e.T.Helper()
	ctx, core := context.Background(), e.Kube.CoreV1()
	namespace, err := core.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "e2e-", Labels: labels}}, metav1.CreateOptions{})
	require.NoError(e.T, err)
	e.T.Cleanup(func() {
		// Both fail if the test has ended its cluster. The pods go first, as their namespace takes seconds to start on them.
		_ = core.Namespaces().Delete(ctx, namespace.Name, metav1.DeleteOptions{})
		_ = core.Pods(namespace.Name).DeleteCollection(ctx, metav1.DeleteOptions{GracePeriodSeconds: new(int64(1))}, metav1.ListOptions{})
	})
	e.Eventually("the namespace's account and CA", func() error {
		_, noAccount := core.ServiceAccounts(namespace.Name).Get(ctx, "default", metav1.GetOptions{})
		_, noCA := core.ConfigMaps(namespace.Name).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
		return errors.Join(noAccount, noCA)
	})
	return namespace.Name
}

// Eventually calls check until it returns nil, and fails the test with its last error after Patience.
func (e *Env) Eventually(what string, check func() error) {
	e.T.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 25 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			e.T.Fatalf("gave up waiting for %s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

// A Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	// Err is nil if ExitCode is 0. Its text has the command line and Stderr.
	Err      error
	ExitCode int
}

// Try runs a command, and kills it after twice Patience.
func Try(cmd *exec.Cmd) Result {
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &stdout, &stderr, time.Second
	err := cmd.Start()
	if err == nil {
		defer time.AfterFunc(2*Patience, func() { _ = cmd.Process.Kill() }).Stop()
		err = cmd.Wait()
	}
	if err != nil {
		err = fmt.Errorf("%s %s: %w\n%s", filepath.Base(cmd.Path), strings.Join(cmd.Args[1:], " "), err, &stderr)
	}
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), Err: err, ExitCode: cmd.ProcessState.ExitCode()}
}

// Must runs a command that has to succeed, and returns its output without the last newline.
func (e *Env) Must(cmd *exec.Cmd) string {
	e.T.Helper()
	result := Try(cmd)
	require.NoError(e.T, result.Err, result.Stdout)
	return strings.TrimSuffix(result.Stdout, "\n")
}

func (e *Env) clientCommand(program string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(e.Dir.Clients(), program), args...)
	cmd.Env = append(os.Environ(), e.Dir.ClientEnv()...)
	return cmd
}

// KubectlCommand returns a run of kubectl in the test's namespace. A later --namespace wins.
func (e *Env) KubectlCommand(args ...string) *exec.Cmd {
	return e.clientCommand("kubectl", append([]string{"--namespace=" + e.Namespace}, args...)...)
}

// Kubectl runs kubectl and returns its output.
func (e *Env) Kubectl(args ...string) string {
	e.T.Helper()
	return e.Must(e.KubectlCommand(args...))
}

// TryKubectl runs kubectl.
func (e *Env) TryKubectl(args ...string) Result { return Try(e.KubectlCommand(args...)) }

// Apply gives manifests to `kubectl apply`.
func (e *Env) Apply(manifests string) {
	e.T.Helper()
	cmd := e.KubectlCommand("apply", "--filename=-")
	cmd.Stdin = strings.NewReader(manifests)
	e.Must(cmd)
}

// HelmCommand returns a run of helm in the namespace of the releases.
func (e *Env) HelmCommand(args ...string) *exec.Cmd {
	return e.clientCommand("helm", append([]string{"--namespace=" + devcluster.Namespace}, args...)...)
}

// Helm runs helm and returns its output.
func (e *Env) Helm(args ...string) string {
	e.T.Helper()
	return e.Must(e.HelmCommand(args...))
}

// Devcluster runs bin/devcluster and returns its output.
func (e *Env) Devcluster(args ...string) string {
	e.T.Helper()
	return e.Must(DevclusterCommand(e.Dir, args...))
}

// CommandOn returns a run of a command on one of the cluster's machines. Killing it kills the command.
func (e *Env) CommandOn(machine string, args ...string) *exec.Cmd {
	return DevclusterCommand(e.Dir, append([]string{"exec", machine}, args...)...)
}

// On runs a command on one of the cluster's machines and returns its output.
func (e *Env) On(machine string, args ...string) string {
	e.T.Helper()
	return e.Must(e.CommandOn(machine, args...))
}

// Hosts returns the names of all a pool's hosts, having added some if there were fewer than atLeast.
// Added hosts stay for later tests.
func (e *Env) Hosts(pool string, atLeast int) []string {
	e.T.Helper()
	machines, err := e.Machines(e.T.Context(), devcluster.RoleHost)
	require.NoError(e.T, err)
	var hosts []string
	for _, machine := range machines {
		if machine.Pool == pool {
			hosts = append(hosts, machine.Name)
		}
	}
	for len(hosts) < atLeast {
		hosts = append(hosts, e.Devcluster("host", "add", "--pool="+pool))
	}
	return hosts
}

// dump logs what helps to understand a failure.
func (e *Env) dump() {
	for _, args := range [][]string{
		{"get", "nodes,vmhosts", "--output=wide"},
		{"get", "pods", "--all-namespaces", "--output=wide"},
		{"get", "pods", `--output=jsonpath={range .items[*]}{.metadata.name}: {.status}{"\n"}{end}`},
		{"events"},
		{"logs", "--namespace=" + devcluster.Namespace, "--selector=app.kubernetes.io/name=vmpool", "--prefix", "--tail=30", "--ignore-errors"},
	} {
		result := e.TryKubectl(append(args, "--request-timeout=20s")...)
		e.T.Logf("kubectl %s\n%s%s", strings.Join(args, " "), result.Stdout, result.Stderr)
	}
	e.T.Log(serviceLogs(e.Dir))
}

// serviceLogs returns the ends of the logs of vmpool's own programs.
func serviceLogs(dir devcluster.Dir) string {
	var logs strings.Builder
	entries, _ := os.ReadDir(dir.Logs())
	for _, entry := range entries {
		if name := entry.Name(); strings.HasSuffix(name, ".pool.log") || strings.HasSuffix(name, ".hostd.log") || name == "supervisor.log" {
			fmt.Fprintf(&logs, "--- %s\n%s\n", name, devcluster.Tail(filepath.Join(dir.Logs(), name), 30))
		}
	}
	return logs.String()
}
