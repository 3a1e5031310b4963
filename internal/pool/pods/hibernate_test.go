package pods

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

func annotated(key, value string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, key, value) }
}

func (f *fixture) hibernate(name, value string) {
	f.edit(name, annotated(api.AnnotationHibernate, value))
}

func (f *fixture) awaitSleepReason(name, reason string) (pod *corev1.Pod) {
	f.Helper()
	f.eventually(name+" to be "+reason, func() bool {
		pod = f.get(name)
		condition := placement.HibernatedConditionOf(pod)
		return condition != nil && condition.Reason == reason
	})
	return pod
}

// putToSleep starts a pod and hibernates it, and returns where it ran.
func (f *fixture) putToSleep(name string, edits ...func(*corev1.Pod)) (uid string, ran placement.Placement) {
	f.Helper()
	uid = f.create(name, edits...)
	ran = f.awaitRunning(name)
	f.hibernate(name, "true")
	f.awaitSleepReason(name, string(placement.Asleep))
	f.eventually("the VM to go", func() bool { return f.hosts[ran.Host].State().Pods[uid] == nil })
	return uid, ran
}

// pause starts a pod and takes it as far as waiting for copies.
func (f *fixture) pause(name string) (uid string) {
	f.Helper()
	f.store.change(func(s *storeState) { s.slow = true })
	uid = f.create(name)
	f.awaitRunning(name)
	f.hibernate(name, "true")
	f.eventually("the manifest to be recorded", func() bool {
		record, _ := placement.HibernationOf(f.get(name))
		return record.Manifest != ""
	})
	return uid
}

func (f *fixture) lastOrder(host string) *hostv1.EnsurePodRequest {
	orders := f.hosts[host].State().Ensured
	return orders[len(orders)-1]
}

func TestASleepingPodFreesItsRoomAndWakesWithItsAddress(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 1, "b": 0}).lead()
	uid, ran := f.putToSleep("p", func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("64Mi")}
	})
	pod := f.get("p")
	assert.Equal(t, corev1.PodRunning, pod.Status.Phase)
	assert.False(t, isReady(&pod.Status))
	assert.NotNil(t, pod.Status.ContainerStatuses[0].State.Running)
	assert.Equal(t, ran.Address.String(), pod.Status.PodIP)
	assert.Contains(t, placement.HibernatedConditionOf(pod).Message, "only 1 copy: the pool has only 1 host")
	f.eventually("the Node to grow", func() bool { return f.asleep.Load().GetMemoryBytes() == 64<<20 })
	assert.Empty(t, f.reconciler.Ledger.PodsOn("a"), "a drain would evict it")

	f.create("other")
	f.awaitRunning("other")
	f.hibernate("p", " False ")
	pod = f.awaitReason("p", reasonNoHost)
	assert.Equal(t, corev1.ConditionTrue, placement.HibernatedConditionOf(pod).Status)
	assert.Equal(t, ran.Address.String(), pod.Status.PodIP)

	f.hosts["b"].Change(func(s *pooltest.HostState) { s.Room = 1 })
	pod = f.awaitSleepReason("p", placement.ReasonAwake)
	assert.True(t, isReady(&pod.Status))
	assert.Empty(t, pod.Status.Reason)
	assert.Equal(t, placement.Placement{Host: "b", Generation: 2, Address: ran.Address}, f.awaitRunning("p"))
	order := f.hosts["b"].State().Ensured[0]
	assert.Equal(t, uid, order.GetPod().GetUid())
	assert.Equal(t, testManifest, order.GetRestore().GetSource().GetSubject().GetManifest())
	assert.False(t, order.GetRestore().GetFork())
	assert.Equal(t, savedMachine.GetVcpus(), order.GetPod().GetMachine().GetVcpus())
	f.eventually("the snapshot to be released", func() bool { return f.store.kept() == 0 && f.asleep.Load().GetPods() == 0 })
}

func TestANewLeaderKeepsASleepingPodsAddressAndSnapshot(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5})
	f.podRange = "10.0.0.0/30"
	f.lead().putToSleep("p")
	f.resign()
	f.store.change(func(s *storeState) { clear(s.wanted) })
	f.lead()
	assert.Equal(t, 1, f.store.kept())
	assert.EqualValues(t, 1, f.asleep.Load().GetPods())
	f.create("second")
	f.awaitRunning("second")
	f.create("third")
	f.awaitReason("third", reasonRangeFull)
	f.hibernate("p", "false")
	f.awaitSleepReason("p", placement.ReasonAwake)
}

