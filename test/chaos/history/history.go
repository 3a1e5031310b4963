// Package history is what a chaos run saw from outside the product, and the file that holds it.
package history

import (
	"net/netip"
	"time"

	"github.com/vmpool/vmpool/test/chaos/beat"
)

// Time counts from the start of a run. All machines of a dev cluster have one clock.
type Time = time.Duration

// A History lists each kind of record in the order of its arrival. An API object has a record for
// each change, with the time at which the watch showed it, which is never before it happened.
type History struct {
	Settings  Settings
	Faults    []Fault
	Orders    []Order
	Beats     []Beat
	Pods      []Pod
	Hosts     []Host
	Snapshots []Snapshot
	Leaders   []Leader
	Writes    []Write
	Samples   []Sample
	Censuses  []Census
}

// Settings are what the checkers need to know of a run.
type Settings struct {
	Seed  uint64    `json:"seed"`
	Start time.Time `json:"start"`
	// HostLease and LeaderLease are the pool's.
	HostLease   time.Duration `json:"hostLease"`
	LeaderLease time.Duration `json:"leaderLease"`
	// OfferedMiB is the memory that each host was told to offer.
	OfferedMiB int64 `json:"offeredMiB"`
	// Slack is added to every time limit, for a busy machine. It excuses no breach of safety.
	Slack time.Duration `json:"slack"`
	// Least is how often each thing must have happened for the run to count.
	Least map[Feat]int `json:"least"`
}

// A Feat is something that the history shows to have happened, and not only to have been asked for.
type Feat string

// The feats.
const (
	FeatFault       Feat = "faults"
	FeatStart       Feat = "pods started"
	FeatFinish      Feat = "pods run to completion"
	FeatDelete      Feat = "pods deleted"
	FeatReplacement Feat = "StatefulSet replacements"
	FeatMove        Feat = "moves"
	FeatWake        Feat = "wakes"
	FeatFork        Feat = "forks"
	FeatDrain       Feat = "drains"
	FeatGiveUp      Feat = "pods given up"
	FeatDelivery    Feat = "beats delivered"
)

// An Order is a request of the workload, recorded before it is sent.
type Order struct {
	At     Time   `json:"at"`
	Action Action `json:"action"`
	// Name is that of the pod, snapshot or host.
	Name string `json:"name"`
	// Pod is the UID of the pod that it is about, if that exists.
	Pod string `json:"pod,omitempty"`
}

// An Action is what an Order asks for.
type Action string

// The actions.
const (
	Create         Action = "create"
	RunOnce        Action = "run once"
	Delete         Action = "delete"
	Hibernate      Action = "hibernate"
	Wake           Action = "wake"
	Move           Action = "move"
	TakeSnapshot   Action = "snapshot"
	DeleteSnapshot Action = "delete snapshot"
	Fork           Action = "fork"
	Drain          Action = "drain"
	Undrain        Action = "undrain"
)

// A Beat is a datagram as it left a VM, with the kernel's time.
type Beat struct {
	At   Time   `json:"at"`
	Host string `json:"host"`
	// VM numbers the QEMU processes of the run.
	VM int `json:"vm"`
	// Pod is the UID on that QEMU's command line.
	Pod  string     `json:"pod"`
	From netip.Addr `json:"from"`
	To   netip.Addr `json:"to"`
	beat.Beat
}

// A Role is what a pod is for.
type Role string

// The roles.
const (
	// Server runs until it is deleted.
	Server Role = "server"
	// Member is a server of the StatefulSet.
	Member Role = "member"
	// Forked is a server that starts from a snapshot.
	Forked Role = "fork"
	// Once runs to completion under restartPolicy Never, and Retried under OnFailure.
	Once    Role = "once"
	Retried Role = "retried"
)

