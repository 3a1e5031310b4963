package webhook

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/pool/fit"
)

// liftRules gets a pod of the pool past kube-scheduler although its rules are about hosts.
func liftRules(pod *corev1.Pod, nodeLabels map[string]string) []operation {
	hadSpreads := len(pod.Spec.TopologySpreadConstraints) > 0
	if !fit.Lift(pod, nodeLabels) {
		return nil
	}
	patch := []operation{{"add", "/metadata/annotations", pod.Annotations}}
	if affinity := pod.Spec.Affinity; affinity != nil && affinity.PodAffinity != nil {
		// Only this list is replaced, so that fields newer than this release stay.
		patch = append(patch, operation{"add", "/spec/affinity/podAffinity/requiredDuringSchedulingIgnoredDuringExecution", affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution})
	}
	if hadSpreads {
		patch = append(patch, operation{"add", "/spec/topologySpreadConstraints", pod.Spec.TopologySpreadConstraints})
	}
	return patch
}
