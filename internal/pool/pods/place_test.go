package pods

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

func refuseWith(reason hostv1.Refusal_Reason) func(*pooltest.HostState) {
	return func(s *pooltest.HostState) {
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error {
			return pooltest.Refuse(&hostv1.Refusal{Reason: reason, Message: "not today"})
		}
	}
}

func TestThePlacementIsRecordedBeforeTheHostHearsOfIt(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 0}).lead()
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(request *hostv1.EnsurePodRequest) error {
			recorded, err := placement.Of(f.get("p"))
			assert.NoError(t, err)
			assert.Equal(t, request.GetGeneration(), recorded.Generation)
			assert.Equal(t, request.GetPod().GetNetwork().GetAddress(), recorded.Address.String())
			assert.NotNil(t, s.Routes, "routes come first too")
			return nil
		}
	})
	f.create("p", func(pod *corev1.Pod) { pod.Annotations = map[string]string{api.AnnotationHost: "b"} })

	assert.Equal(t, "a", f.awaitRunning("p").Host)
	assert.Equal(t, "a", f.get("p").Annotations[api.AnnotationHost])
	assert.Equal(t, 2, f.statusWrites(), "one to place and one for Ready")
	assert.Len(t, f.hosts["a"].State().Ensured, 1)
	assert.Contains(t, f.awaitEvent("Placed on a"), "vCPU")
}

func TestARefusalLeadsToTheNextHost(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	f.hosts["a"].Change(refuseWith(hostv1.Refusal_REASON_NO_MEMORY))
	f.create("p")

	placed := f.awaitRunning("p")
	assert.Equal(t, "b", placed.Host)
	assert.EqualValues(t, 2, placed.Generation)
	assert.Zero(t, f.reconciler.Ledger.Host("a").Placed)
	f.awaitEvent("Host a refused the pod")
}

func TestAPodThatAllRefuseGivesUpItsAddressAndKeepsItsGeneration(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.hosts["a"].Change(refuseWith(hostv1.Refusal_REASON_INVALID))
	f.create("p")

	pod := f.awaitReason("p", reasonRejected)
	assert.Contains(t, pod.Status.Message, "not today")
	assert.Empty(t, pod.Status.PodIP)
	assert.Empty(t, pod.Annotations[api.AnnotationHost])

	f.resign()
	f.hosts["a"].Change(func(s *pooltest.HostState) { s.OnEnsure = nil })
	assert.EqualValues(t, 2, f.lead().awaitRunning("p").Generation)
}

func TestAnUnknownOutcomeNeverLeadsToAnotherHost(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	f.hosts["a"].Change(func(s *pooltest.HostState) {
		s.OnEnsure = func(*hostv1.EnsurePodRequest) error { return status.Error(codes.DeadlineExceeded, "too slow") }
	})
	f.create("p")
	f.eventually("three tries", func() bool { return len(f.hosts["a"].State().Ensured) >= 3 })

	// Nor does the host's silence, under a new leader, which places other pods meanwhile.
	f.setDown("a", true)
	f.resign()
	f.lead().create("other")
	assert.Equal(t, "b", f.awaitRunning("other").Host)

	f.hosts["a"].Change(func(s *pooltest.HostState) { s.Down, s.OnEnsure = false, nil })
	placed := f.awaitRunning("p")
	assert.Equal(t, "a", placed.Host)
	assert.EqualValues(t, 1, placed.Generation)
	assert.Len(t, f.hosts["b"].State().Pods, 1)
}

func TestWaitingPodsStartByPriorityThenAge(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 0}).lead()
	f.create("young")
	f.create("old", func(pod *corev1.Pod) { pod.CreationTimestamp = metav1.NewTime(time.Now().Add(-time.Hour)) })
	f.create("urgent", func(pod *corev1.Pod) { pod.Spec.Priority = new(int32(10)) })
	order := []string{"urgent", "old", "young"}
	for _, name := range order {
		assert.Equal(t, "0/1 hosts: 1 has too many pods", f.awaitReason(name, reasonNoHost).Status.Message)
	}
	for _, name := range order {
		f.hosts["a"].Change(func(s *pooltest.HostState) { s.Room++ })
		f.awaitRunning(name)
		assert.Empty(t, f.get(name).Status.Reason)
	}
}

func TestAWaitingPodsMessageFollowsTheHosts(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 0}).lead()
	f.create("p")
	f.awaitReason("p", reasonNoHost)
	f.setDown("a", true)
	f.eventually("the new message", func() bool { return f.get("p").Status.Message == "0/1 hosts: 1 is not ready" })
}

