package check

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// A twist changes the sound story. It then breaks exactly these rules.
type twist struct {
	name   string
	change func(*story)
	breaks []Rule
}

func rules(violations []Violation) (broken []Rule) {
	for _, violation := range violations {
		if !slices.Contains(broken, violation.Rule) {
			broken = append(broken, violation.Rule)
		}
	}
	return broken
}

func try(t *testing.T, twists []twist) {
	for _, twist := range twists {
		t.Run(twist.name, func(t *testing.T) {
			s := newStory()
			twist.change(s)
			violations := All(s.told(span{}))
			assert.ElementsMatch(t, twist.breaks, rules(violations), "%v", violations)
		})
	}
}

func TestASoundHistoryPasses(t *testing.T) {
	report, sound := Report(newStory().told(span{}))
	assert.True(t, sound, report)
	assert.Contains(t, report, "1 cut, 1 hostd-kill, 1 leader-kill")
	assert.Contains(t, report, "from a host's silence to its pods failed: median 23.000s")
	assert.Contains(t, report, "from leader-kill to a new leader: median 5.000s")
}

func TestOneCopy(t *testing.T) {
	try(t, []twist{
		{"the source of a move runs on", func(s *story) { s.beats("roamer", "h2", 3, 2, 52.5, 53) }, []Rule{TwoCopies}},
		{"a wake loses what the pod did last", func(s *story) {
			s.editBeats("roamer", 90, settledAt, func(b *history.Beat) { b.Count -= 20 })
		}, []Rule{RolledBack}},
		{"a loss of power takes a flushed write", func(s *story) {
			s.fault(history.PowerLoss, "h2", 299.2, 299.8)
			s.reboot("roamer", 300, 1)
		}, []Rule{RolledBack}},
		{"a replacement starts early", func(s *story) { s.beats("new", "h4", 7, 4, 108, 125) }, []Rule{BesideItself}},
	})
}

func TestUndisturbed(t *testing.T) {
	pause := func(s *story) { s.silence("roamer", 300, 310) }
	during := func(kind history.Kind, machine string, then func(*story)) func(*story) {
		return func(s *story) {
			s.fault(kind, machine, 295, 305)
			s.Leaders = append(s.Leaders, history.Leader{At: sec(300), Holder: "c1_c"})
			then(s)
		}
	}
	end := func(edit func(*history.Pod)) func(*story) {
		return func(s *story) {
			s.silence("fork", 300, settledAt)
			s.Pods = slices.DeleteFunc(s.Pods, func(p history.Pod) bool { return p.UID == "fork" && p.Gone })
			s.change(301, "fork", edit)
			s.change(302, "fork", func(p *history.Pod) { p.Gone = true })
			s.host(settledAt-0.5, "h5", "Held", 0)
		}
	}
	try(t, []twist{
		{"a pause", pause, []Rule{Paused}},
		{"a pause while hostd is down", during(history.HostdKill, "h2", pause), []Rule{Paused}},
		{"a pause without controllers", during(history.ControllersDown, "", pause), []Rule{Paused}},
		{"a pause without the API server", during(history.APIDown, "", pause), []Rule{Paused}},
		{"a pause on a host that has lost only the leader", during(history.CutFromLeader, "h2", pause), []Rule{Paused}},
		{"a pause while another host is cut off", during(history.Cut, "h3", pause), []Rule{Paused}},
		{"a pause on a host that is cut off", during(history.Cut, "h2", pause), nil},
		{"a pause that outlasts the cut", during(history.Cut, "h2", func(s *story) { s.silence("roamer", 300, 350) }), []Rule{Paused}},
		{"a pause that outlasts the cut for want of a leader", during(history.Cut, "h2", func(s *story) {
			s.fault(history.ControllersDown, "", 304, 340)
			s.silence("roamer", 300, 350)
		}), nil},
		{"a pause without a leader and most witnesses", during(history.ControllersDown, "", func(s *story) {
			for _, host := range []string{"h3", "h4", "h5"} {
				s.fault(history.Cut, host, 296, 304)
			}
			pause(s)
		}), nil},
		{"a short stop", func(s *story) {
			s.Samples = append(s.Samples, history.Sample{At: sec(210), Host: "h1", VMs: []history.VM{{Pod: "steady", Stopped: true}}})
		}, []Rule{Paused}},
		{"a restart while hostd is down", during(history.HostdKill, "h2", func(s *story) { s.reboot("roamer", 300, 2) }), []Rule{Restarted}},
		{"a wake that boots afresh", func(s *story) {
			s.reboot("roamer", 90, 2)
			s.Settings.Least[history.FeatWake] = 0
		}, []Rule{Restarted}},
		{"a restart after a loss of power", during(history.PowerLoss, "h2", func(s *story) { pause(s); s.reboot("roamer", 311, 2) }), nil},
		{"a restart after another pod's QEMU is killed", func(s *story) {
			s.fault(history.QEMUKill, "h2", 299.2, 299.8).Pod = "steady"
			s.reboot("roamer", 300, 2)
		}, []Rule{Restarted}},
		{"a failure", end(func(p *history.Pod) { p.Phase, p.Disrupted = "Failed", true }), []Rule{Failed}},
		{"an eviction", end(func(p *history.Pod) { p.Deleting = true }), []Rule{Evicted}},
	})
}

