package pods

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

// movingHost begins and cancels moves as it is told. Only a test hands a pod over.
type movingHost struct{ savingHost }

func (h movingHost) EnsurePod(ctx context.Context, request *hostv1.EnsurePodRequest) (*hostv1.EnsurePodResponse, error) {
	h.Change(func(s *pooltest.HostState) {
		switch report, to := s.Pods[request.GetPod().GetUid()], request.GetMoveTo(); {
		case request.GetIncoming() != nil && report.GetGeneration() < request.GetGeneration() && s.OnEnsure == nil:
			report = pooltest.RunningReport(request.GetPod(), request.GetGeneration())
			report.VmState, s.Pods[report.GetUid()] = hostv1.VMState_VM_STATE_INCOMING, report
		case request.GetIncoming() == nil && report.GetVmState() == hostv1.VMState_VM_STATE_INCOMING:
			report.VmState = hostv1.VMState_VM_STATE_RUNNING
		case to.GetGeneration() > report.GetMove().GetGeneration():
			report.Move = &hostv1.MoveReport{Generation: to.GetGeneration(), Target: to.GetTarget().GetHost(), Step: hostv1.MoveReport_STEP_COPYING}
		case to == nil && sending(report):
			report.Move.Step, report.Move.Failure = hostv1.MoveReport_STEP_FAILED, "cancelled"
		}
	})
	return h.savingHost.EnsurePod(ctx, request)
}

// Watch gives the host labels, which come with its info.
func (h movingHost) Watch(request *hostv1.WatchRequest, stream hostv1.Host_WatchServer) error {
	return h.Host.Watch(request, withInfo{stream})
}

type withInfo struct{ hostv1.Host_WatchServer }

func (w withInfo) Send(message *hostv1.WatchResponse) error {
	if message.GetInventoryComplete() && message.GetInfo() == nil {
		message.Info = &hostv1.HostInfo{}
	}
	return w.Host_WatchServer.Send(message)
}

func onHost(name string) func(*corev1.Pod) {
	return annotated(api.AnnotationHostSelector, corev1.LabelHostname+"="+name)
}

// startMove runs the pod "p" on a, and takes its move to b as far as copying.
func startMove(t *testing.T) (f *fixture, uid string) {
	f = newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	uid = f.create("p", onHost("a"))
	f.awaitRunning("p")
	f.edit("p", onHost("b"))
	f.awaitCopying(uid, "a")
	return f, uid
}

func (f *fixture) awaitCopying(uid, from string) {
	f.Helper()
	f.eventually("the source to copy", func() bool { return sending(f.hosts[from].State().Pods[uid]) })
}

func (f *fixture) handOver(uid, from string) {
	f.hosts[from].Change(func(s *pooltest.HostState) {
		s.Pods[uid].VmState, s.Pods[uid].Move.Step = hostv1.VMState_VM_STATE_HANDED_OVER, hostv1.MoveReport_STEP_HANDED_OVER
	})
}

func (f *fixture) resumeOn(uid, host string) {
	f.hosts[host].Change(func(s *pooltest.HostState) { s.Pods[uid].VmState = hostv1.VMState_VM_STATE_RUNNING })
}

func (f *fixture) awaitMoveReason(name, reason string) (pod *corev1.Pod) {
	f.Helper()
	f.eventually(name+" to be "+reason, func() bool {
		pod = f.get(name)
		condition := placement.MovingConditionOf(pod)
		return condition != nil && condition.Reason == reason
	})
	return pod
}

func (f *fixture) awaitOnlyOn(uid, host string) {
	f.Helper()
	f.eventually("the pod to run on "+host+" alone", func() bool {
		for name, other := range f.hosts {
			if report := other.State().Pods[uid]; name == host && report.GetVmState() != hostv1.VMState_VM_STATE_RUNNING || name != host && report != nil {
				return false
			}
		}
		return true
	})
}

