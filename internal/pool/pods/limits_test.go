package pods

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/kubelet/podspec"
)

func TestAPodWhoseSourcesPassTheLimitIsHeldWithoutAHost(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 1}).lead()
	f.create("large", func(pod *corev1.Pod) {
		doubling := slices.Repeat([]corev1.EnvVar{{Name: "A", Value: "$(A)$(A)"}}, 24)
		pod.Spec.Containers[0].Env = append([]corev1.EnvVar{{Name: "A", Value: "x"}}, doubling...)
	})
	status := f.awaitReason("large", podspec.ReasonUnsupported).Status
	assert.Contains(t, status.Message, "at most 16 MiB")
	assert.Equal(t, corev1.PodPending, status.Phase)
	assert.Empty(t, status.HostIP)
	assert.Empty(t, f.hosts["a"].State().Ensured)

	f.create("small", func(*corev1.Pod) {})
	f.awaitRunning("small")
}
