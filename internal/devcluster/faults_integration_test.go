//go:build integration

package devcluster

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// arrivals sends datagrams from one machine to another, and counts those that arrive. It knows that all have
// had their chance when two more have gone out of band, to the hub and from it.
func (r rig) arrivals(from, to string, sent int) (arrived int) {
	r.t.Helper()
	listen := func(name, address string) (conn *net.UDPConn, at netip.AddrPort) {
		machine, err := r.Machine(r.t.Context(), name)
		require.NoError(r.t, err)
		if address != "" {
			machine.Address = netip.MustParseAddr(address)
		}
		require.NoError(r.t, r.InNetwork(r.t.Context(), name, func() (err error) {
			conn, err = net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(machine.Address, 0)))
			return err
		}))
		r.t.Cleanup(func() { _ = conn.Close() })
		require.NoError(r.t, conn.SetDeadline(time.Now().Add(patience)))
		return conn, conn.LocalAddr().(*net.UDPAddr).AddrPort()
	}
	send := func(conn *net.UDPConn, text string, to netip.AddrPort) {
		_, err := conn.WriteToUDPAddrPort([]byte(text), to)
		require.NoError(r.t, err)
	}
	receive := func(conn *net.UDPConn) string {
		text := make([]byte, 16)
		n, err := conn.Read(text)
		require.NoError(r.t, err)
		return string(text[:n])
	}
	sender, _ := listen(from, "")
	receiver, receiverAt := listen(to, "")
	relay, relayAt := listen(ControlPlane, OutOfBandAddress)
	for range sent {
		send(sender, "data", receiverAt)
	}
	send(sender, "end", relayAt)
	send(relay, receive(relay), receiverAt)
	for receive(receiver) != "end" {
		arrived++
	}
	return arrived
}

// dropped lists the directions in which no packet passes, such as "1>2", where the hub is 0.
func (r rig) dropped() string {
	r.t.Helper()
	machines, err := r.Machines(r.t.Context(), "")
	require.NoError(r.t, err)
	var directions []string
	for i, from := range machines {
		for j, to := range machines {
			if i != j && r.arrivals(from.Name, to.Name, 3) == 0 {
				directions = append(directions, strconv.Itoa(i)+">"+strconv.Itoa(j))
			}
		}
	}
	return strings.Join(directions, " ")
}

func TestPartitionsDropWhatTheyNameAndOverlap(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 3), t.Context()
	require.Empty(t, r.dropped())

	oneWay := r.must(r.Partition(ctx, Partition{From: []string{"host-1"}, To: []string{"host-2", ControlPlane}, OneWay: true}))
	assert.Equal(t, "1>0 1>2", r.dropped())
	island := r.must(r.Partition(ctx, Partition{From: []string{"host-1", "host-3"}}))
	assert.Equal(t, "0>1 0>3 1>0 1>2 2>1 2>3 3>0 3>2", r.dropped())
	r.heal(island, island)
	r.powerCycle("host-1")
	assert.Equal(t, "1>0 1>2", r.dropped())
	r.heal(oneWay)
	require.NoError(t, r.CutHost(ctx, "host-2"))
	assert.Equal(t, "0>2 1>2 2>0 2>1 2>3 3>2", r.dropped())

	r.must(r.Partition(ctx, Partition{From: []string{"host-1"}, To: []string{"host-3"}, LossPercent: 25}))
	arrived := 0
	for range 10 {
		arrived += r.arrivals("host-3", "host-1", 100)
	}
	assert.InDelta(t, 750, arrived, 100, "seven standard deviations")
	faults, err := r.Faults(ctx)
	require.NoError(t, err)
	assert.Equal(t, []FaultStatus{{ID: 3, Summary: "25% of the packets between host-1 and host-3 are dropped"}}, faults)

	require.NoError(t, r.HealAll(ctx))
	assert.Empty(t, r.dropped())
	assert.Equal(t, 100, r.arrivals("host-3", "host-1", 100))
}

func TestAHostComesBackUnderANewAddress(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 2), t.Context()
	r.must(r.Partition(ctx, Partition{From: []string{"host-1"}, To: []string{"host-2"}, OneWay: true}))
	_, err := r.ReaddressHost(ctx, "host-1")
	require.ErrorContains(t, err, "host-1 is on")

	require.NoError(t, r.KillHost(ctx, "host-1"))
	address, err := r.ReaddressHost(ctx, "host-1")
	require.NoError(t, err)
	require.NoError(t, r.PowerOnHost(ctx, "host-1"))

	assert.Equal(t, "172.30.0.4", address.String())
	assert.Equal(t, "--address=172.30.0.4", r.shell("host-1", "until [ -s /run/hostd-arg ]; do sleep 0.01; done; cat /run/hostd-arg"))
	assert.Equal(t, "1>2", r.dropped())
	next, err := r.claim(RoleHost)
	require.NoError(t, err)
	assert.Equal(t, "172.30.0.5", next.Address.Addr().String())
}

