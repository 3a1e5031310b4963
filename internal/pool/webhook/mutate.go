package webhook

import (
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vmpool/vmpool/api"
)

// defaultTolerationSeconds is what the API server gives a pod that does not mention a lost node.
const defaultTolerationSeconds = 300

// operation is one step of a JSON patch. Adding a field that exists replaces it.
type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value"`
}

// mutation returns the patch for a new pod, or why the pod is refused.
type mutation func(pool string, spec *corev1.PodSpec) ([]operation, error)

// sendToPool serves a namespace whose every pod must run in a VM. The node selector is what holds
// a pod there: should one be bound to another node all the same, that node's kubelet rejects it.
func sendToPool(pool string, spec *corev1.PodSpec) ([]operation, error) {
	node := api.NodeName(pool)
	conflict := func(field, value string) error {
		return fmt.Errorf("the namespace's label %s=%s runs all its pods on %s, but this pod sets %s to %q; remove that field or use another namespace",
			api.LabelPool, pool, node, field, value)
	}
	selected, selects := spec.NodeSelector[api.LabelPool]
	switch {
	case spec.NodeName != "" && spec.NodeName != node:
		return nil, conflict("spec.nodeName", spec.NodeName)
	case spec.RuntimeClassName != nil && *spec.RuntimeClassName != node:
		return nil, conflict("spec.runtimeClassName", *spec.RuntimeClassName)
	case selects && selected != pool:
		return nil, conflict("spec.nodeSelector["+api.LabelPool+"]", selected)
	}
	patch := tolerate(spec)
	if !selects {
		selector := map[string]string{api.LabelPool: pool}
		maps.Copy(selector, spec.NodeSelector)
		patch = append(patch, operation{"add", "/spec/nodeSelector", selector})
	}
	return patch, nil
}

// completeSelector lets a pod that selects the pool's label past the pool's taint.
func completeSelector(pool string, spec *corev1.PodSpec) ([]operation, error) {
	if spec.NodeSelector[api.LabelPool] != pool {
		return nil, nil
	}
	return tolerate(spec), nil
}

// tolerate also lifts the default limit on a lost node, since VMs run on while the controller is
// away. A limit that the pod's author chose stays.
func tolerate(spec *corev1.PodSpec) []operation {
	tolerations := slices.Clone(spec.Tolerations)
	for _, wanted := range []corev1.Toleration{
		{Key: api.TaintKey, Operator: corev1.TolerationOpEqual, Value: api.TaintValue, Effect: corev1.TaintEffectNoSchedule},
		{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute},
		{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute},
	} {
		tolerations = slices.DeleteFunc(tolerations, func(t corev1.Toleration) bool {
			return t.MatchToleration(&wanted) && t.TolerationSeconds != nil && *t.TolerationSeconds == defaultTolerationSeconds
		})
		if !slices.ContainsFunc(tolerations, func(t corev1.Toleration) bool { return covers(t, wanted) }) {
			tolerations = append(tolerations, wanted)
		}
	}
	if equality.Semantic.DeepEqual(tolerations, spec.Tolerations) {
		return nil
	}
	return []operation{{"add", "/spec/tolerations", tolerations}}
}

func covers(have, wanted corev1.Toleration) bool {
	return (have.Key == "" || have.Key == wanted.Key) &&
		(have.Effect == "" || have.Effect == wanted.Effect) &&
		(have.Operator == corev1.TolerationOpExists || have.Value == wanted.Value)
}
