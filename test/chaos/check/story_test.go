package check

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/beat"
	"github.com/vmpool/vmpool/test/chaos/history"
)

// A story is a made-up history, with times in seconds.
type story struct{ history.History }

func sec(seconds float64) history.Time { return history.Time(seconds * float64(time.Second)) }

const (
	settledAt = 400
	emptiedAt = 420
)

var addresses = map[string]string{
	"steady": "10.208.0.1", "roamer": "10.208.1.1", "old": "10.208.2.1", "new": "10.208.3.1", "job": "10.208.4.1", "fork": "10.208.4.2",
}

// newStory tells of a run that keeps every promise:
//
//	steady  runs on h1 throughout, and is saved at 30 as "snap", from which fork starts at 40
//	roamer  starts on h2, moves to h4 at 50, sleeps from 70 to 90, and wakes on h2
//	old     is member-0 on h3, which is cut off from 100 to 190; new replaces it on h4
//	job     runs once on h5, from 10 to 13
//
// The leader is killed at 20, and hostd on h1 is down from 200 to 260.
func newStory() *story {
	s := &story{}
	s.Settings = history.Settings{HostLease: sec(10), LeaderLease: sec(5), Slack: sec(8), OfferedMiB: 700, Least: map[history.Feat]int{
		history.FeatFault: 3, history.FeatStart: 6, history.FeatFinish: 1, history.FeatReplacement: 1, history.FeatMove: 1,
		history.FeatWake: 1, history.FeatFork: 1, history.FeatGiveUp: 1, history.FeatDelivery: 100,
	}}
	for name, pods := range map[string]int64{"h1": 1, "h2": 1, "h3": 0, "h4": 1, "h5": 1} {
		s.host(0, name, "Held", 0)
		s.host(settledAt-1, name, "Held", pods)
		s.host(emptiedAt-1, name, "Held", 0)
	}

	s.start(1, "steady", "steady", history.Server, "h1")
	s.beats("steady", "h1", 1, 1, 1, settledAt)
	s.Snapshots = []history.Snapshot{
		{At: sec(30), Name: "snap", Pod: "steady"}, {At: sec(32), Name: "snap", Pod: "steady", Ready: true, Reason: "Ready", Copies: 2},
		{At: sec(settledAt + 1), Name: "snap", Pod: "steady", Gone: true},
	}
	s.start(40, "fork", "fork", history.Forked, "h5")
	s.Pods[len(s.Pods)-1].Origin = "snap"
	s.beats("fork", "h5", 2, 1, 40, settledAt)

	s.start(1, "roamer", "roamer", history.Server, "h2")
	s.beats("roamer", "h2", 3, 2, 1, 50)
	s.change(48, "roamer", func(p *history.Pod) { p.MovingTo = "h4" })
	s.change(51, "roamer", func(p *history.Pod) { p.MovingTo, p.Host, p.Generation = "", "h4", 2 })
	s.beats("roamer", "h4", 4, 2, 51, 70)
	s.change(71, "roamer", func(p *history.Pod) { p.Sleep, p.Copies, p.Host, p.Ready = "Hibernated", 2, "", false })
	s.change(90, "roamer", func(p *history.Pod) { p.Sleep, p.Copies, p.Host, p.Ready, p.Generation = "", 0, "h2", true, 3 })
	s.beats("roamer", "h2", 5, 2, 90, settledAt)

	s.start(1, "old", "member-0", history.Member, "h3")
	s.beats("old", "h3", 6, 3, 1, 109)
	s.fault(history.Cut, "h3", 100, 190)
	s.change(108, "old", func(p *history.Pod) { p.Ready = false })
	s.host(122, "h3", "Expired", 1)
	s.change(123, "old", func(p *history.Pod) { p.Phase, p.Disrupted = "Failed", true })
	s.change(124, "old", func(p *history.Pod) { p.Gone = true })
	s.host(195, "h3", "Held", 0)
	s.start(126, "new", "member-0", history.Member, "h4")
	s.beats("new", "h4", 7, 4, 126, settledAt)

	s.start(10, "job", "job", history.Once, "h5")
	s.beats("job", "h5", 8, 5, 10, 13)
	s.Beats[len(s.Beats)-1].Last = true
	s.change(14, "job", func(p *history.Pod) { p.Phase, p.Ready = "Succeeded", false })

	s.fault(history.LeaderKill, "c1", 20, 21)
	s.Leaders = []history.Leader{{Holder: "c1_a"}, {At: sec(25), Holder: "c2_b"}}
	s.write(19, "c1", history.Election)
	s.write(19.5, "c1", "pods/status")
	s.write(25, "c2", history.Election)
	s.write(26, "c2", "pods/status")
	s.fault(history.HostdKill, "h1", 200, 260)

	s.Samples = []history.Sample{
		{At: sec(1), Host: "h1", VMs: []history.VM{{Pod: "steady", MemoryMiB: 256}}},
		{At: sec(110), Host: "h3", VMs: []history.VM{{Pod: "old", MemoryMiB: 256, Stopped: true}}},
		{At: sec(192), Host: "h3"}, {At: sec(settledAt + 5), Host: "h1"},
	}
	for _, uid := range []string{"steady", "roamer", "new", "job", "fork"} {
		s.Orders = append(s.Orders, history.Order{At: sec(settledAt + 1), Action: history.Delete, Pod: uid})
		s.change(settledAt+5, uid, func(p *history.Pod) { p.Gone = true })
	}
	for stage, at := range map[history.Stage]float64{history.Fresh: 0, history.Settled: settledAt, history.Emptied: emptiedAt} {
		s.Censuses = append(s.Censuses, history.Census{At: sec(at), Stage: stage, Machines: []history.Machine{{Name: "h1", Program: "hostd", Goroutines: 50}}})
	}
	return s
}