func TestANewLeaderFinishesASaveWithoutResumingTheVM(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.pause("p")
	assert.False(t, isReady(&f.get("p").Status))
	f.resign()
	before := len(f.hosts["a"].State().Ensured)
	f.store.change(func(s *storeState) { s.slow = false })
	f.lead().awaitSleepReason("p", string(placement.Asleep))
	orders := f.hosts["a"].State().Ensured[before:]
	require.NotEmpty(t, orders, "it must fence any late order that resumes")
	for _, order := range orders {
		assert.NotNil(t, order.GetSuspend())
	}
}

func TestAStaleRecordResumesNoSavedVM(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	uid := f.pause("p")
	stale := f.get("p")
	stale.ResourceVersion = "1"
	p := &pass{Reconciler: f.reconciler, memo: &memo{}, situation: situation{
		pod: stale, placed: placement.Placement{Host: "a", Generation: 1}, report: f.hosts["a"].State().Pods[uid],
	}}
	require.ErrorContains(t, p.send(f.Context(), &hostv1.EnsurePodRequest{Pod: f.lastOrder("a").GetPod()}), "the cache is behind")
	assert.NotNil(t, f.lastOrder("a").GetSuspend())
}

func TestTheRecordIsWithdrawnBeforeTheVMResumes(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.pause("p")
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(order *hostv1.EnsurePodRequest) error {
			if record, _ := placement.HibernationOf(f.get("p")); order.GetSuspend() == nil {
				assert.Equal(t, placement.Awake, record.Stage)
			}
			return nil
		}
	})
	f.edit("p", func(pod *corev1.Pod) { delete(pod.Annotations, api.AnnotationHibernate) })
	f.eventually("the pod to resume", func() bool {
		return f.lastOrder("a").GetSuspend() == nil && isReady(&f.get("p").Status) && f.store.kept() == 0
	})
	assert.Empty(t, f.hosts["a"].State().Removed)
}

func TestAFailedSaveLeavesThePodRunningAndIsTriedAgain(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.store.change(func(s *storeState) { s.saveFailure = "no space left on device" })
	f.create("p", annotated(api.AnnotationHibernate, "True "))
	pod := f.awaitSleepReason("p", placement.ReasonSaveFailed)
	assert.True(t, isReady(&pod.Status))
	assert.Contains(t, f.awaitEvent("HibernateFailed"), "no space left on device")

	// A new leader does not know of the pause before the next try.
	f.resign()
	f.store.change(func(s *storeState) { s.saveFailure = "" })
	f.lead().awaitSleepReason("p", string(placement.Asleep))
}

func TestARecordThatIsDamagedDuringASaveFailsThePod(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.store.change(func(s *storeState) { s.slowSave = true })
	uid := f.create("p", annotated(api.AnnotationHibernate, "true"))
	f.eventually("the order to save", func() bool { return len(f.hosts["a"].State().Ensured) > 1 })
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.Pods[uid].VmState = hostv1.VMState_VM_STATE_DOWN
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error { return status.Error(codes.DataLoss, "torn") }
	})
	f.awaitDisrupted("p", reasonVMLost)
}

func TestASaveThatIsBoundToFailPausesNoPod(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.store.change(func(s *storeState) { s.quota = errors.New("the namespace is at its cap") })
	f.create("p", annotated(api.AnnotationHibernate, "true"))
	assert.Contains(t, placement.HibernatedConditionOf(f.awaitSleepReason("p", placement.ReasonSaveFailed)).Message, "at its cap")
	assert.False(t, slices.ContainsFunc(f.hosts["a"].State().Ensured, func(order *hostv1.EnsurePodRequest) bool { return order.GetSuspend() != nil }))
}

func TestAPodThatDoesNotRunYetSaysSo(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 0}).lead()
	f.create("p", annotated(api.AnnotationHibernate, "true"))
	f.awaitSleepReason("p", placement.ReasonNotRunning)
	f.hosts["a"].Change(func(s *pooltest.HostState) { s.Room = 1 })
	f.awaitSleepReason("p", string(placement.Asleep))
}

