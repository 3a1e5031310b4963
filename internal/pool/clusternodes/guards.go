package clusternodes

import (
	"crypto/sha256"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/scheduler"
)

// GuardSettings says how the guard pods run.
type GuardSettings struct {
	// Image is the controller's own. Without it no host that is a node takes pods.
	Image            string
	ImagePullSecrets []string
	PriorityClass    string
}

const (
	// labelGuard ties a budget to its one pod.
	labelGuard      = "vmpool.io/guard"
	annotationNode  = "vmpool.io/node"
	annotationImage = "vmpool.io/image"
	containerName   = "guard"
	// nobody is the user of the controller's image.
	nobody = 65532
)

// tripwireRequests is about what the sleeping program uses.
var tripwireRequests = scheduler.Resources{MilliCPU: 1, MemoryBytes: 16 << 20}

type role string

const (
	// The guard requests what the host sets aside, and its budget refuses every eviction.
	guardRole role = "guard"
	// The tripwire can be evicted, which is how the controller learns of `kubectl drain`.
	tripwireRole role = "tripwire"
)

// objectName is short enough to be a label's value too.
func (r role) objectName(pool, node string) string {
	name := fmt.Sprintf("%s-%s-%s", api.NodeName(pool), r, node)
	if len(name) <= validation.LabelValueMaxLength {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	suffix := fmt.Sprintf("-%x", sum[:6])
	return strings.TrimRight(name[:validation.LabelValueMaxLength-len(suffix)], ".-") + suffix
}

func (s site) objectMeta(of role) metav1.ObjectMeta {
	name := of.objectName(s.pool, s.name)
	return metav1.ObjectMeta{
		Name: name,
		Labels: map[string]string{
			api.LabelGuardOf: s.pool, labelGuard: name,
			"app.kubernetes.io/part-of": "vmpool", "app.kubernetes.io/component": string(of),
		},
		Annotations: map[string]string{annotationNode: s.name},
		// `kubectl drain` refuses to touch a pod that has no controller.
		OwnerReferences: []metav1.OwnerReference{{
			APIVersion: v1alpha1.GroupVersion.String(), Kind: "VMHost", Name: s.host.Name, UID: s.host.UID, Controller: new(true),
		}},
	}
}

func (s site) budget() *policyv1.PodDisruptionBudget {
	meta := s.objectMeta(guardRole)
	return &policyv1.PodDisruptionBudget{ObjectMeta: meta, Spec: policyv1.PodDisruptionBudgetSpec{
		MinAvailable: new(intstr.FromInt32(1)),
		Selector:     &metav1.LabelSelector{MatchLabels: map[string]string{labelGuard: meta.Name}},
	}}
}

func (s site) pod(of role, requests scheduler.Resources) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: s.objectMeta(of), Spec: corev1.PodSpec{
		// Through kube-scheduler, so that a guard that does not fit waits, or preempts, and says so.
		Affinity: &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchFields: []corev1.NodeSelectorRequirement{{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{s.name}}},
			}}},
		}},
		Tolerations:                   []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
		PriorityClassName:             s.guards.PriorityClass,
		AutomountServiceAccountToken:  new(false),
		EnableServiceLinks:            new(false),
		TerminationGracePeriodSeconds: new(int64(5)),
		SecurityContext: &corev1.PodSecurityContext{
			RunAsNonRoot: new(true), RunAsUser: new(int64(nobody)),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		Containers: []corev1.Container{{
			Name: containerName, Image: s.guards.Image, ImagePullPolicy: corev1.PullIfNotPresent, Args: []string{"guard"},
			Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{
				corev1.ResourceCPU:    *resource.NewMilliQuantity(requests.MilliCPU, resource.DecimalSI),
				corev1.ResourceMemory: *resource.NewQuantity(requests.MemoryBytes, resource.BinarySI),
			}},
			SecurityContext: &corev1.SecurityContext{
				AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
				Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			},
		}},
	}}
	pod.Annotations[annotationImage] = s.guards.Image
	for _, secret := range s.guards.ImagePullSecrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: secret})
	}
	return pod
}