// told puts the records in order, and has steady hear all that is sent to it, but for what is lost.
func (s *story) told(lost span) history.History {
	slices.SortStableFunc(s.Pods, func(a, b history.Pod) int { return cmp.Compare(a.At, b.At) })
	slices.SortStableFunc(s.Hosts, func(a, b history.Host) int { return cmp.Compare(a.At, b.At) })
	slices.SortStableFunc(s.Samples, func(a, b history.Sample) int { return cmp.Compare(a.At, b.At) })
	slices.SortStableFunc(s.Snapshots, func(a, b history.Snapshot) int { return cmp.Compare(a.At, b.At) })
	slices.SortStableFunc(s.Beats, func(a, b history.Beat) int { return cmp.Compare(a.At, b.At) })
	var heard []beat.ID
	for i, sent := range s.Beats {
		if sent.Pod == "steady" {
			s.Beats[i].Heard, heard = heard, nil
		} else if !lost.overlaps(moment(sent.At)) {
			heard = append(heard, beat.ID{From: sent.From, Count: sent.Count})
		}
	}
	return s.History
}

func (s *story) host(at float64, name, lease string, pods int64) {
	s.Hosts = append(s.Hosts, history.Host{At: sec(at), Name: name, Ready: lease == "Held", Lease: lease, Leased: "Witnessed", Pods: pods})
}

func (s *story) start(at float64, uid, name string, role history.Role, host string) {
	s.Pods = append(s.Pods, history.Pod{
		At: sec(at), UID: uid, Name: name, Role: role, Address: addresses[uid], Host: host, Generation: 1, Phase: "Running", Ready: true,
	})
}

// change adds a state to a pod, made from the one before.
func (s *story) change(at float64, uid string, edit func(*history.Pod)) {
	var state history.Pod
	for _, earlier := range s.Pods {
		if earlier.UID == uid && state.At <= earlier.At && earlier.At < sec(at) {
			state = earlier
		}
	}
	state.At = sec(at)
	edit(&state)
	s.Pods = append(s.Pods, state)
}

// states edits those that a pod has in a time.
func (s *story) states(uid string, from, to float64, edit func(*history.Pod)) {
	for i, state := range s.Pods {
		if state.UID == uid && sec(from) <= state.At && state.At <= sec(to) {
			edit(&s.Pods[i])
		}
	}
}

// beats adds one a second, counted by the second, and sent to steady.
func (s *story) beats(uid, host string, vm int, run uint64, from, to float64) {
	for at := from; at <= to; at++ {
		sent := history.Beat{
			At: sec(at), Host: host, VM: vm, Pod: uid, From: netip.MustParseAddr(addresses[uid]),
			Beat: beat.Beat{Run: run, Count: uint64(at), Starts: 1},
		}
		if uid != "steady" {
			sent.To = netip.MustParseAddr(addresses["steady"])
		}
		s.Beats = append(s.Beats, sent)
	}
}

func (s *story) editBeats(uid string, from, to float64, edit func(*history.Beat)) {
	for i, sent := range s.Beats {
		if sent.Pod == uid && sec(from) <= sent.At && sent.At <= sec(to) {
			edit(&s.Beats[i])
		}
	}
}

func (s *story) silence(uid string, from, to float64) {
	s.Beats = slices.DeleteFunc(s.Beats, func(b history.Beat) bool { return b.Pod == uid && sec(from) <= b.At && b.At <= sec(to) })
}

// reboot gives a pod a new VM and process.
func (s *story) reboot(uid string, at float64, starts uint32) {
	s.editBeats(uid, at, settledAt, func(b *history.Beat) { b.VM, b.Run, b.Starts = 99, 99, starts })
}

func (s *story) fault(kind history.Kind, machine string, from, to float64) *history.Fault {
	s.Faults = append(s.Faults, history.Fault{
		ID: len(s.Faults) + 1, Kind: kind, Machines: []string{machine}, From: sec(from), Began: sec(from), Healing: sec(to), To: sec(to),
	})
	return &s.Faults[len(s.Faults)-1]
}

func (s *story) write(at float64, replica, resource string) {
	s.Writes = append(s.Writes, history.Write{At: sec(at), Done: sec(at + 0.01), Replica: replica, Resource: resource})
}

func (s *story) emptied() *history.Machine {
	return &s.Censuses[slices.IndexFunc(s.Censuses, func(c history.Census) bool { return c.Stage == history.Emptied })].Machines[0]
}

func (s *story) loseSnapshot(at float64) {
	s.Snapshots = append(s.Snapshots, history.Snapshot{At: sec(at), Name: "snap", Pod: "steady", Reason: "Lost"})
}
