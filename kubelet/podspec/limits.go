package podspec

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

const (
	// MaxEphemeralContainers is how many of a pod's ephemeral containers can run: the first ones.
	MaxEphemeralContainers = 64

	maxContainers = 64
	maxImages     = 16
	maxVolumes    = 256
	// The leader keeps a watch for each source, and renews each token.
	maxSources = 256
	maxTokens  = 32
)

func (r *Refusal) atMost(path *field.Path, have, limit int64, unit string) {
	if have > limit {
		r.add(path, fmt.Sprintf("a pod may have at most %d %s", limit, unit))
	}
}

func (r *Refusal) checkLimits(path *field.Path, pod *corev1.Pod) {
	containers := path.Child("containers")
	r.atMost(containers, int64(len(pod.Spec.InitContainers)+len(pod.Spec.Containers)), maxContainers, "containers, init containers included")
	r.atMost(containers, int64(len(Images(pod))), maxImages, "different images")
	r.atMost(path.Child("volumes"), int64(len(pod.Spec.Volumes)), maxVolumes, "volumes")
	r.atMost(path.Child("volumes"), countTokens(pod.Spec.Volumes), maxTokens, "service-account tokens")
	r.checkSources(path, &pod.Spec, nil)

	resources := path.Child("containers[*].resources")
	if pod.Spec.Resources != nil {
		resources = path.Child("resources")
	}
	r.atMost(resources, ceilDiv(demand(pod, corev1.ResourceCPU, 0), 1000), maxCPUs, "CPUs")
	r.atMost(resources, ceilDiv(memoryDemand(pod, 0), gib), maxMemoryGiB, "GiB of memory")
	r.atMost(resources, ceilDiv(diskDemand(pod, 0), gib), maxDiskGiB, "GiB of ephemeral storage")
}

func countTokens(volumes []corev1.Volume) (tokens int64) {
	for _, volume := range volumes {
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if source.ServiceAccountToken != nil {
				tokens++
			}
		}
	}
	return tokens
}

// checkSources counts those of the pod, and of these of its ephemeral containers.
func (r *Refusal) checkSources(path *field.Path, spec *corev1.PodSpec, ephemeral []corev1.EphemeralContainer) {
	found := sources{configMaps: map[string]bool{}, secrets: map[string]bool{}}
	for _, secret := range spec.ImagePullSecrets {
		found.secrets[secret.Name] = true
	}
	for _, volume := range spec.Volumes {
		found.addVolume(&volume)
	}
	for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
		found.addEnvironment(container.Env, container.EnvFrom)
	}
	for _, container := range ephemeral {
		found.addEnvironment(container.Env, container.EnvFrom)
	}
	r.atMost(path, int64(len(found.configMaps)+len(found.secrets)), maxSources, "different ConfigMaps and Secrets")
}

// sources are the names of the objects that a pod refers to.
type sources struct{ configMaps, secrets map[string]bool }

func (s sources) addVolume(volume *corev1.Volume) {
	switch {
	case volume.ConfigMap != nil:
		s.configMaps[volume.ConfigMap.Name] = true
	case volume.Secret != nil:
		s.secrets[volume.Secret.SecretName] = true
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				s.configMaps[source.ConfigMap.Name] = true
			}
			if source.Secret != nil {
				s.secrets[source.Secret.Name] = true
			}
		}
	}
}

func (s sources) addEnvironment(variables []corev1.EnvVar, lists []corev1.EnvFromSource) {
	for _, variable := range variables {
		switch from := variable.ValueFrom; {
		case from == nil:
		case from.ConfigMapKeyRef != nil:
			s.configMaps[from.ConfigMapKeyRef.Name] = true
		case from.SecretKeyRef != nil:
			s.secrets[from.SecretKeyRef.Name] = true
		}
	}
	for _, list := range lists {
		if list.ConfigMapRef != nil {
			s.configMaps[list.ConfigMapRef.Name] = true
		}
		if list.SecretRef != nil {
			s.secrets[list.SecretRef.Name] = true
		}
	}
}