func TestAMovedPodKeepsItsAddressAndStaysReady(t *testing.T) {
	f, uid := startMove(t)
	before := f.awaitRunning("p")
	assert.Equal(t, "a", before.Host)
	assert.Equal(t, "a", f.lastOrder("b").GetIncoming().GetSource().GetPeers()[0].GetHost())
	assert.Equal(t, moves.Moving, f.reconciler.Moves.Status(types.UID(uid)).State)
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error { assert.Fail(t, "the source needs no other order"); return nil }
	})

	f.handOver(uid, "a")
	f.resumeOn(uid, "b")
	assert.True(t, isReady(&f.awaitMoveReason("p", placement.ReasonMoved).Status))
	assert.Equal(t, placement.Placement{Host: "b", Generation: 2, Address: before.Address}, f.awaitRunning("p"))
	f.awaitOnlyOn(uid, "b")
	assert.Contains(t, f.hosts["b"].State().Routes.GetPeers()[1].GetPrefixes(), before.Address.String()+"/32")
	assert.Empty(t, f.reconciler.Ledger.PodsOn("a"))
	assert.Empty(t, f.reconciler.Moves.Count())
	f.terminate("p")
	f.awaitNothingHeld()
}

func TestANewLeaderProvesAHandoverToATargetInDoubt(t *testing.T) {
	f, uid := startMove(t)
	f.resign()
	f.handOver(uid, "a")
	f.lead().awaitOnlyOn(uid, "b")
	assert.Equal(t, "b", f.awaitRunning("p").Host)
}

func TestATargetInDoubtWaitsForASilentSource(t *testing.T) {
	f, uid := startMove(t)
	f.setDown("a", true)
	f.eventually("the move to free its turn", func() bool { return f.reconciler.Moves.Status(types.UID(uid)).Stalled })
	f.resign()
	f.lead()
	f.hibernate("p", "maybe")
	f.awaitEvent(reasonInvalidAnnotation)
	assert.False(t, slices.ContainsFunc(f.hosts["b"].State().Ensured, func(order *hostv1.EnsurePodRequest) bool { return order.GetIncoming() == nil }))

	// The target's own word is proof too.
	f.resumeOn(uid, "b")
	f.awaitMoveReason("p", placement.ReasonMoved)
}

func TestAFailedMoveUsesUpItsGenerationAndIsTriedAgain(t *testing.T) {
	f, uid := startMove(t)
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.Pods[uid].Move.Step, s.Pods[uid].Move.Failure = hostv1.MoveReport_STEP_FAILED, "the link broke"
	})
	assert.Contains(t, f.awaitEvent(placement.ReasonMoveFailed), "the link broke")
	f.eventually("another try", func() bool { return f.hosts["b"].State().Pods[uid].GetGeneration() == 3 })
	assert.Contains(t, f.hosts["b"].State().Removed, uid)
	assert.Equal(t, 1, f.reconciler.Moves.Status(types.UID(uid)).Failures)
	assert.True(t, isReady(&f.get("p").Status))
}

func TestAMoveIsCancelled(t *testing.T) {
	t.Run("when it is no longer needed", func(t *testing.T) {
		f, uid := startMove(t)
		f.edit("p", onHost("a"))
		f.awaitMoveReason("p", placement.ReasonMoveCancelled)
		f.awaitOnlyOn(uid, "a")
		f.eventually("the target's room to be free", func() bool { return len(f.reconciler.Ledger.PodsOn("b")) == 0 })

		// The next placement comes after the move's.
		f.hibernate("p", "true")
		f.awaitSleepReason("p", string(placement.Asleep))
		f.hibernate("p", "false")
		f.awaitSleepReason("p", placement.ReasonAwake)
		assert.EqualValues(t, 3, f.awaitRunning("p").Generation)
	})
	t.Run("when the target falls silent", func(t *testing.T) {
		f, uid := startMove(t)
		f.setDown("b", true)
		assert.Contains(t, f.awaitEvent(placement.ReasonMoveFailed), "host b does not answer")
		f.edit("p", onHost("a"))
		f.setDown("b", false)
		f.awaitOnlyOn(uid, "a")
	})
	t.Run("when the pod is deleted", func(t *testing.T) {
		f, _ := startMove(t)
		f.terminate("p")
		f.awaitNothingHeld()
		assert.Empty(t, f.hosts["b"].State().Pods)
		assert.Empty(t, f.reconciler.Moves.Count())
	})
	t.Run("when the pod is deleted by force", func(t *testing.T) {
		f, _ := startMove(t)
		f.forceDelete("p")
		f.awaitNothingHeld()
		assert.Empty(t, f.hosts["b"].State().Pods)
		assert.Empty(t, f.reconciler.Ledger.PodsOn("b"))
	})
}

