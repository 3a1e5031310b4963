//go:build integration

package devcluster

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

const patience, poll = time.Minute, 10 * time.Millisecond

func TestMain(m *testing.M) {
	Main()
	os.Exit(m.Run())
}

// A rig is a cluster without Kubernetes, whose hosts have disks of their own and sleep in the place of hostd.
type rig struct {
	*Cluster
	t *testing.T
}

func newRig(t *testing.T, hosts int) rig {
	dir := Dir(t.TempDir())
	cgroup, err := sandbox.NewCgroup(fmt.Sprint("vmpool-faults-test-", os.Getpid(), "-", t.Name()))
	require.NoError(t, err)
	current := &state{Version: stateVersion, Cgroup: cgroup, Made: map[Role]int{RoleControlPlane: 1}}
	require.NoError(t, dir.save(current))
	t.Cleanup(func() { assert.NoError(t, Down(dir)) })
	require.NoError(t, writeCertificates(dir))
	require.NoError(t, supervisor.Spawn(string(dir), supervisorName, string(dir)))
	client, err := supervisor.Dial(string(dir))
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	r := rig{&Cluster{Dir: dir, state: current, supervisor: client, progress: io.Discard}, t}
	for range hosts {
		host, err := r.claim(RoleHost)
		require.NoError(t, err)
		_, err = giveDisk(&host, "64Mi")
		require.NoError(t, err)
		host.OwnBootID = true
		host.Services = []supervisor.Service{{
			Name: "hostd", Env: r.baseEnv(),
			Args: []string{"sh", "-c", `echo "$1" >/run/hostd-arg; exec sleep infinity`, "sh", "--address=" + host.Address.Addr().String()},
		}}
		require.NoError(t, client.Add(t.Context(), host))
	}
	return r
}

func (r rig) shell(machine, script string) string {
	r.t.Helper()
	var output strings.Builder
	err := r.Run(r.t.Context(), machine, func(cmd *exec.Cmd) { cmd.Stdout, cmd.Stderr = &output, &output }, "sh", "-ec", script)
	require.NoError(r.t, err, &output)
	return strings.TrimSpace(output.String())
}

func (r rig) must(fault Fault, err error) Fault {
	r.t.Helper()
	require.NoError(r.t, err)
	return fault
}

func (r rig) heal(faults ...Fault) {
	r.t.Helper()
	require.NoError(r.t, r.Heal(r.t.Context(), faults...))
}

func (r rig) powerCycle(host string) {
	r.t.Helper()
	require.NoError(r.t, r.KillHost(r.t.Context(), host))
	require.NoError(r.t, r.PowerOnHost(r.t.Context(), host))
}

// runOf returns the one run of a program on a machine, which is zero if there is none.
func (r rig) runOf(program Program, machine string) Process {
	r.t.Helper()
	processes, err := r.Processes(r.t.Context(), program, machine)
	require.NoError(r.t, err)
	require.LessOrEqual(r.t, len(processes), 1)
	return append(processes, Process{})[0]
}

func (r rig) awaitRun(program Program, machine string, wanted func(Process) bool) Process {
	r.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(poll) {
		process := r.runOf(program, machine)
		if wanted(process) {
			return process
		}
		require.True(r.t, time.Now().Before(deadline), "%s on %s stays %+v", program, machine, process)
	}
}

func isDown(p Process) bool { return p.PID == 0 }

func isOtherThan(old Process) func(Process) bool {
	return func(p Process) bool { return p.PID != 0 && p.PID != old.PID }
}