func TestTraffic(t *testing.T) {
	lost := span{sec(210), sec(215)}
	assert.Equal(t, []Rule{NoDelivery}, rules(All(newStory().told(lost))), "hostd being down is no excuse")
	assert.Empty(t, All(newStory().told(span{sec(210), sec(211)})), "a datagram may be lost")

	s := newStory()
	s.fault(history.PacketLoss, "h1", 209, 216)
	assert.Empty(t, All(s.told(lost)))
}

func TestLeadership(t *testing.T) {
	late := func(s *story) { s.Leaders[1].At = sec(40) }
	try(t, []twist{
		{"a late successor", late, []Rule{NoSuccessor}},
		{"a successor that waits for the API server", func(s *story) { late(s); s.fault(history.APIFreeze, "", 22, 35) }, nil},
		{"a deposed leader writes", func(s *story) { s.write(27, "c1", "nodes/status") }, []Rule{StaleWrite}},
		{"it leads again first", func(s *story) { s.write(27, "c1", history.Election); s.write(28, "c1", "nodes/status") }, nil},
		{"a generation falls", func(s *story) { s.states("roamer", 90, 90, func(p *history.Pod) { p.Generation = 1 }) }, []Rule{Regressed}},
	})
}

func TestFencing(t *testing.T) {
	try(t, []twist{
		{"a silent host's pod stays Ready", func(s *story) { s.states("old", 108, 108, func(p *history.Pod) { p.Ready = true }) }, []Rule{StillReady}},
		{"it runs past the lease", func(s *story) { s.beats("old", "h3", 6, 3, 110, 115) }, []Rule{NotFenced}},
		{"it is never given up", func(s *story) { s.fault(history.PowerLoss, "h2", 270, 340); s.silence("roamer", 270, 345) }, []Rule{StillReady, NotGivenUp}},
		{"a lease expires early", func(s *story) { s.host(105, "h3", "Expired", 1) }, []Rule{GivenUpEarly}},
		{"it expires after a short cut", func(s *story) { s.fault(history.Cut, "h3", 300, 302); s.host(320, "h3", "Expired", 0) }, []Rule{GivenUpEarly}},
		{"a blind leader gives a host up", func(s *story) {
			s.fault(history.LeaderBlind, "c2", 270, 300)
			s.host(295, "h2", "Expired", 1)
		}, []Rule{GivenUpEarly}},
		{"a host is declared dead", func(s *story) { s.fault(history.DeclaredDead, "h3", 300, 302); s.host(301, "h3", "Expired", 0) }, nil},
		{"no DisruptionTarget", func(s *story) { s.states("old", 123, 124, func(p *history.Pod) { p.Disrupted = false }) }, []Rule{NotDisrupted, Idle}},
		{"a stale VM runs when its host returns", func(s *story) { s.beats("old", "h3", 6, 3, 191, 191) }, []Rule{RanAfterwards, BesideItself}},
	})
}