func TestARefusedMoveGoesToAnotherHost(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5, "c": 5, "d": 5}).lead()
	uid := f.create("p")
	require.Equal(t, "a", f.awaitRunning("p").Host)
	for _, full := range []string{"b", "c"} {
		f.hosts[full].Change(func(s *pooltest.HostState) {
			s.OnEnsure = func(*hostv1.EnsurePodRequest) error {
				return pooltest.Refuse(&hostv1.Refusal{Reason: hostv1.Refusal_REASON_NO_DISK, Message: "the disk is full"})
			}
		})
	}
	f.reconciler.Moves.Ask(types.UID(uid), moves.Request{Cause: moves.Drain, From: "a"})
	assert.Contains(t, f.awaitEvent(placement.ReasonMoveFailed), "the disk is full")
	f.awaitCopying(uid, "a")
	assert.Equal(t, "d", f.lastOrder("a").GetMoveTo().GetTarget().GetHost())
}

func TestASourceThatFailsDoesNotRepeatTheOffer(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	f.create("p", onHost("a"))
	f.awaitRunning("p")
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error { return errors.New("the disk is full") }
	})
	f.edit("p", onHost("b"))
	f.eventually("several tries", func() bool { return len(f.hosts["a"].State().Ensured) > 4 })
	assert.Len(t, f.hosts["b"].State().Ensured, 1)
}

func TestAMoveWithoutATargetSaysWhyAndWaitsForRoom(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 0}).lead()
	uid := f.create("p")
	f.awaitRunning("p")
	f.reconciler.Moves.Ask(types.UID(uid), moves.Request{Cause: moves.Drain, From: "a"})
	f.eventually("the reason", func() bool { return f.reconciler.Moves.Status(types.UID(uid)).Why == "0/1 hosts: 1 has too many pods" })
	f.hosts["b"].Change(func(s *pooltest.HostState) { s.Room = 1 })
	f.awaitCopying(uid, "a")
}

func TestAVMThatSeesAnotherProcessorThanItsHostsNewOnesHasNoTarget(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	uid := f.create("p")
	f.awaitRunning("p")
	f.hosts["a"].Change(func(s *pooltest.HostState) { s.Pods[uid].Platform = &snapshotv1.Platform{CpuModel: "older"} })
	f.eventually("the report", func() bool { return f.reconciler.Ledger.Pod(types.UID(uid), "a").Platform.CPUModel != "" })
	f.reconciler.Moves.Ask(types.UID(uid), moves.Request{Cause: moves.Drain, From: "a"})
	f.eventually("the reason", func() bool { return f.reconciler.Moves.Status(types.UID(uid)).State == moves.NoTarget })
	assert.Contains(t, f.reconciler.Moves.Status(types.UID(uid)).Why, "another CPU model")
}

func TestHibernationWaitsForAMove(t *testing.T) {
	f, uid := startMove(t)
	f.hibernate("p", "true")
	f.handOver(uid, "a")
	f.awaitSleepReason("p", string(placement.Asleep))
	assert.False(t, slices.ContainsFunc(f.hosts["a"].State().Ensured, func(order *hostv1.EnsurePodRequest) bool { return order.GetSuspend() != nil }))
}