// Pod is a state of a pod in the API.
type Pod struct {
	At   Time   `json:"at"`
	UID  string `json:"uid"`
	Name string `json:"name"`
	Role Role   `json:"role"`
	// Origin is the VMSnapshot that a fork starts from.
	Origin     string `json:"origin,omitempty"`
	Address    string `json:"address,omitempty"`
	Host       string `json:"host,omitempty"`
	Generation uint64 `json:"generation,omitempty"`
	Phase      string `json:"phase"`
	Reason     string `json:"reason,omitempty"`
	Ready      bool   `json:"ready,omitempty"`
	Disrupted  bool   `json:"disrupted,omitempty"`
	// MovingTo is set while a move is under way.
	MovingTo   string `json:"movingTo,omitempty"`
	WantsSleep bool   `json:"wantsSleep,omitempty"`
	// Sleep is Saving, Hibernated or Waking, and Copies is how many hosts are said to hold the snapshot.
	Sleep    string `json:"sleep,omitempty"`
	Copies   int    `json:"copies,omitempty"`
	Deleting bool   `json:"deleting,omitempty"`
	Gone     bool   `json:"gone,omitempty"`
}

// Ended reports whether the pod has a final phase.
func (p Pod) Ended() bool { return p.Phase == "Succeeded" || p.Phase == "Failed" }

// Asleep reports whether the pod exists only as a snapshot.
func (p Pod) Asleep() bool { return p.Sleep == "Hibernated" }

// Host is a state of a VMHost.
type Host struct {
	At     Time   `json:"at"`
	Name   string `json:"name"`
	Ready  bool   `json:"ready,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Lease is its state, and Leased the reason of the condition of that name.
	Lease    string `json:"lease,omitempty"`
	Leased   string `json:"leased,omitempty"`
	Draining bool   `json:"draining,omitempty"`
	Drained  bool   `json:"drained,omitempty"`
	Pods     int64  `json:"pods,omitempty"`
	Gone     bool   `json:"gone,omitempty"`
}

// Snapshot is a state of a VMSnapshot.
type Snapshot struct {
	At     Time   `json:"at"`
	Name   string `json:"name"`
	Pod    string `json:"pod"`
	Ready  bool   `json:"ready,omitempty"`
	Reason string `json:"reason,omitempty"`
	Copies int    `json:"copies,omitempty"`
	Gone   bool   `json:"gone,omitempty"`
}

// Leader is a state of the controllers' Lease.
type Leader struct {
	At Time `json:"at"`
	// Holder names one process of a replica, and is empty if none leads.
	Holder string `json:"holder,omitempty"`
}

// A Write is one that the API server took from a controller, by its audit log.
type Write struct {
	// At is when it was received, and Done when it was answered.
	At      Time   `json:"at"`
	Done    Time   `json:"done"`
	Replica string `json:"replica"`
	// Resource is such as "pods/status", or Election.
	Resource string `json:"resource"`
	Name     string `json:"name"`
}

// Election is the Resource of a write to the controllers' Lease.
const Election = "election"

// A Sample lists the pods' QEMU processes that a host had at one moment. There is one for each change.
type Sample struct {
	At   Time   `json:"at"`
	Host string `json:"host"`
	VMs  []VM   `json:"vms,omitempty"`
}

// A VM is a QEMU process.
type VM struct {
	Pod       string `json:"pod"`
	MemoryMiB int64  `json:"memoryMiB"`
	// Stopped is true after SIGSTOP, which is how a keeper pauses it.
	Stopped bool `json:"stopped,omitempty"`
}

// A Stage is a point of a run at which the pool should be at rest.
type Stage string

// The stages.
const (
	// Fresh is before the first pod.
	Fresh Stage = "fresh"
	// Settled is after the last fault has healed.
	Settled Stage = "settled"
	// Emptied is after every pod and snapshot has been deleted.
	Emptied Stage = "emptied"
)

// A Census is what the machines had at a Stage.
type Census struct {
	At       Time      `json:"at"`
	Stage    Stage     `json:"stage"`
	Machines []Machine `json:"machines"`
}

// Machine is the part of a Census for one host or controller.
type Machine struct {
	Name string `json:"name"`
	// Program is "hostd", "leader" or "standby".
	Program    string `json:"program"`
	Goroutines int    `json:"goroutines"`
	// Holds lists what exists for the sake of pods and snapshots, by kind, such as "taps".
	Holds map[string][]string `json:"holds,omitempty"`
	// Error says why the machine could not be counted.
	Error string `json:"error,omitempty"`
}
