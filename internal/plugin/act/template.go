package act

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// identityLabels make a pod one of a controller's, which would adopt a fork and delete the surplus.
var identityLabels = []string{
	appsv1.DefaultDeploymentUniqueLabelKey, appsv1.ControllerRevisionHashLabelKey, appsv1.StatefulSetPodNameLabel, appsv1.PodIndexLabel,
	batchv1.ControllerUidLabel, batchv1.JobNameLabel, batchv1.JobCompletionIndexAnnotation, "controller-uid", "job-name",
}

// ownAnnotations are about one pod, and not about what it runs.
var ownAnnotations = []string{
	api.AnnotationHost, api.AnnotationBuild, api.AnnotationHibernate, api.AnnotationSnapshotOnDelete, api.AnnotationRestoreFrom, corev1.LastAppliedConfigAnnotation,
}

// forkTemplate returns a new pod whose spec matches a running one's. Unless labels are given it has
// the original's, so that the same NetworkPolicies hold for it.
func forkTemplate(pod *corev1.Pod, labels map[string]string) (*corev1.Pod, error) {
	if podspec.DiskBoot(pod) != nil {
		return nil, errors.New(podspec.NoForks)
	}
	if claims := podspec.Claims(pod); len(claims) > 0 {
		return nil, fmt.Errorf("it has the claim %s, and a snapshot does not hold a persistent volume", claims[0].Name)
	}
	fork := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: pod.Name + "-", Labels: map[string]string{}, Annotations: map[string]string{}},
		Spec:       *pod.Spec.DeepCopy(),
	}
	if maps.Copy(fork.Labels, labels); labels == nil {
		maps.Copy(fork.Labels, pod.Labels)
		maps.DeleteFunc(fork.Labels, func(key, _ string) bool { return slices.Contains(identityLabels, key) })
		if owner := metav1.GetControllerOf(pod); owner != nil && len(fork.Labels) == len(pod.Labels) && (owner.Kind == "ReplicaSet" || owner.Kind == "ReplicationController") {
			return nil, fmt.Errorf("%s %s would adopt forks that have the pod's labels: give them others with --labels", owner.Kind, owner.Name)
		}
	}
	maps.Copy(fork.Annotations, pod.Annotations)
	maps.DeleteFunc(fork.Annotations, func(key, _ string) bool { return slices.Contains(ownAnnotations, key) })

	spec := &fork.Spec
	spec.NodeName, spec.Hostname, spec.Subdomain, spec.EphemeralContainers = "", "", "", nil
	// Admission fills these in, and refuses values that have changed since.
	spec.Priority, spec.PreemptionPolicy, spec.Overhead = nil, nil, nil
	for _, containers := range [][]corev1.Container{spec.InitContainers, spec.Containers} {
		for i := range containers {
			containers[i].Resources = podspec.Resources(pod, &containers[i])
		}
	}
	// The original may have come to the pool by its nodeName alone.
	if spec.NodeSelector == nil {
		spec.NodeSelector = map[string]string{}
	}
	spec.NodeSelector[api.LabelPool] = cluster.PoolOf(pod)
	if !slices.ContainsFunc(spec.Tolerations, func(t corev1.Toleration) bool { return t.Key == api.TaintKey }) {
		spec.Tolerations = append(spec.Tolerations, corev1.Toleration{Key: api.TaintKey, Value: api.TaintValue, Effect: corev1.TaintEffectNoSchedule})
	}
	return fork, nil
}