func TestKeeping(t *testing.T) {
	try(t, []twist{
		{"one VM too many", func(s *story) {
			s.Samples = append(s.Samples, history.Sample{At: sec(0.5), Host: "h1", VMs: slices.Repeat([]history.VM{{MemoryMiB: 256}}, 3)})
		}, []Rule{Overcommitted}},
		{"a finished pod boots again", func(s *story) {
			s.fault(history.PowerLoss, "h5", 15, 16)
			s.beats("job", "h5", 99, 99, 20, 23)
			s.editBeats("job", 20, 23, func(b *history.Beat) { b.Starts = 2 })
		}, []Rule{RanAgain}},
		{"a final phase changes", func(s *story) {
			s.change(15, "job", func(p *history.Pod) { p.Phase = "Running" })
			s.change(16, "job", func(p *history.Pod) { p.Phase = "Succeeded" })
		}, []Rule{RanAgain}},
		{"a snapshot goes with one host", func(s *story) { s.fault(history.HostLoss, "h3", 300, 330); s.loseSnapshot(330) }, []Rule{SnapshotLost}},
		{"a snapshot goes with two", func(s *story) {
			s.fault(history.HostLoss, "h3", 300, 330)
			s.fault(history.DamagedRecord, "h1", 320, 325).Detail = "snapshots/s-1 torn"
			s.loseSnapshot(330)
		}, nil},
		{"a sleeping pod's snapshot is lost", func(s *story) { s.change(80, "roamer", func(p *history.Pod) { p.Reason = "SnapshotLost" }) }, []Rule{SnapshotLost}},
		{"a fork boots afresh", func(s *story) { s.reboot("fork", 40, 1) }, []Rule{NotAFork}},
	})
}

func TestConvergence(t *testing.T) {
	last := func(edit func(*history.Pod)) func(*story) {
		return func(s *story) { s.change(settledAt-1, "roamer", edit) }
	}
	try(t, []twist{
		{"a pod stays not Ready", last(func(p *history.Pod) { p.Ready = false }), []Rule{Unconverged}},
		{"a move stays open", last(func(p *history.Pod) { p.MovingTo = "h3" }), []Rule{Unconverged}},
		{"a pod is not where its status says", last(func(p *history.Pod) { p.Address = "10.208.9.9" }), []Rule{Unconverged}},
		{"a host counts a pod that it lacks", func(s *story) { s.host(settledAt-0.5, "h3", "Held", 1) }, []Rule{Unconverged}},
		{"a snapshot lacks a copy", func(s *story) { s.Snapshots[1].Reason = "Degraded" }, []Rule{Unconverged}},
		{"a pod is never removed", func(s *story) { s.states("job", settledAt, emptiedAt, func(p *history.Pod) { p.Gone = false }) }, []Rule{Unconverged}},
		{"the run is cut short", func(s *story) { s.Censuses = nil }, []Rule{Unconverged}},
		{"a stale QEMU stays", func(s *story) { s.Samples = slices.Delete(s.Samples, 2, 3) }, []Rule{Leaked}},
		{"a tap stays", func(s *story) { s.emptied().Holds = map[string][]string{"taps": {"vmp0ad00001"}} }, []Rule{Leaked}},
		{"goroutines pile up", func(s *story) { s.emptied().Goroutines = 200 }, []Rule{Leaked}},
	})
}

func TestARunThatDoesLittleFails(t *testing.T) {
	for feat := range newStory().Settings.Least {
		s := newStory()
		s.Settings.Least[feat] *= 100
		assert.Equal(t, []Rule{Idle}, rules(All(s.told(span{}))), feat)
	}
	assert.Contains(t, rules(All(history.History{Settings: newStory().Settings})), Idle)
}

func TestAnAccountHasTheFaultsAndThePodsLife(t *testing.T) {
	s := newStory()
	s.beats("old", "h3", 6, 3, 110, 115)
	h := s.told(span{})
	violations := All(h)
	require.Len(t, violations, 1)
	account := Account(h, violations[0])
	for _, want := range []string{"pod member-0 (old) still ran 14.000s after", "fault: cut (h3)", "API: Failed", "beat 115 of start 1, from VM 6 on h3"} {
		assert.Contains(t, account, want)
	}
}