func TestAServiceStaysDownUntilItsLastFaultIsHealed(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 2), t.Context()
	first, second := r.must(r.KeepDown(ctx, ProgramHostd)), r.must(r.KeepDown(ctx, ProgramHostd, "host-1"))
	r.awaitRun(ProgramHostd, "host-1", isDown)
	r.awaitRun(ProgramHostd, "host-2", isDown)

	r.heal(first)
	r.powerCycle("host-1")
	run := r.awaitRun(ProgramHostd, "host-2", isOtherThan(Process{}))
	require.NoError(t, r.Kill(ctx, run, syscall.SIGKILL))
	run = r.awaitRun(ProgramHostd, "host-2", isOtherThan(run))
	assert.Zero(t, r.runOf(ProgramHostd, "host-1"), "though a restart has had time")
	r.heal(second)
	r.awaitRun(ProgramHostd, "host-1", isOtherThan(Process{}))

	r.must(r.CrashLoop(ctx, ProgramHostd, 500*time.Millisecond, "host-2"))
	for range 2 {
		run = r.awaitRun(ProgramHostd, "host-2", isOtherThan(run))
	}
	host, err := r.Machine(ctx, "host-2")
	require.NoError(t, err)
	assert.Zero(t, host.status.Runs["hostd"].Failures, "which would end every wait")
}

const podUID = "00000000-0000-4000-8000-000000000001"

// startVM starts what looks like a pod's QEMU, with its cgroups, and adds a line to /run/beats again and again.
func (r rig) startVM(host string) Process {
	r.t.Helper()
	r.shell(host, `cp /bin/bash /run/qemu; mkfifo /run/never
		setsid /run/qemu -c 'while :; do echo >>/run/beats; read -t 0.005 <>/run/never; done' -name guest=`+podUID+` >/dev/null 2>&1 &
		cd /sys/fs/cgroup; [ ! -d systemd ] || echo $! >systemd/cgroup.procs
		[ ! -d unified ] || cd unified; mkdir vm; echo $! >vm/cgroup.procs`)
	return r.awaitRun(ProgramQEMU, host, isOtherThan(Process{}))
}

func TestFreezingAVMLeavesItsKeepersWordAlone(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 2), t.Context()
	vm := r.startVM("host-1")
	r.startVM("host-2")
	require.Equal(t, Process{Machine: "host-1", Program: ProgramQEMU, PID: vm.PID, Pod: podUID}, vm)
	beats := func(host string) int64 {
		dir, err := r.Path(ctx, host, "/run")
		require.NoError(t, err)
		if info, err := os.Stat(filepath.Join(dir, "beats")); err == nil {
			return info.Size()
		}
		return 0
	}
	awaitBeats := func(host string) {
		start := beats(host)
		require.Eventually(t, func() bool { return beats(host) > start+10 }, patience, poll)
	}
	assertStill := func() {
		awaitBeats("host-2")
		before := beats("host-1")
		awaitBeats("host-2")
		assert.Equal(t, before, beats("host-1"))
	}

	first, second := r.must(r.Freeze(ctx, vm)), r.must(r.Freeze(ctx, vm))
	require.NoError(t, r.supervisor.Signal(ctx, vm.PID, syscall.SIGCONT))
	r.heal(first)
	assertStill()
	require.NoError(t, r.supervisor.Signal(ctx, vm.PID, syscall.SIGSTOP))
	r.heal(second)
	r.awaitRun(ProgramQEMU, "host-1", func(p Process) bool { return p.Stopped })
	assertStill()
	require.NoError(t, r.supervisor.Signal(ctx, vm.PID, syscall.SIGCONT))
	awaitBeats("host-1")

	third := r.must(r.Freeze(ctx, vm))
	require.NoError(t, r.Kill(ctx, vm, syscall.SIGKILL))
	r.awaitRun(ProgramQEMU, "host-1", isDown)
	r.heal(third, r.must(r.Freeze(ctx, vm)))
	assert.NoError(t, r.Kill(ctx, vm, syscall.SIGKILL))

	frozen := r.must(r.Freeze(ctx, r.runOf(ProgramHostd, "host-1")))
	r.awaitRun(ProgramHostd, "host-1", func(p Process) bool { return p.Stopped })
	r.heal(frozen)
	r.awaitRun(ProgramHostd, "host-1", func(p Process) bool { return !p.Stopped })
}

func TestWrongFaultsAreNamed(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, 1), t.Context()
	refusal := func(_ Fault, err error) error { return err }
	host := []string{"host-1"}
	for complaint, err := range map[string]error{
		"first side":                       refusal(r.Partition(ctx, Partition{To: host})),
		`no machine "host-9"`:              refusal(r.Partition(ctx, Partition{From: host, To: []string{"host-9"}})),
		"on both sides":                    refusal(r.Partition(ctx, Partition{From: host, To: host})),
		"cannot lose 101%":                 refusal(r.Partition(ctx, Partition{From: host, LossPercent: 101})),
		`no program "etcd"`:                refusal(r.KeepDown(ctx, "etcd")),
		"hostd starts keeper":              refusal(r.KeepDown(ctx, ProgramKeeper)),
		"no machine runs controller":       refusal(r.KeepDown(ctx, ProgramController)),
		"control-plane does not run hostd": refusal(r.KeepDown(ctx, ProgramHostd, ControlPlane)),
		"must be positive":                 refusal(r.CrashLoop(ctx, ProgramHostd, 0)),
		"not running":                      refusal(r.Freeze(ctx, Process{})),
	} {
		assert.ErrorContains(t, err, complaint)
	}
	faults, err := r.Faults(ctx)
	require.NoError(t, err)
	assert.Empty(t, faults)
}
