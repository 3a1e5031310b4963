// Package podspec decides whether the pool can run a pod, and how large its VM must be.
package podspec

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/vmpool/vmpool/api"
)

// ReasonUnsupported is the status and event reason of a pod that Check refuses.
const ReasonUnsupported = "UnsupportedPodSpec"

// maxProblemsShown keeps the message within the 1 KiB that an event may carry.
const maxProblemsShown = 6

// Problem is one thing that a pod asks for and the pool cannot give.
type Problem struct {
	// Field is a path such as "spec.volumes[0].hostPath".
	Field string
	Why   string
}

// Refusal is the error that Check returns.
type Refusal struct{ Problems []Problem }

func (r *Refusal) Error() string {
	var parts []string
	for _, problem := range r.Problems[:min(len(r.Problems), maxProblemsShown)] {
		parts = append(parts, problem.Field+" is refused: "+problem.Why)
	}
	if hidden := len(r.Problems) - len(parts); hidden > 0 {
		parts = append(parts, fmt.Sprintf("and %d more", hidden))
	}
	return strings.Join(parts, "; ")
}

func (r *Refusal) add(path *field.Path, why string) {
	if why != "" {
		r.Problems = append(r.Problems, Problem{Field: path.String(), Why: why})
	}
}

func (r *Refusal) orNil() error {
	if len(r.Problems) == 0 {
		return nil
	}
	return r
}

// Check returns a *Refusal that names everything in the pod that the pool cannot give, or nil.
// Ephemeral containers are left to CheckEphemeral, since a bad one must not hold up its pod.
func Check(pod *corev1.Pod) error {
	var refusal Refusal
	path := field.NewPath("spec")
	spec := pod.Spec
	spec.EphemeralContainers = nil
	refusal.walk(path, reflect.ValueOf(spec))
	refusal.checkRestartPolicies(path, &spec)
	refusal.checkLimits(path, pod)
	refusal.checkBoot(path, pod)
	refusal.checkClaims(path, pod)
	if _, err := HostSelector(pod); err != nil {
		refusal.add(annotationPath(api.AnnotationHostSelector), err.Error())
	}
	return refusal.orNil()
}

// CheckEphemeral is Check for the pod's ephemeral container with this index.
func CheckEphemeral(pod *corev1.Pod, index int) error {
	var refusal Refusal
	container := corev1.Container(pod.Spec.EphemeralContainers[index].EphemeralContainerCommon)
	path := field.NewPath("spec", "ephemeralContainers").Index(index)
	refusal.walk(path, reflect.ValueOf(container))
	refusal.add(path, because(DiskBoot(pod) != nil, noContainers))
	refusal.atMost(path, int64(index+1), MaxEphemeralContainers, "ephemeral containers")
	if len(container.Env)+len(container.EnvFrom) > 0 {
		refusal.checkSources(path, &pod.Spec, pod.Spec.EphemeralContainers[:index+1])
	}
	return refusal.orNil()
}

// HostSelector returns the selector that the labels of the pod's host must match.
func HostSelector(pod *corev1.Pod) (labels.Selector, error) {
	selector, err := labels.Parse(pod.Annotations[api.AnnotationHostSelector])
	if err != nil {
		return nil, fmt.Errorf(`not a label selector such as "disk=ssd,zone in (a,b)": %w`, err)
	}
	return selector, nil
}

// Images returns the distinct images of the pod's init and regular containers, in order of use.
func Images(pod *corev1.Pod) []string {
	var images []string
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if !slices.Contains(images, container.Image) {
			images = append(images, container.Image)
		}
	}
	return images
}

// IsSidecar reports whether an init container keeps running beside the regular ones.
func IsSidecar(initContainer *corev1.Container) bool {
	return initContainer.RestartPolicy != nil && *initContainer.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

func (r *Refusal) checkRestartPolicies(path *field.Path, spec *corev1.PodSpec) {
	const why = "containers other than sidecars restart by the pod's restartPolicy"
	for i, container := range spec.InitContainers {
		r.add(path.Child("initContainers").Index(i).Child("restartPolicy"),
			because(container.RestartPolicy != nil && !IsSidecar(&container), why))
	}
	for i, container := range spec.Containers {
		r.add(path.Child("containers").Index(i).Child("restartPolicy"), because(container.RestartPolicy != nil, why))
	}
}

// walk applies the classification to every field that is set in value.
func (r *Refusal) walk(path *field.Path, value reflect.Value) {
	switch value.Kind() {
	case reflect.Pointer:
		r.walk(path, value.Elem())
	case reflect.Slice:
		for i := range value.Len() {
			r.walk(path.Index(i), value.Index(i))
		}
	case reflect.Struct:
		for _, known := range classifiedFields[value.Type()] {
			child := value.FieldByIndex(known.index)
			if child.IsZero() || child.Kind() == reflect.Slice && child.Len() == 0 {
				continue
			}
			switch {
			case known.rule.support == refused:
				r.add(path.Child(known.name), known.rule.note)
			case known.rule.refuses != nil:
				r.add(path.Child(known.name), known.rule.refuses(child))
			case !known.rule.whole:
				r.walk(path.Child(known.name), child)
			}
		}
	}
}

type classifiedField struct {
	name  string
	index []int
	rule  rule
}

var classifiedFields = indexClasses()

func indexClasses() map[reflect.Type][]classifiedField {
	index := map[reflect.Type][]classifiedField{}
	for _, class := range classes {
		for _, structField := range reflect.VisibleFields(class.of) {
			name := jsonName(structField)
			for _, rule := range class.rules {
				if slices.Contains(rule.fields, name) {
					index[class.of] = append(index[class.of], classifiedField{name, structField.Index, rule})
				}
			}
		}
	}
	return index
}

// jsonName is empty for an inlined struct.
func jsonName(structField reflect.StructField) string {
	name, _, _ := strings.Cut(structField.Tag.Get("json"), ",")
	return name
}
