package fit

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
)

func TestOnlyAPodThatNamesAnArchitectureNeedsOne(t *testing.T) {
	pod := &corev1.Pod{}
	assert.Empty(t, requiredArchitecture(pod, "amd64"))
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
			{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelArchStable}}},
		}},
	}}
	assert.Equal(t, "amd64", requiredArchitecture(pod, "amd64"))
	pod.Spec.NodeSelector = map[string]string{corev1.LabelArchStable: "arm64"}
	assert.Equal(t, "arm64", requiredArchitecture(pod, "amd64"))
}
