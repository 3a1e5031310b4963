package pods

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

func TestADeletedPodGoesOnlyOnceItsVMHas(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	host := f.hosts["a"]
	host.Change(func(s *pooltest.HostState) { s.Lingers = true })
	uid := f.create("p")
	f.awaitRunning("p")

	f.terminate("p")
	f.eventually("the order to stop", func() bool { return host.State().Pods[uid].GetStopping() })
	require.NotNil(t, f.get("p"))
	assert.Empty(t, host.State().Removed)

	host.Change(func(s *pooltest.HostState) { pooltest.Succeed(s.Pods[uid]) })
	f.eventually("the pod and its logs to go", func() bool { return f.get("p") == nil && len(host.State().Pods) == 0 })
	f.awaitNothingHeld()
}

func TestAFinishedPodFreesItsRoomAndKeepsItsLogs(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 1}).lead()
	uid := f.create("job")
	f.awaitRunning("job")
	f.create("next")
	f.awaitReason("next", reasonNoHost)

	f.hosts["a"].Change(func(s *pooltest.HostState) { pooltest.Succeed(s.Pods[uid]) })
	f.awaitPhase("job", corev1.PodSucceeded)
	f.awaitRunning("next")
	assert.Contains(t, f.hosts["a"].State().Pods, uid)
}

func TestAForceDeletedPodKeepsItsAddressUntilItsHostAnswers(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	uid := f.create("p")
	f.awaitRunning("p")
	f.setDown("a", true)
	f.forceDelete("p")
	f.eventually("the deletion to be seen", func() bool { return len(f.reconciler.Pods.Pods()) == 0 })
	assert.Equal(t, 1, f.reconciler.Ledger.Host("a").Placed)

	f.setDown("a", false)
	f.awaitNothingHeld()
	assert.Contains(t, f.hosts["a"].State().Removed, uid)
}

func TestANewLeaderRewritesNothingAndRebootsWhatIsDown(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 20, "b": 20}).lead()
	for i := range 30 {
		f.create(fmt.Sprint("p", i))
	}
	taken := map[string]bool{}
	for i := range 30 {
		taken[f.awaitRunning(fmt.Sprint("p", i)).Address.String()] = true
	}
	assert.Len(t, taken, 30)
	f.resign()
	writes := f.statusWrites()

	f.lead().eventually("every pod to be sent again", func() bool {
		return len(f.hosts["a"].State().Ensured)+len(f.hosts["b"].State().Ensured) >= 60
	})
	assert.Equal(t, writes, f.statusWrites())

	host, uid := f.hosts[f.awaitRunning("p0").Host], string(f.get("p0").UID)
	host.Change(func(s *pooltest.HostState) { s.Pods[uid].VmState = hostv1.VMState_VM_STATE_DOWN })
	f.eventually("the reboot", func() bool { return host.State().Pods[uid].GetVmState() == hostv1.VMState_VM_STATE_RUNNING })
}

func TestReadinessIsRestoredAndOthersFieldsAreKept(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.create("p")
	f.awaitRunning("p")
	theirs := corev1.PodCondition{Type: "example.com/Theirs", Status: corev1.ConditionTrue}
	f.edit("p", func(pod *corev1.Pod) {
		markNotReady(pod)
		pod.Status.Conditions = append(pod.Status.Conditions, theirs)
	})
	f.eventually("readiness", func() bool { return isReady(&f.get("p").Status) })
	assert.Contains(t, f.get("p").Status.Conditions, theirs)
}

func TestAPodFailsWhenItsHostLosesItOrIsRemoved(t *testing.T) {
	for reason, lose := range map[string]func(*fixture){
		reasonVMLost:      func(f *fixture) { f.hosts["a"].Change(func(s *pooltest.HostState) { clear(s.Pods) }) },
		reasonHostRemoved: func(f *fixture) { f.reconciler.Ledger.RemoveHost("a") },
	} {
		t.Run(reason, func(t *testing.T) {
			f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
			f.create("p")
			require.Equal(t, "a", f.awaitRunning("p").Host)
			lose(f)

			status := f.awaitPhase("p", corev1.PodFailed).Status
			assert.Equal(t, reason, status.Reason)
			assert.EqualValues(t, 137, status.ContainerStatuses[0].State.Terminated.ExitCode)
			assert.True(t, slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget }))
			assert.Len(t, f.hosts["a"].State().Ensured, 1)
			assert.Empty(t, f.hosts["b"].State().Ensured)
		})
	}
}

func TestTheOrphanPolicyAppliesOnlyToPodsNotKnownToBeDeleted(t *testing.T) {
	for policy, kept := range map[OrphanPolicy]int{AlertOnOrphans: 1, KeepOrphans: 1, DestroyOrphans: 0} {
		t.Run(string(policy), func(t *testing.T) {
			f := newFixture(t, map[string]int64{"a": 9})
			f.orphans = policy
			f.lead()
			uids := map[string]string{}
			for _, name := range []string{"orphan", "stopping", "finished", "replaced"} {
				uids[name] = f.create(name)
				f.awaitRunning(name)
			}
			f.resign()
			for name := range uids {
				f.forceDelete(name)
			}
			host := f.hosts["a"]
			host.Change(func(s *pooltest.HostState) {
				s.Pods[uids["stopping"]].Stopping = true
				pooltest.Succeed(s.Pods[uids["finished"]])
			})
			successor := f.create("replaced")

			f.lead().awaitRunning("replaced")
			f.eventually("the verdicts", func() bool {
				return len(host.State().Pods) == 1+kept && testutil.ToFloat64(f.reconciler.metrics.orphans) == float64(kept)
			})
			assert.Contains(t, host.State().Pods, successor)
			assert.Equal(t, kept == 1, host.State().Pods[uids["orphan"]] != nil)
		})
	}
}

func TestNoStepRisksASecondCopy(t *testing.T) {
	now := time.Unix(1000, 0)
	rapid.Check(t, func(t *rapid.T) {
		s := situation{pod: &corev1.Pod{}, now: now, contested: rapid.Bool().Draw(t, "contested")}
		s.pod.Status.Phase = rapid.SampledFrom([]corev1.PodPhase{corev1.PodPending, corev1.PodRunning, corev1.PodSucceeded, corev1.PodFailed}).Draw(t, "phase")
		if rapid.Bool().Draw(t, "deleted") {
			s.pod.DeletionTimestamp = &metav1.Time{Time: now}
		}
		if rapid.Bool().Draw(t, "placed") {
			s.placed = placement.Placement{Host: "a", Generation: 1}
			s.link = ledger.Link(rapid.IntRange(int(ledger.Absent), int(ledger.Known)).Draw(t, "link"))
		}
		if s.link == ledger.Known && rapid.Bool().Draw(t, "reported") {
			s.report = &hostv1.PodReport{VmState: hostv1.VMState(rapid.Int32Range(1, 4).Draw(t, "state"))}
		}

		next := decide(s)
		if next == place || next == start || next == withdraw {
			require.Equal(t, corev1.PodPending, s.pod.Status.Phase)
			require.Nil(t, s.pod.DeletionTimestamp)
			require.Nil(t, s.report)
			require.Equal(t, next == place, !s.placed.Placed())
		}
		if s.link == ledger.Awaited || s.link == ledger.Unreachable {
			require.Contains(t, []step{await, retire}, next)
		}
		if ledger.HasVM(s.report) {
			require.Contains(t, []step{follow, destroy}, next)
		}
	})
}
