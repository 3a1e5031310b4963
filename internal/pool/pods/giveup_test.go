package pods

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

var (
	renewedLease = ledger.Lease{Open: true, Renewed: true}
	silentLease  = ledger.Lease{Silent: true}
	expiredLease = ledger.Lease{Silent: true, GivenUp: true}
	deadLease    = ledger.Lease{Silent: true, GivenUp: true, Dead: true}
)

func (f *fixture) cutOff(host string, lease ledger.Lease) {
	f.setDown(host, true)
	f.reconciler.Ledger.SetLease(host, lease)
}

func (f *fixture) awaitReady(name string, ready bool) {
	f.Helper()
	f.eventually("the readiness of "+name, func() bool { return isReady(&f.get(name).Status) == ready })
}

func (f *fixture) awaitDisrupted(name, reason string) {
	f.Helper()
	status := f.awaitPhase(name, corev1.PodFailed).Status
	assert.Equal(f, reason, status.Reason)
	assert.True(f, slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget }))
}

// awaitPass returns once the reconciler has looked at the pod as things are now.
func (f *fixture) awaitPass(name, token string) {
	f.Helper()
	f.hibernate(name, token)
	f.awaitEvent(`"` + token + `"`)
}

func markNotReady(pod *corev1.Pod) {
	for i := range pod.Status.Conditions {
		if pod.Status.Conditions[i].Type == corev1.PodReady {
			pod.Status.Conditions[i].Status = corev1.ConditionFalse
		}
	}
}

func TestOnlyASilentHostsPodsAreNotReady(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.create("p")
	f.awaitRunning("p")
	writes := f.statusWrites()
	f.cutOff("a", renewedLease)
	f.awaitPass("p", "first")
	f.resign()
	f.lead().awaitPass("p", "second")
	assert.Equal(t, writes, f.statusWrites(), "neither hostd's absence nor a new leader changes the pod")

	f.reconciler.Ledger.SetLease("a", renewedLease)
	f.edit("p", markNotReady)
	f.awaitReady("p", true)

	f.reconciler.Ledger.SetLease("a", silentLease)
	f.awaitReady("p", false)
	assert.Contains(t, f.awaitEvent(podstatus.ReasonUnreachable), "Host a is silent")

	// The machine may have restarted, which only hostd can tell.
	f.reconciler.Ledger.SetLease("a", renewedLease)
	f.awaitPass("p", "third")
	assert.False(t, isReady(&f.get("p").Status))
	f.setDown("a", false)
	f.awaitReady("p", true)
}

func TestAHostThatIsGivenUpLosesEveryPodAndVM(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 9}).lead()
	host := f.hosts["a"]
	for _, name := range []string{"running", "stopping", "forced", "orphan"} {
		f.create(name)
		f.awaitRunning(name)
	}
	f.resign()
	f.forceDelete("orphan")
	f.lead()
	host.Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error { return errors.New("no answer") }
	})
	f.create("unconfirmed")
	f.eventually("the placement", func() bool { return f.get("unconfirmed").Status.PodIP != "" })
	f.setDown("a", true)
	f.terminate("stopping")
	f.forceDelete("forced")

	f.reconciler.Ledger.SetLease("a", expiredLease)
	f.awaitDisrupted("running", reasonHostLost)
	f.awaitDisrupted("unconfirmed", reasonHostLost)
	f.eventually("the host to have no pod", func() bool { return f.get("stopping") == nil && f.reconciler.Ledger.Host("a").Placed == 0 })
	held, _, _ := f.reconciler.Ledger.Addresses()
	assert.Equal(t, 4, held, "a stale VM keeps its address")

	orders := len(host.State().Ensured)
	f.setDown("a", false)
	f.eventually("the host to be empty", func() bool { return f.reconciler.Ledger.Host("a").Empty() })
	assert.Empty(t, host.State().Pods)
	assert.Len(t, host.State().Ensured, orders)
}

func TestADeadHostThatAnswersLosesItsVMFirst(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	uid := f.create("p")
	f.awaitRunning("p")
	f.reconciler.Ledger.SetLease("a", deadLease)
	f.eventually("the pod to fail", func() bool {
		failed := f.get("p").Status.Phase == corev1.PodFailed
		assert.False(t, failed && f.hosts["a"].State().Pods[uid] != nil)
		return failed
	})
	f.awaitDisrupted("p", reasonHostDead)
}