func TestAFullRangeLeavesThePodPendingAcrossAFailover(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5})
	f.podRange = "10.0.0.0/30"
	f.hosts["a"].Change(func(s *pooltest.HostState) { s.Room = 1 })
	f.lead().create("one")
	first := f.awaitRunning("one")
	f.resign()
	f.lead().create("two")
	second := f.awaitRunning("two")
	assert.NotEqual(t, first.Address, second.Address)
	f.eventually("a route for the address outside its host's block", func() bool {
		return fmt.Sprint(f.hosts["a"].State().Routes.GetPeers()[1].GetPrefixes()) == fmt.Sprintf("[%s/32]", second.Address)
	})

	f.forceDelete("one")
	f.eventually("the VM to go", func() bool { return len(f.hosts["a"].State().Pods) == 0 })
	f.create("three")
	assert.Contains(t, f.awaitReason("three", reasonRangeFull).Status.Message, "10.0.0.0/30")
}

func TestALateRecordOfATakenAddressIsWithdrawn(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.create("first")
	taken := f.awaitRunning("first")
	uid := f.create("late", func(pod *corev1.Pod) {
		pod.Status.PodIP, pod.Status.Conditions = taken.Address.String(), []corev1.PodCondition{taken.Condition()}
	})

	placed := f.awaitRunning("late")
	assert.NotEqual(t, taken.Address, placed.Address)
	assert.EqualValues(t, 2, placed.Generation)
	assert.Equal(t, []string{uid}, f.hosts["a"].State().Removed, "the first placement is fenced")
}

func TestAPodThatAsksTooMuchIsHeldUntilItsDeadlineOrDeletion(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	for _, name := range []string{"deleted", "expires"} {
		f.create(name, func(pod *corev1.Pod) { pod.Spec.HostNetwork = true })
		assert.Contains(t, f.awaitReason(name, podspec.ReasonUnsupported).Status.Message, "hostNetwork")
	}
	f.awaitEvent("hostNetwork")

	f.terminate("deleted")
	f.eventually("the pod to go", func() bool { return f.get("deleted") == nil })
	f.edit("expires", func(pod *corev1.Pod) { pod.Spec.ActiveDeadlineSeconds = new(int64(2)) })
	assert.Equal(t, "DeadlineExceeded", f.awaitPhase("expires", corev1.PodFailed).Status.Reason)
	assert.Empty(t, f.hosts["a"].State().Ensured)
}

func TestAPodThatWaitsForAVolumeHasAHostAddressButNoneOfItsOwn(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.create("reader", func(pod *corev1.Pod) {
		source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "absent"}}
		pod.Spec.Volumes = []corev1.Volume{{Name: "config", VolumeSource: corev1.VolumeSource{ConfigMap: source}}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "config", MountPath: "/config"}}
	})
	f.awaitEvent(`configmap "absent" not found`)
	f.eventually("the pod to wait", func() bool {
		placed := placement.ConditionOf(f.get("reader"))
		return placed != nil && placed.Reason == reasonVolumes
	})
	status := f.get("reader").Status
	assert.Empty(t, status.PodIP)
	assert.NotEmpty(t, status.HostIP)

	f.terminate("reader")
	f.awaitNothingHeld()
	assert.Empty(t, f.hosts["a"].State().Ensured)
}

func TestADaemonSetsPodIsHeldAndTheEventKeepsItsOwnAffinity(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	daemonSet := &appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "proxy"}}
	daemonSet.Spec.Template.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
			{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "zone", Operator: corev1.NodeSelectorOpExists}}},
		}},
	}}
	_, err := f.kube.AppsV1().DaemonSets("ns").Create(t.Context(), daemonSet, metav1.CreateOptions{})
	require.NoError(t, err)
	f.create("proxy-x", func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(daemonSet, appsv1.SchemeGroupVersion.WithKind("DaemonSet"))}
	})

	assert.Contains(t, f.awaitEvent("kubectl -n ns patch daemonset proxy"),
		`[{"key":"zone","operator":"Exists"},{"key":"vmpool.io/pool","operator":"DoesNotExist"}]`)
	assert.Equal(t, corev1.PodPending, f.awaitReason("proxy-x", reasonDaemonSet).Status.Phase)
	assert.Empty(t, f.hosts["a"].State().Ensured)
}

func TestARecordFromANewerVersionIsLeftAlone(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5}).lead()
	f.create("p", func(pod *corev1.Pod) {
		pod.Status.Conditions = []corev1.PodCondition{{Type: api.ConditionPlaced, Status: corev1.ConditionTrue, Reason: "Moving"}}
	})
	f.awaitEvent("UnreadablePlacement")
	assert.Zero(t, f.statusWrites())
}
