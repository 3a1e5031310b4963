//go:build integration

package daemon

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/devcluster"
)

// lookAround prints what a rehearsal could have left in a VM, and then a random number.
const lookAround = `hostname; cat /etc/hostname /etc/hosts /etc/resolv.conf; ip -o address | cut -d'\' -f1; ip route; ip neigh | cut -d' ' -f1-5
cut -d' ' -f2,3 /proc/mounts; ls -d /sys/fs/cgroup/*/ /sys/fs/ext4/vd*; modprobe=$(ip link add b type bridge && echo works); echo "modules: $modprobe"
echo "random: $(head -c 16 /dev/urandom | md5sum)"; `

func metric(t *testing.T, series string) float64 {
	match := regexp.MustCompile(`(?m)^` + regexp.QuoteMeta(series) + ` (.*)$`).FindStringSubmatch(get(t, "/metrics"))
	if match == nil {
		return 0
	}
	value, err := strconv.ParseFloat(match[1], 64)
	require.NoError(t, err)
	return value
}

// waitingVMs returns the process IDs of this host's warm VMs.
func (r *rig) waitingVMs() (pids []int) {
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	for _, descriptor := range descriptors {
		if path, _ := os.Readlink(descriptor); strings.HasPrefix(path, r.settings.StateDir) && strings.Contains(path, "disk.ext4") {
			dir := filepath.Dir(filepath.Dir(descriptor))
			if vm, _ := devcluster.VMAt(dir); vm.Waiting {
				pid, _ := strconv.Atoi(filepath.Base(dir))
				pids = append(pids, pid)
			}
		}
	}
	return slices.Compact(pids)
}

func (r *rig) awaitWarmVM() int {
	require.Eventually(r.t, func() bool { return metric(r.t, "vmpool_host_warm_vms") == 1 }, patience, glance)
	pids := r.waitingVMs()
	require.Len(r.t, pids, 1)
	return pids[0]
}

func (r *rig) end(pod *podv1.Pod) {
	pod.Stop = &podv1.Stop{GracePeriod: durationpb.New(0)}
	r.ensure(pod)
	r.awaitState(pod, hostv1.VMState_VM_STATE_GONE)
}

func warmVMsAreAsGoodAsNew(t *testing.T, r *rig, _ *podv1.Pod) {
	r.stop()
	assert.Empty(t, r.waitingVMs(), "the stock goes with hostd")
	r.start()
	look := func(number int) (pod *podv1.Pod, view, random string) {
		pod = r.pod(number, never, lookAround+idle)
		pod.Network.Address, pod.Containers[0].Security = "10.208.0.100", &podv1.Security{Privileged: true}
		r.ensure(pod)
		r.awaitLog(pod, 0, "random: ")
		text, err := r.log(pod, 0)
		require.NoError(t, err)
		view, random, _ = strings.Cut(text, "random: ")
		return pod, view, random
	}
	pod, coldView, coldRandom := look(4)
	assert.Contains(t, coldView, "modules: works")
	r.end(pod)

	warm := r.awaitWarmVM()
	pod, view, random := look(5)
	assert.Equal(t, warm, vmm(pod))
	assert.Equal(t, coldView, view)
	assert.NotEqual(t, coldRandom, random)
	assert.NotEqual(t, warm, r.awaitWarmVM())

	r.stop()
	r.start()
	code, err := r.exec(pod, "exit 7")
	require.NoError(t, err)
	assert.EqualValues(t, 7, code)
	assert.Equal(t, warm, vmm(pod), "a VM that has its pod outlives hostd")
	r.end(pod)
	assert.ErrorIs(t, syscall.Kill(warm, 0), syscall.ESRCH, "it is not used again")
}

func warmVMsMakeWay(t *testing.T, r *rig, _ *podv1.Pod) {
	first := r.pod(6, never, "true")
	r.ensure(first)
	r.awaitState(first, hostv1.VMState_VM_STATE_GONE)
	warm := r.awaitWarmVM()

	// All that the survivor leaves, and of another size by its disk.
	large := r.pod(7, never, "echo started; "+idle)
	large.Machine.DiskBytes, large.Machine.Charge.MemoryBytes = 2<<30, 1536<<20
	r.ensure(large)
	r.awaitLog(large, 0, "started\n")
	assert.ErrorIs(t, syscall.Kill(warm, 0), syscall.ESRCH)
	assert.Empty(t, r.waitingVMs())
	assert.EqualValues(t, 1, metric(t, `vmpool_host_warm_vms_discarded_total{cause="room"}`))
	r.end(large)
}