func TestABadValueWakesNoPod(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.putToSleep("p")
	f.hibernate("p", "yes")
	assert.Contains(t, f.awaitEvent(reasonInvalidAnnotation), `not "yes"`)
	assert.Equal(t, corev1.ConditionTrue, placement.HibernatedConditionOf(f.get("p")).Status)
}

func TestAFailedRestoreLeadsToAnotherHost(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	uid, ran := f.putToSleep("p")
	f.store.change(func(s *storeState) { s.unrestorable[ran.Host] = true })
	f.hibernate("p", "false")
	f.awaitSleepReason("p", placement.ReasonAwake)
	woken := f.awaitRunning("p")
	assert.NotEqual(t, ran.Host, woken.Host)
	assert.EqualValues(t, 3, woken.Generation, "the holder is tried first")
	assert.Equal(t, ran.Address, woken.Address)
	assert.Nil(t, f.hosts[ran.Host].State().Pods[uid])
	assert.Contains(t, f.awaitEvent("RestoreFailed"), "a chunk is missing")
}

func TestAWakeOutlivesItsHost(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	uid, ran := f.putToSleep("p")
	f.store.change(func(s *storeState) { s.slowRestore = true })
	f.hibernate("p", "false")
	f.eventually("the restore to begin", func() bool { return f.hosts[ran.Host].State().Pods[uid] != nil })
	pod := f.awaitSleepReason("p", string(placement.Waking))
	assert.Equal(t, corev1.PodRunning, pod.Status.Phase)
	assert.Equal(t, 1, f.store.kept())

	f.store.change(func(s *storeState) { s.slowRestore = false })
	f.reconciler.Ledger.RemoveHost(ran.Host)
	f.awaitSleepReason("p", placement.ReasonAwake)
	assert.NotEqual(t, ran.Host, f.awaitRunning("p").Host)
}

func TestALostSnapshotSaysSoAndBootsNothing(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.putToSleep("p")
	f.store.change(func(s *storeState) { s.lost = true })
	f.awaitEvent(reasonSnapshotLost)
	f.hibernate("p", "false")
	assert.Equal(t, corev1.PodRunning, f.awaitReason("p", reasonSnapshotLost).Status.Phase)
	assert.Empty(t, f.hosts["a"].State().Pods)

	f.store.change(func(s *storeState) { s.lost = false })
	f.awaitSleepReason("p", placement.ReasonAwake)
}

func TestTheEndOfASleepingPodFreesAllThatItHeld(t *testing.T) {
	for name, end := range map[string]func(*fixture){
		"deleted":       func(f *fixture) { f.terminate("p") },
		"force deleted": func(f *fixture) { f.forceDelete("p") },
		"past its deadline": func(f *fixture) {
			f.edit("p", func(pod *corev1.Pod) {
				pod.Spec.ActiveDeadlineSeconds, pod.Status.StartTime = new(int64(1)), new(metav1.NewTime(time.Now().Add(-time.Hour)))
			})
			pod := f.awaitReason("p", "DeadlineExceeded")
			assert.Equal(f, corev1.ConditionFalse, placement.HibernatedConditionOf(pod).Status)
			f.eventually("the snapshot to be released", func() bool { return f.store.kept() == 0 })
			f.forceDelete("p")
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, map[string]int64{"a": 5}).lead()
			f.putToSleep("p")
			end(f)
			f.awaitNothingHeld()
			assert.Nil(t, f.get("p"))
			assert.Zero(t, f.store.kept())
			assert.Zero(t, f.asleep.Load().GetPods())
		})
	}
}

func TestAHalfSavedPodIsResumedToBeStopped(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.pause("p")
	f.terminate("p")
	f.awaitNothingHeld()
	order := f.lastOrder("a")
	assert.Nil(t, order.GetSuspend())
	assert.NotNil(t, order.GetPod().GetStop())
	assert.Zero(t, f.store.kept())
}

func TestFreshGrantsMakeNoDescriptionLookChanged(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.create("p")
	f.awaitRunning("p")
	f.hibernate("p", "later")
	f.awaitEvent(reasonInvalidAnnotation)
	f.terminate("p")
	f.awaitNothingHeld()
	orders := f.hosts["a"].State().Ensured
	require.Len(t, orders, 2, "one to start and one to stop")
	assert.Len(t, orders[0].GetShared(), 1)
	assert.False(t, slices.ContainsFunc(f.events, func(event string) bool { return strings.Contains(event, "Hibernated") }))
}
