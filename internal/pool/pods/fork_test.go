package pods

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

var (
	fromBase    = annotated(api.AnnotationRestoreFrom, "base")
	savedAsBase = annotated(api.AnnotationSnapshotOnDelete, "base")
)

// offerBase makes the VMSnapshot "base" ready, as taken of a pod like the fixture's.
func (f *fixture) offerBase(holders ...string) {
	saved := &corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "busybox"}}}}
	origin := &snapshotv1.Origin{Machine: savedMachine, SpecDigests: podspec.Digests(saved)}
	f.store.change(func(s *storeState) {
		s.vmSnapshots["ns/base"] = snapshots.Found{ID: "s-base", Status: copies.Status{Origin: origin, Holders: holders}}
	})
}

func TestAForkWaitsForItsSnapshotAndThenNeedsItNoMore(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	f.create("fork", fromBase)
	assert.Contains(t, f.awaitReason("fork", reasonNoSnapshot).Status.Message, "no VMSnapshot base")

	f.offerBase("b")
	assert.Equal(t, "b", f.awaitRunning("fork").Host)
	order := f.lastOrder("b")
	assert.True(t, order.GetRestore().GetFork())
	assert.Equal(t, savedMachine.GetMemoryBytes(), order.GetPod().GetMachine().GetMemoryBytes())

	f.store.change(func(s *storeState) { clear(s.vmSnapshots) })
	f.resign()
	f.lead().hibernate("fork", "true")
	f.awaitSleepReason("fork", string(placement.Asleep))
	f.hibernate("fork", "false")
	f.awaitSleepReason("fork", placement.ReasonAwake)
}

func TestAForkThatCannotBeOneNeverBoots(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.offerBase("a")
	f.create("other-image", fromBase, func(pod *corev1.Pod) { pod.Spec.Containers[0].Image = "alpine" })
	assert.Contains(t, f.awaitReason("other-image", reasonMismatch).Status.Message, "spec.containers[main].image differs")
	f.create("other-namespace", annotated(api.AnnotationRestoreFrom, "theirs/base"))
	assert.Contains(t, f.awaitReason("other-namespace", reasonInvalidAnnotation).Status.Message, "own namespace")
	assert.Empty(t, f.hosts["a"].State().Ensured)
}

func TestAForkThatNoHostRestoresSaysWhy(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.store.change(func(s *storeState) { s.unrestorable["a"] = true })
	f.offerBase("a")
	f.create("fork", fromBase)
	pod := f.awaitReason("fork", reasonNoHost)
	assert.Contains(t, pod.Status.Message, "Host a could not restore the snapshot: a chunk is missing")
	assert.Equal(t, corev1.PodPending, pod.Status.Phase)
}

func TestAFailedSaveOnDeleteKeepsThePod(t *testing.T) {
	for name, mend := range map[string]func(*fixture){
		"until it succeeds": func(f *fixture) { f.store.change(func(s *storeState) { s.onDelete = nil }) },
		"until it is called off": func(f *fixture) {
			f.edit("p", func(pod *corev1.Pod) { delete(pod.Annotations, api.AnnotationSnapshotOnDelete) })
		},
		"unless the namespace goes too": func(f *fixture) {
			ending := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "ns", DeletionTimestamp: new(metav1.Now())}}
			_, err := f.kube.CoreV1().Namespaces().Create(f.Context(), ending, metav1.CreateOptions{})
			require.NoError(f, err)
			// Sooner than the next try would come by itself.
			f.store.change(func(*storeState) {})
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, map[string]int64{"a": 5}).lead()
			f.store.change(func(s *storeState) { s.onDelete = errors.New("the name is taken") })
			uid := f.create("p", savedAsBase)
			f.awaitRunning("p")
			require.Contains(t, f.get("p").Finalizers, api.FinalizerSnapshot)

			f.terminate("p")
			assert.Contains(t, f.awaitReason("p", reasonNotSaved).Status.Message, "the name is taken")
			f.awaitEvent(reasonNotSaved)
			assert.False(t, f.hosts["a"].State().Pods[uid].GetStopping())

			mend(f)
			f.awaitNothingHeld()
			assert.NotNil(t, f.lastOrder("a").GetPod().GetStop())
		})
	}
}

func TestASleepingPodKeepsItsSnapshotUntilItIsSavedOnDelete(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.store.change(func(s *storeState) { s.onDelete = errors.New("over the cap") })
	f.putToSleep("p", savedAsBase)
	// As a forced deletion leaves an object that has a finalizer.
	f.edit("p", func(pod *corev1.Pod) {
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), new(int64(0))
	})
	assert.Equal(t, corev1.PodRunning, f.awaitReason("p", reasonNotSaved).Status.Phase)
	assert.Equal(t, 1, f.store.kept())

	f.store.change(func(s *storeState) { s.onDelete = nil })
	f.eventually("the finalizer and the snapshot to go", func() bool {
		return !slices.Contains(f.get("p").Finalizers, api.FinalizerSnapshot) && f.store.kept() == 0
	})
	assert.Empty(t, f.hosts["a"].State().Pods)
}

func TestAPodThatNeverRanIsDeletedUnsaved(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 0}).lead()
	f.create("p", savedAsBase)
	f.awaitReason("p", reasonNoHost)
	f.terminate("p")
	f.awaitEvent("since it never ran")
	f.eventually("the pod to go", func() bool { return f.get("p") == nil })
}
