//go:build integration

package daemon

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/doctor"
	"github.com/vmpool/vmpool/internal/host/records"
)

const (
	always = podv1.RestartPolicy_RESTART_POLICY_ALWAYS
	never  = podv1.RestartPolicy_RESTART_POLICY_NEVER
	idle   = "trap 'exit 0' TERM; sleep inf & wait"
)

// The steps share one host, since its template costs a boot.
func TestAHostOnRealVMs(t *testing.T) {
	if !isolated(t) {
		return
	}
	r := newRig(t)
	survivor := r.pod(1, always, "echo >> /data/starts; sync; echo start $(wc -l < /data/starts); "+idle)
	r.ensure(survivor)
	for _, step := range []func(*testing.T, *rig, *podv1.Pod){
		restartsKeepVMsAndLogs, lostVMsComeBack, frozenVMsAreKilled, warmVMsAreAsGoodAsNew, warmVMsMakeWay, healthAndDoctor, cleanupEndsEverything,
	} {
		step(t, r, survivor)
	}
}

func restartsKeepVMsAndLogs(t *testing.T, r *rig, survivor *podv1.Pod) {
	counter := r.pod(2, never, "seq 5000; until [ -e /data/go ]; do sleep 0.2; done; seq 5001 20000; exit 3")
	r.ensure(counter)
	r.awaitLog(survivor, 0, "start 1\n")
	r.awaitLog(counter, 0, "\n5000\n")
	before := vmm(survivor)
	code, err := r.exec(counter, "touch /data/go")
	require.NoError(t, err)
	require.Zero(t, code)
	for range 3 {
		r.stop()
		r.start()
	}

	report := r.awaitState(counter, hostv1.VMState_VM_STATE_GONE)
	assert.EqualValues(t, 3, report.Status.Containers[0].GetTerminated().GetExitCode())
	var want strings.Builder
	for i := range 20000 {
		fmt.Fprintln(&want, i+1)
	}
	got, err := r.log(counter, 0)
	require.NoError(t, err)
	assert.True(t, want.String() == got, "the log has %d bytes, and should have %d", len(got), want.Len())
	rotated, _ := filepath.Glob(filepath.Join(r.settings.Logs.Dir, "*pod-2*/main/0.log.*"))
	assert.NotEmpty(t, rotated)
	assert.Zero(t, vmm(counter))
	assert.Equal(t, before, vmm(survivor))
}

func lostVMsComeBack(t *testing.T, r *rig, survivor *podv1.Pod) {
	r.signal(survivor, syscall.SIGKILL)
	r.awaitLog(survivor, 1, "start 2\n")

	r.stop()
	r.signal(survivor, syscall.SIGKILL)
	require.Eventually(t, func() bool { return vmm(survivor) == 0 }, patience, glance)
	r.start()
	report := r.awaitState(survivor, hostv1.VMState_VM_STATE_DOWN)
	assert.Equal(t, "ContainerStatusUnknown", report.Status.Containers[0].GetTerminated().GetReason())
	r.ensure(survivor)
	r.awaitLog(survivor, 2, "start 3\n")

	// The container may be gone before the exec can answer. Its restart waits for a pull.
	_, _ = r.exec(survivor, "until grep -q '^SigCgt:.*4...$' /proc/1/status; do sleep 0.1; done; kill 1")
	r.awaitLog(survivor, 3, "start 4\n")
}

func frozenVMsAreKilled(t *testing.T, r *rig, _ *podv1.Pod) {
	frozen := r.pod(3, always, "echo started; "+idle)
	r.ensure(frozen)
	r.awaitLog(frozen, 0, "started\n")
	r.signal(frozen, syscall.SIGSTOP)
	frozen.Stop = &podv1.Stop{GracePeriod: durationpb.New(time.Second)}
	r.ensure(frozen)
	assert.Equal(t, podv1.Phase_PHASE_FAILED, r.awaitState(frozen, hostv1.VMState_VM_STATE_GONE).Status.Phase)
	assert.Zero(t, vmm(frozen))
}

func get(t *testing.T, path string) string {
	response, err := http.Get("http://127.0.0.1:9811" + path)
	require.NoError(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return fmt.Sprint(response.StatusCode, " ", string(body))
}

func healthAndDoctor(t *testing.T, r *rig, survivor *podv1.Pod) {
	assert.Equal(t, "200 ok\n", get(t, "/healthz"))
	assert.Equal(t, "503 the host has yet to join its pool\n", get(t, "/readyz"))
	metrics := get(t, "/metrics")
	for _, name := range []string{"cpu_seconds_total", "memory_bytes", "disk_bytes"} {
		assert.Regexp(t, fmt.Sprintf(`vmpool_vm_%s\{.*uid="%s"\} [0-9.]*[1-9]`, name, survivor.Uid), metrics)
	}
	assert.Contains(t, metrics, "vmpool_vm_network_receive_bytes_total{")
	require.Eventually(t, func() bool {
		usage, err := r.client.ReadUsage(t.Context(), &hostv1.ReadUsageRequest{})
		return err == nil && usage.Pods[survivor.Uid].GetTotal().GetCpuNanoseconds() > 0
	}, patience, glance)

	var findings strings.Builder
	assert.ErrorContains(t, doctor.Run(t.Context(), r.settings, &findings), "failed: controllers")
	assert.Regexp(t, `virtualisation +a guest boots`, findings.String())
	code, err := r.exec(survivor, "exit 7")
	require.NoError(t, err)
	assert.EqualValues(t, 7, code, "the doctor disturbs no VM")
}

func cleanupEndsEverything(t *testing.T, r *rig, survivor *podv1.Pod) {
	require.ErrorIs(t, Cleanup(t.Context(), r.settings, r.logger), records.ErrLocked)
	r.stop()
	require.NotZero(t, vmm(survivor))
	require.NoError(t, Cleanup(t.Context(), r.settings, r.logger))
	assert.Zero(t, vmm(survivor))
	devices, err := net.Interfaces()
	require.NoError(t, err)
	for _, device := range devices {
		assert.NotContains(t, device.Name, "vmp")
	}
	tables, err := new(nftables.Conn).ListTables()
	require.NoError(t, err)
	assert.Empty(t, tables)
	disks, _ := filepath.Glob(vmDir(r.settings.StateDir, "*"))
	assert.Empty(t, disks)

	r.start()
	r.ensure(survivor)
	r.awaitState(survivor, hostv1.VMState_VM_STATE_GONE)
	r.awaitLog(survivor, 3, "start 4\n")
	assert.Zero(t, vmm(survivor))
}