func TestTheNextStepOfAMove(t *testing.T) {
	type edit = func(*situation)
	source := func(step hostv1.MoveReport_Step) edit {
		return func(s *situation) { s.report.Move = &hostv1.MoveReport{Generation: 2, Step: step} }
	}
	target := func(state hostv1.VMState) edit {
		return func(s *situation) { s.move.targetReport = &hostv1.PodReport{Generation: 2, VmState: state} }
	}
	sourceLink := func(link ledger.Link) edit { return func(s *situation) { s.link, s.report = link, nil } }
	targetLink := func(link ledger.Link) edit {
		return func(s *situation) { s.move.targetLink, s.move.targetReport = link, nil }
	}
	unrecorded := func(state hostv1.VMState, generation uint64) edit {
		return func(s *situation) { s.move, s.report.VmState, s.report.Generation = moveView{}, state, generation }
	}
	var (
		copying       = source(hostv1.MoveReport_STEP_COPYING)
		sourceGivenUp = func(s *situation) { s.lease.GivenUp = true }
		targetGivenUp = func(s *situation) { s.move.targetLease.GivenUp = true }
		inherited     = func(s *situation) { s.move.recorded = false }
		stopped       = func(s *situation) { s.move.stop, s.move.stopped = "why", true }
	)
	for name, test := range map[string]struct {
		edits []edit
		want  step
	}{
		"recorded":                       {[]edit{targetLink(ledger.Known)}, followMove},
		"inherited, not begun":           {[]edit{inherited}, adoptMove},
		"inherited, begun":               {[]edit{inherited, copying}, followMove},
		"an earlier move failed":         {[]edit{source(hostv1.MoveReport_STEP_FAILED), func(s *situation) { s.move.Generation = 3 }}, followMove},
		"failed":                         {[]edit{source(hostv1.MoveReport_STEP_FAILED)}, dropMove},
		"handed over":                    {[]edit{source(hostv1.MoveReport_STEP_HANDED_OVER)}, switchHost},
		"handed over to a silent target": {[]edit{source(hostv1.MoveReport_STEP_HANDED_OVER), targetLink(ledger.Unreachable)}, switchHost},
		"cancelled too late":             {[]edit{stopped, source(hostv1.MoveReport_STEP_HANDED_OVER)}, switchHost},
		"cancelled, outcome open":        {[]edit{stopped, source(hostv1.MoveReport_STEP_COPYING)}, cancelMove},
		"cancelled before it began":      {[]edit{stopped}, dropMove},
		"the target lost it":             {[]edit{copying, targetLink(ledger.Known)}, cancelMove},
		"the target is removed":          {[]edit{copying, targetLink(ledger.Absent)}, cancelMove},
		"the target is yet to answer":    {[]edit{copying, targetLink(ledger.Awaited), func(s *situation) { s.settling = true }}, await},
		"the source is silent":           {[]edit{sourceLink(ledger.Unreachable)}, await},
		"only the target knows":          {[]edit{sourceLink(ledger.Unreachable), target(hostv1.VMState_VM_STATE_DOWN)}, switchHost},
		"the source is removed":          {[]edit{sourceLink(ledger.Absent)}, breakMove},
		"removed, and the target silent": {[]edit{sourceLink(ledger.Absent), targetLink(ledger.Unreachable)}, await},

		"source given up":                         {[]edit{sourceLink(ledger.Unreachable), sourceGivenUp}, breakMove},
		"source given up, target runs":            {[]edit{sourceLink(ledger.Unreachable), sourceGivenUp, target(hostv1.VMState_VM_STATE_RUNNING)}, switchHost},
		"source given up, target silent":          {[]edit{sourceLink(ledger.Unreachable), sourceGivenUp, targetLink(ledger.Unreachable)}, await},
		"source given up and back, handed over":   {[]edit{source(hostv1.MoveReport_STEP_HANDED_OVER), sourceGivenUp}, switchHost},
		"source given up and back, target silent": {[]edit{copying, sourceGivenUp, targetLink(ledger.Unreachable)}, cancelMove},
		"target given up":                         {[]edit{copying, targetGivenUp}, cancelMove},
		"target given up, source silent":          {[]edit{sourceLink(ledger.Unreachable), targetLink(ledger.Unreachable), targetGivenUp}, await},
		"both given up":                           {[]edit{sourceLink(ledger.Unreachable), sourceGivenUp, targetLink(ledger.Unreachable), targetGivenUp}, breakMove},

		"placed on a target in doubt":       {[]edit{unrecorded(hostv1.VMState_VM_STATE_INCOMING, 1)}, prove},
		"stale, and the pod is coming back": {[]edit{unrecorded(hostv1.VMState_VM_STATE_INCOMING, 3)}, await},
		"stale, and the pod has left":       {[]edit{unrecorded(hostv1.VMState_VM_STATE_HANDED_OVER, 1)}, await},
	} {
		s := situation{
			pod: &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodRunning}}, placed: placement.Placement{Host: "a", Generation: 1},
			link: ledger.Known, report: pooltest.RunningReport(&podv1.Pod{}, 1), now: time.Now(),
			move: moveView{Move: placement.Move{From: "a", To: "b", Generation: 2}, targetLink: ledger.Known},
		}
		s.move.recorded = true
		target(hostv1.VMState_VM_STATE_INCOMING)(&s)
		for _, edit := range test.edits {
			edit(&s)
		}
		assert.Equal(t, test.want, decide(s), name)
	}
}
