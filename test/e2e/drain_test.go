//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// isolatePair returns a host of the empty default pool, and a second one that is cordoned like the rest.
func isolatePair(t *testing.T) (s scaleIn, other string) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	e.WaitEmpty(harness.DefaultPool)
	return isolateHost(e, hosts[0]), hosts[1]
}

func (s scaleIn) awaitDrainReason(reason, naming string) {
	s.T.Helper()
	s.Eventually("the drain to say "+reason, func() error {
		for _, condition := range s.vmHost().Status.Conditions {
			if condition.Reason == reason && strings.Contains(condition.Message, naming) {
				return nil
			}
		}
		return fmt.Errorf("its conditions are %v", s.vmHost().Status.Conditions)
	})
}

func TestADrainWaitsForRoomMovesWhatItCanAndEvictsTheRest(t *testing.T) {
	s, other := isolatePair(t)
	pinned := func(name string) *corev1.Pod {
		pod := harness.Pod(name, harness.Idle)
		pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + "=" + s.host}
		return pod
	}
	// An owner that makes no replacement.
	owner := s.Kubectl("create", "configmap", "owner", "--output=jsonpath={.metadata.uid}")
	controlled := pinned("controlled")
	controlled.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: "owner", UID: types.UID(owner), Controller: new(true)}}
	s.Create(harness.Pod("mover", harness.Idle), controlled, pinned("stubborn"))
	s.WaitReady("controlled")
	s.WaitReady("stubborn")
	before := s.WaitReady("mover")
	s.WaitExec("mover", "echo remembered > /dev/shm/memory")

	s.setSpec(s.host, "drain", true)
	t.Cleanup(func() { s.setSpec(s.host, "drain", false) })
	s.WaitGone("controlled")
	s.awaitDrainReason("PodHasNoController", "/stubborn can run on no other host")
	assert.Nil(t, s.GetPod("stubborn").DeletionTimestamp)
	s.Kubectl("delete", "pod", "stubborn")
	s.awaitDrainReason("WaitingForRoom", "/mover has no host to move to")

	s.setSpec(other, "unschedulable", false)
	s.awaitState(s.host, "Ready,Drained")
	after := s.WaitReady("mover")
	assert.Equal(t, other, harness.HostOf(after))
	assert.Equal(t, before.Status.PodIP, after.Status.PodIP)
	assert.Equal(t, before.Status.ContainerStatuses[0].State, after.Status.ContainerStatuses[0].State)
	assert.Equal(t, "remembered", s.WaitExec("mover", "cat /dev/shm/memory"))
}

func TestOneMoveOpensAGapForALargePod(t *testing.T) {
	s, other := isolatePair(t)
	s.setSpec(other, "unschedulable", false)
	s.awaitState(other, "Ready")
	offered := resource.MustParse(s.Options().HostCPU)
	eighths := func(name string, count int64) *corev1.Pod {
		pod := harness.Pod(name, harness.Idle)
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: *resource.NewMilliQuantity(offered.MilliValue()*count/8, resource.DecimalSI)}
		return pod
	}
	// They spread, and leave half of each host free.
	names := []string{"small-1", "small-2", "small-3", "small-4"}
	for _, name := range names {
		s.Create(eighths(name, 2))
	}
	var before []*corev1.Pod
	for _, name := range names {
		before = append(before, s.WaitReady(name))
	}

	large := s.Start(eighths("large", 5))
	var left []string
	for _, pod := range before {
		now := s.WaitReady(pod.Name)
		assert.Equal(t, pod.Status.ContainerStatuses[0].State, now.Status.ContainerStatuses[0].State)
		if harness.HostOf(now) != harness.HostOf(pod) {
			left = append(left, harness.HostOf(pod))
		}
	}
	require.Equal(t, []string{harness.HostOf(large)}, left)
	awaitOutput(s.Env, "Making room on "+left[0], "get", "events", "--field-selector=reason=MakingGap")
}
