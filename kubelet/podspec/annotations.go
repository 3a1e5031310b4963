package podspec

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vmpool/vmpool/api"
)

// Hibernate reports whether the pod's annotation asks for it to sleep.
func Hibernate(pod *corev1.Pod) (bool, error) {
	value, set := pod.Annotations[api.AnnotationHibernate]
	switch word := strings.ToLower(strings.TrimSpace(value)); {
	case word == "true":
		return true, nil
	case word == "false" || !set:
		return false, nil
	}
	return false, fmt.Errorf(`%s must be "true" or "false", not %.64q`, api.AnnotationHibernate, value)
}

// SnapshotName returns the VMSnapshot that an annotation names. It is empty when the annotation is
// absent or blank, and is returned with the error when no object can have it.
func SnapshotName(pod *corev1.Pod, annotation string) (string, error) {
	name := strings.TrimSpace(pod.Annotations[annotation])
	if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
		return name, fmt.Errorf("%s must be the name of a VMSnapshot in the pod's own namespace, in lower-case letters, digits, '-' and '.', not %.64q", annotation, name)
	}
	return name, nil
}
