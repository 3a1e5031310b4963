//go:build integration

package keeper

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/host/keeper/tether"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

const shortLease = 2 * time.Second

func TestMain(m *testing.M) {
	if len(os.Args) != 3 || os.Args[1] != Command {
		os.Exit(m.Run())
	}
	if err := Main(os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// host has a real keeper, and a process in place of a VM.
type host struct {
	*member
	hostd     *Supervisor
	stopHostd func()
	paused    atomic.Bool
	vm        int
	// stopped and stops are what has been seen of the VM.
	stopped bool
	stops   int
}

func newHost(m *member) *host {
	h := &host{member: m}
	h.startHostd()
	m.t.Cleanup(func() {
		h.stopHostd()
		cgroups, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", h.keeper()))
		assert.Contains(m.t, string(cgroups), "-keeper/"+cgroupName(h.hostd.mark))
		assert.NoError(m.t, Remove(context.Background(), h.hostd.Site))
		assert.False(m.t, Running(m.stateDir))
		assert.NoDirExists(m.t, h.hostd.dir.programs())
		assert.NoError(m.t, h.hostd.withCgroups(func(_ *confine.Node, cgroups *confine.Cgroups) error {
			for _, dir := range cgroups.Dirs(cgroupName(h.hostd.mark)) {
				assert.NoDirExists(m.t, dir)
			}
			return nil
		}))
	})
	h.await("a keeper", func() bool { return h.keeper() != 0 })
	return h
}

func (h *host) startHostd() {
	s, err := NewSupervisor(Config{
		Site: Site{StateDir: h.stateDir, CgroupParent: qemutest.CgroupParent}, Address: h.Address, SetPaused: h.paused.Store,
		Logger: slog.New(slog.NewTextHandler(h.t.Output(), nil)).With("host", h.Name), Registerer: prometheus.NewRegistry(),
	})
	require.NoError(h.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	h.hostd, h.stopHostd = s, func() { cancel(); running.Wait() }
}

func (h *host) keeper() int { return h.hostd.latest().Process.PID }

func (h *host) await(what string, condition func() bool) time.Duration {
	h.t.Helper()
	began := time.Now()
	for !condition() {
		require.Less(h.t, time.Since(began), time.Minute, "waiting for %s", what)
		time.Sleep(2 * time.Millisecond)
	}
	return time.Since(began).Round(time.Millisecond)
}

func (h *host) startVM() {
	vm := exec.Command("sleep", "600")
	vm.Dir, vm.SysProcAttr = "/", &syscall.SysProcAttr{
		Setsid: true, Credential: &syscall.Credential{Uid: confine.FirstUID, Gid: confine.FirstUID, Groups: []uint32{h.hostd.Mark()}},
	}
	require.NoError(h.t, vm.Start())
	h.t.Cleanup(func() { _ = vm.Process.Kill(); _ = vm.Wait() })
	h.vm = vm.Process.Pid
	require.NoError(h.t, h.hostd.Admit(h.t.Context(), h.vm))
}

// vmStopped misses no pause, however short: the kernel keeps the news for a parent.
func (h *host) vmStopped() bool {
	var status unix.WaitStatus
	if pid, _ := unix.Wait4(h.vm, &status, unix.WNOHANG|unix.WUNTRACED|unix.WCONTINUED, nil); pid == h.vm {
		if !h.stopped {
			h.stops++
		}
		h.stopped = status.Stopped()
	}
	return h.stopped
}

func (h *host) vmRuns() bool { return !h.vmStopped() && !h.paused.Load() }

func (h *host) give(sent *keeperv1.Terms) {
	ctx, cancel := context.WithTimeout(h.t.Context(), time.Minute)
	defer cancel()
	stream, err := h.leader().Renew(ctx, grpc.WaitForReady(true))
	require.NoError(h.t, err)
	for granted := false; ; granted = true {
		ask, err := stream.Recv()
		require.NoError(h.t, err)
		if granted && ask.Serial == sent.Serial && !ask.Paused {
			return
		}
		require.NoError(h.t, stream.Send(&keeperv1.Grant{Ask: ask.Number, Epoch: 1, Serial: sent.Serial, Terms: sent, Denials: &keeperv1.DenyRequest{}}))
	}
}

func (h *host) storedDeadline() time.Duration {
	_, r, err := load(h.hostd.dir, h.hostd.bootID)
	require.NoError(h.t, err)
	return r.Deadline.SinceBoot
}

// signalKeeper returns what reports that another keeper has taken its place.
func (h *host) signalKeeper(signal unix.Signal) (replaced func() bool) {
	old := h.keeper()
	require.NotZero(h.t, old)
	require.NoError(h.t, unix.Kill(old, signal))
	return func() bool { return h.keeper() != old && h.keeper() != 0 }
}

// fencedHost returns a host with a VM, and its only witness.
func fencedHost(t *testing.T, duration time.Duration) (h, w *host) {
	t.Parallel()
	ca := newAuthority(t)
	h, w = newHost(newMember(t, ca, "a")), newHost(newMember(t, ca, "w1"))
	w.give(offer(1, duration))
	h.startVM()
	h.give(offer(1, duration, w.witness))
	return h, w
}

func TestKeepersRenewAndPauseWithoutHostd(t *testing.T) {
	h, w := fencedHost(t, shortLease)
	h.stopHostd()
	w.stopHostd()
	granted := h.storedDeadline()
	h.await("the leader's grant to pass", func() bool { return tether.Now() > granted+shortLease/4 })
	assert.True(t, h.vmRuns())

	_, err := w.leader().Deny(t.Context(), &keeperv1.DenyRequest{Serials: map[string]uint64{h.Name: 1}})
	require.NoError(t, err)
	h.await("the pause", h.vmStopped)
	assert.GreaterOrEqual(t, tether.Now(), h.storedDeadline())
	require.NoError(t, unix.Kill(h.vm, unix.SIGCONT))
	h.await("the VM to be stopped again", h.vmStopped)

	h.startHostd()
	h.await("hostd to see the pause", h.paused.Load)
	brief, cancel := context.WithTimeout(t.Context(), pollInterval)
	defer cancel()
	assert.ErrorIs(t, h.hostd.Admit(brief, h.vm), context.DeadlineExceeded)
	assert.ErrorIs(t, h.hostd.Err(), errPaused)
	_, err = Describe(h.stateDir)
	assert.ErrorIs(t, err, errPaused)
	h.give(offer(2, shortLease, w.witness))
	h.await("the VM to run", h.vmRuns)
}

func TestTheKernelStopsVMsThatHaveNoKeeper(t *testing.T) {
	h, _ := fencedHost(t, shortLease)
	h.stopHostd()
	replaced := h.signalKeeper(unix.SIGSTOP)
	h.await("the pause under a frozen keeper", h.vmStopped)
	late := tether.Now() - h.storedDeadline()
	t.Logf("stopped %v after the stored deadline", late)
	assert.GreaterOrEqual(t, late, tether.Slack)
	h.startHostd()
	h.await("the VM to run", func() bool { return replaced() && h.vmRuns() })

	h.stopHostd()
	replaced = h.signalKeeper(unix.SIGKILL)
	t.Logf("stopped %v after its keeper was killed", h.await("the pause without a keeper", h.vmStopped))

	// No keeper can be had, so hostd holds the VM back.
	const newer = "vmpool-keeper 2 "
	good, err := os.ReadFile(h.hostd.dir.record(0))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(h.hostd.dir.record(0), []byte(newer), 0o600))
	require.NoError(t, unix.Kill(h.vm, unix.SIGCONT))
	h.startHostd()
	h.await("hostd to stop the VM and say why", func() bool { return h.vmStopped() && h.hostd.Err() != errPaused }) //nolint:errorlint // Any other is wanted.
	assert.ErrorIs(t, h.hostd.Err(), errNewer)
	untouched, err := os.ReadFile(h.hostd.dir.record(0))
	require.NoError(t, err)
	assert.Equal(t, newer, string(untouched))
	require.NoError(t, os.WriteFile(h.hostd.dir.record(0), good, 0o600))
	h.await("the VM to run", func() bool { return replaced() && h.vmRuns() })
}

func TestHostdReplacesItsKeeper(t *testing.T) {
	h, w := fencedHost(t, time.Minute)
	h.stopHostd()
	replaced := h.signalKeeper(0)
	h.Address = freeAddress(t)
	squatter, err := net.Listen("tcp", h.Address.String())
	require.NoError(t, err)
	h.startHostd()
	h.await("a keeper that finds its port taken", func() bool { return replaced() && h.hostd.Err() != nil })
	assert.ErrorContains(t, h.hostd.Err(), "keeper-port")
	require.NoError(t, squatter.Close())
	h.give(offer(2, time.Minute, w.witness))
	assert.True(t, h.vmRuns())
	assert.Zero(t, h.stops, "pauses in the handover")

	for _, signal := range []unix.Signal{unix.SIGKILL, unix.SIGSTOP} {
		replaced = h.signalKeeper(signal)
		t.Logf("%s: replaced in %v", unix.SignalName(signal), h.await("a new keeper", replaced))
		assert.False(t, h.vmStopped())
	}
	assert.Equal(t, 2, h.stops, "each successor has tied the VM")

	h.give(offer(3, time.Minute))
	h.await("a new keeper", h.signalKeeper(unix.SIGKILL))
	h.vmStopped()
	assert.Equal(t, 2, h.stops, "an unfenced VM outlives its keeper")

	h.hostd.SetRemoved(true)
	require.NoError(t, unix.Kill(h.vm, unix.SIGKILL))
	h.await("the keeper of a removed host to go", func() bool { return h.keeper() == 0 && !Running(h.stateDir) })
	h.hostd.SetRemoved(false)
	h.await("a keeper", func() bool { return h.keeper() != 0 })
}
