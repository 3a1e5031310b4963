package placement

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

func podWith(address string, conditions ...corev1.PodCondition) *corev1.Pod {
	pod := &corev1.Pod{Status: corev1.PodStatus{PodIP: address, Conditions: conditions}}
	pod.Annotations = map[string]string{api.AnnotationHost: "chosen-by-the-user"}
	return pod
}

func TestTheStoredFormDoesNotChange(t *testing.T) {
	want := Placement{Host: "host-1.example", Generation: 12, Address: netip.MustParseAddr("10.0.0.7")}
	stored := corev1.PodCondition{Type: "vmpool.io/Placed", Status: "True", Reason: "Placed", Message: "host host-1.example, generation 12"}
	assert.Equal(t, stored, want.Condition())
	got, err := Of(podWith("10.0.0.7", stored))
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestAnUnplacedPodKeepsItsGenerationAndIgnoresTheAnnotation(t *testing.T) {
	for generation, pod := range map[uint64]*corev1.Pod{
		0: podWith("", Unplaced(0, "NoHostFits", "0/1 hosts: 1 is cordoned")),
		3: podWith("", Unplaced(3, "NoHostFits", "odd (generation 9 was withdrawn)")),
	} {
		got, err := Of(pod)
		require.NoError(t, err)
		assert.Equal(t, Placement{Generation: generation}, got)
	}
	got, err := Of(podWith(""))
	require.NoError(t, err)
	assert.False(t, got.Placed())
}

func TestARecordInAnotherFormIsRefused(t *testing.T) {
	good := Placement{Host: "a", Generation: 1}.Condition()
	newer, garbled := good, good
	newer.Reason, garbled.Message = "Moving", "host a, generation 0"
	for _, pod := range []*corev1.Pod{podWith("10.0.0.7", newer), podWith("10.0.0.7", garbled), podWith("", good)} {
		_, err := Of(pod)
		assert.Error(t, err)
	}
}