func TestAPodThatFinishedOnAHostThatIsGivenUpKeepsItsOutcome(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	uid := f.create("p")
	f.awaitRunning("p")
	s := situation{pod: f.get("p"), placed: placement.Placement{Host: "a", Generation: 1}, link: ledger.Known, lease: expiredLease}
	s.report = f.hosts["a"].State().Pods[uid]
	pooltest.Succeed(s.report)
	assert.Equal(t, finish, decide(s))
}

func TestAWakeGoesElsewhereOnlyIfThePodHasNotBeenReleased(t *testing.T) {
	wake := func(t *testing.T, slow func(*storeState)) (f *fixture, uid, host string) {
		f = newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
		uid, ran := f.putToSleep("p")
		f.store.change(slow)
		f.hibernate("p", "false")
		f.eventually("the restore to begin", func() bool { return f.hosts[ran.Host].State().Pods[uid] != nil })
		return f, uid, ran.Host
	}
	t.Run("held", func(t *testing.T) {
		f, uid, host := wake(t, func(s *storeState) { s.slowRestore = true })
		assert.True(t, f.lastOrder(host).GetRestore().GetHold())
		f.store.change(func(s *storeState) { s.slowRestore = false })
		f.cutOff(host, silentLease)
		f.awaitSleepReason("p", placement.ReasonAwake)
		f.setDown(host, false)
		f.awaitOnlyOn(uid, "b")
	})
	t.Run("released", func(t *testing.T) {
		f, _, host := wake(t, func(s *storeState) { s.slowThaw = true })
		f.eventually("the release", func() bool { return !f.lastOrder(host).GetRestore().GetHold() })
		record, err := placement.HibernationOf(f.get("p"))
		require.NoError(t, err)
		assert.EqualValues(t, 2, record.Released)
		f.cutOff(host, expiredLease)
		f.awaitDisrupted("p", reasonHostLost)
		assert.Empty(t, f.hosts["b"].State().Ensured)
	})
}

func TestAMovingPodIsFailedOnlyOnceItsTargetCannotRunIt(t *testing.T) {
	for name, loseSource := range map[string]func(f *fixture, uid string){
		"given up": func(f *fixture, _ string) { f.cutOff("a", expiredLease) },
		"removed":  func(f *fixture, _ string) { f.reconciler.Ledger.RemoveHost("a") },
		"with a damaged record": func(f *fixture, uid string) {
			f.hosts["a"].Change(func(s *pooltest.HostState) {
				s.Pods[uid].VmState, s.Pods[uid].Move = hostv1.VMState_VM_STATE_DOWN, nil
				s.OnEnsure = func(*hostv1.EnsurePodRequest) error { return status.Error(codes.DataLoss, "torn") }
			})
			f.eventually("the source to lose the pod", func() bool { return f.hosts["a"].State().Pods[uid] == nil })
		},
	} {
		for _, arrived := range []bool{false, true} {
			t.Run(name, func(t *testing.T) {
				f, uid := startMove(t)
				f.resign()
				f.hosts["b"].Change(func(s *pooltest.HostState) { s.Down = true })
				// Its word on the move would settle all.
				f.hosts["a"].Change(func(s *pooltest.HostState) {
					s.OnEnsure = func(*hostv1.EnsurePodRequest) error { return errors.New("no answer") }
					s.Pods[uid].Move = nil
				})
				loseSource(f.lead(), uid)
				f.awaitPass("p", "maybe")
				require.Equal(t, corev1.PodRunning, f.get("p").Status.Phase)
				if arrived {
					f.resumeOn(uid, "b")
					f.setDown("b", false)
					f.awaitMoveReason("p", placement.ReasonMoved)
					f.awaitReady("p", true)
					return
				}
				f.setDown("b", false)
				f.awaitPhase("p", corev1.PodFailed)
				assert.Contains(t, f.hosts["b"].State().Removed, uid)
			})
		}
	}
}

func TestAPodWhoseRecordIsErasedIsFailedOnlyOnceNoHostCanRunIt(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	uid := f.create("p")
	f.awaitRunning("p")
	f.setDown("a", true)
	f.edit("p", func(pod *corev1.Pod) { pod.Status.Conditions = nil })
	f.awaitPass("p", "first")
	f.awaitPass("p", "second")
	require.Equal(t, corev1.PodRunning, f.get("p").Status.Phase)
	f.setDown("a", false)
	f.awaitDisrupted("p", reasonVMLost)
	assert.Contains(t, f.hosts["a"].State().Removed, uid)
}
