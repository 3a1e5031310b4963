package history

import (
	"fmt"
	"math"
	"strings"
	"time"
)

// Never is later than any time of a run, and safe to add to.
const Never Time = math.MaxInt64 / 4

// A Fault was in force for certain from Began until Healing, and at most from From until To.
type Fault struct {
	ID   int  `json:"id"`
	Kind Kind `json:"kind"`
	// Machines are those that it was aimed at, and Pod the UID of the pod, if it was aimed at one.
	Machines []string `json:"machines,omitempty"`
	Pod      string   `json:"pod,omitempty"`
	Detail   string   `json:"detail,omitempty"`

	From    Time `json:"from"`
	Began   Time `json:"began"`
	Healing Time `json:"healing"`
	To      Time `json:"to"`
}

func (f Fault) String() string {
	target := strings.Join(strings.Fields(strings.Join(f.Machines, " ")+" "+f.Pod+" "+f.Detail), " ")
	end := "the end"
	if f.To != Never {
		end = Stamp(f.To)
	}
	return fmt.Sprintf("%s (%s) from %s to %s", f.Kind, target, Stamp(f.From), end)
}

// Stamp formats a time.
func Stamp(t Time) string { return fmt.Sprintf("%.3fs", t.Round(time.Millisecond).Seconds()) }

// A Kind is a kind of fault. docs/chaos.md describes them.
type Kind string

// The kinds.
const (
	LeaderStop      Kind = "leader-stop"
	LeaderKill      Kind = "leader-kill"
	LeaderFreeze    Kind = "leader-freeze"
	LeaderCut       Kind = "leader-cut"
	LeaderBlind     Kind = "leader-blind"
	ControllersDown Kind = "controllers-down"
	APIFreeze       Kind = "api-freeze"
	APIDown         Kind = "api-down"
	NodeDelete      Kind = "node-delete"
	LeaseDelete     Kind = "lease-delete"

	HostdStop      Kind = "hostd-stop"
	HostdKill      Kind = "hostd-kill"
	HostdFreeze    Kind = "hostd-freeze"
	HostdCrashLoop Kind = "hostd-crash-loop"
	KeeperKill     Kind = "keeper-kill"
	KeeperFreeze   Kind = "keeper-freeze"
	QEMUKill       Kind = "qemu-kill"
	QEMUFreeze     Kind = "qemu-freeze"
	FullDisk       Kind = "full-disk"
	DamagedRecord  Kind = "damaged-record"
	DamagedLease   Kind = "damaged-lease"

	PowerLoss    Kind = "power-loss"
	NewAddress   Kind = "new-address"
	DeclaredDead Kind = "declared-dead"
	HostLoss     Kind = "host-loss"

	Cut             Kind = "cut"
	CutWithoutHostd Kind = "cut-without-hostd"
	CutOutbound     Kind = "cut-outbound"
	CutInbound      Kind = "cut-inbound"
	CutFromLeader   Kind = "cut-from-leader"
	PacketLoss      Kind = "packet-loss"

	// Stall is not injected: the whole machine, with the recorder, did not run.
	Stall Kind = "stall"
)

// An Effect is something that a kind of fault may do. It says what the fault excuses.
type Effect uint

// The effects.
const (
	// Leaderless leaves the pool without a leader that can act.
	Leaderless Effect = 1 << iota
	// Unwatched hides the API's changes from the history until it is over.
	Unwatched
	// Hinders keeps a host from carrying out orders. It is no reason for a VM to pause.
	Hinders
	// Unkeeps leaves a host without its keeper, so that its VMs stand still until hostd has started another.
	Unkeeps
	// Silences may keep a host from both the leader and its witnesses.
	Silences
	// Isolates certainly does.
	Isolates
	// Crashes ends the VMs of a host, or that of the fault's pod.
	Crashes
	// Freezes holds the VM of the fault's pod still.
	Freezes
	// Destroys may take a host's copies of snapshots, or the record of the fault's pod.
	Destroys
)

const (
	cutOff     = Hinders | Silences | Isolates
	poweredOff = cutOff | Crashes
)

var effects = map[Kind]Effect{
	LeaderStop: Leaderless, LeaderKill: Leaderless, LeaderFreeze: Leaderless, LeaderCut: Leaderless, LeaderBlind: Leaderless,
	ControllersDown: Leaderless, NodeDelete: Leaderless, LeaseDelete: Leaderless,
	APIFreeze: Leaderless | Unwatched, APIDown: Leaderless | Unwatched, Stall: Leaderless | Unwatched,

	HostdStop: Hinders, HostdKill: Hinders, HostdFreeze: Hinders, HostdCrashLoop: Hinders,
	KeeperKill: Hinders | Unkeeps, KeeperFreeze: Hinders | Unkeeps, DamagedLease: Hinders | Unkeeps,
	FullDisk: Hinders, CutFromLeader: Hinders, DamagedRecord: Hinders | Destroys,
	QEMUKill: Crashes, QEMUFreeze: Freezes,

	PowerLoss: poweredOff, NewAddress: poweredOff, DeclaredDead: poweredOff, HostLoss: poweredOff | Destroys,
	Cut: cutOff, CutWithoutHostd: cutOff, CutOutbound: cutOff, CutInbound: cutOff, PacketLoss: Hinders | Silences,
}

// Has reports whether the kind has any of the effects.
func (k Kind) Has(effect Effect) bool { return effects[k]&effect != 0 }
