package node

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// driftShare is the change in capacity, as one part in so many, that is worth a write.
const driftShare = 100

var taint = corev1.Taint{Key: api.TaintKey, Value: api.TaintValue, Effect: corev1.TaintEffectNoSchedule}

// The Node speaks for the controller. Trouble on a host shows on its VMHost instead, since a
// Node that is not ready would have every pod of the pool evicted.
var conditions = []corev1.NodeCondition{
	{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "KubeletReady", Message: "the pool has a leader"},
	{Type: corev1.NodeMemoryPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientMemory", Message: "each host admits only the VMs that fit its memory"},
	{Type: corev1.NodeDiskPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasNoDiskPressure", Message: "each host admits only the VMs that fit its disk"},
	{Type: corev1.NodePIDPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientPID", Message: "each pod has a kernel of its own"},
	{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionFalse, Reason: "RouteCreated", Message: "the pool routes its own pods"},
}

// ownLabels has no kubernetes.io/hostname: with it, the common anti-affinity on that key would
// admit one replica to the whole pool.
func ownLabels(config Config) map[string]string {
	return map[string]string{
		api.LabelPool:                    config.Pool,
		"type":                           "virtual-kubelet",
		"node-role.kubernetes.io/vmpool": "",
		corev1.LabelOSStable:             string(corev1.Linux),
		corev1.LabelArchStable:           config.Architecture,
		corev1.LabelNodeExcludeBalancers: "true",
	}
}

// desired returns the Node to publish. existing, if not nil, gives what must carry over.
func desired(config Config, kubeletVersion string, capacity corev1.ResourceList, existing *corev1.Node) *corev1.Node {
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: api.NodeName(config.Pool), Labels: ownLabels(config), Annotations: maps.Clone(config.Annotations)},
		Spec:       corev1.NodeSpec{ProviderID: config.ProviderID, Taints: []corev1.Taint{taint}},
		Status: corev1.NodeStatus{
			Capacity:    capacity,
			Allocatable: capacity,
			// No Hostname address, which the API server would dial first.
			Addresses:       []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: config.Address.String()}},
			DaemonEndpoints: corev1.NodeDaemonEndpoints{KubeletEndpoint: corev1.DaemonEndpoint{Port: int32(config.Port)}},
			NodeInfo: corev1.NodeSystemInfo{
				OperatingSystem:         string(corev1.Linux),
				Architecture:            config.Architecture,
				OSImage:                 "vmpool",
				KubeletVersion:          kubeletVersion,
				ContainerRuntimeVersion: "vmpool://" + config.Version,
			},
			Features:   &corev1.NodeFeatures{SupplementalGroupsPolicy: new(true)},
			Conditions: slices.Clone(conditions),
		},
	}
	maps.Copy(node.Labels, config.Labels)
	for i := range node.Status.Conditions {
		condition := &node.Status.Conditions[i]
		condition.LastTransitionTime = metav1.Now()
		if current := sameCondition(existing, *condition); current != nil {
			condition.LastTransitionTime = current.LastTransitionTime
		}
	}
	return node
}

func sameCondition(node *corev1.Node, wanted corev1.NodeCondition) *corev1.NodeCondition {
	if node == nil {
		return nil
	}
	for i, condition := range node.Status.Conditions {
		if condition.Type == wanted.Type && condition.Status == wanted.Status {
			return &node.Status.Conditions[i]
		}
	}
	return nil
}

// intact reports whether the Node still has what others may have changed or removed.
func intact(node, published *corev1.Node) bool {
	for key, value := range published.Labels {
		if current, ok := node.Labels[key]; !ok || current != value {
			return false
		}
	}
	for _, condition := range conditions {
		if sameCondition(node, condition) == nil {
			return false
		}
	}
	return hasTaint(node) && slices.Contains(node.Status.Addresses, published.Status.Addresses[0])
}

func hasTaint(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.MatchTaint(&taint) })
}

// kubeletVersion follows the API server's minor release, which every version skew rule accepts.
func kubeletVersion(server, own string) (string, error) {
	parsed, err := version.ParseGeneric(server)
	if err != nil {
		return "", fmt.Errorf("read the API server's version: %w", err)
	}
	return fmt.Sprintf("v%d.%d.0+vmpool.%s", parsed.Major(), parsed.Minor(), cmp.Or(own, "unknown")), nil
}

func withLargest(node *corev1.Node, largest string) *corev1.Node {
	if largest != "" {
		metav1.SetMetaDataAnnotation(&node.ObjectMeta, api.AnnotationLargestPod, largest)
	}
	return node
}

func resourceList(parts ...*podv1.Resources) corev1.ResourceList {
	var cpu, memory, disk, pods int64
	for _, part := range parts {
		cpu, memory, disk, pods = cpu+part.GetMilliCpu(), memory+part.GetMemoryBytes(), disk+part.GetDiskBytes(), pods+part.GetPods()
	}
	return corev1.ResourceList{
		corev1.ResourceCPU:              *resource.NewMilliQuantity(cpu, resource.DecimalSI),
		corev1.ResourceMemory:           *resource.NewQuantity(memory, resource.BinarySI),
		corev1.ResourceEphemeralStorage: *resource.NewQuantity(disk, resource.BinarySI),
		corev1.ResourcePods:             *resource.NewQuantity(pods, resource.DecimalSI),
	}
}

// worthWriting ignores small drifts. A changed pod count is never one: a host came or went.
func worthWriting(published, next *podv1.Resources) bool {
	moved := func(a, b int64) bool { return max(a-b, b-a) > a/driftShare }
	return published == nil || published.GetPods() != next.GetPods() ||
		moved(published.GetMilliCpu(), next.GetMilliCpu()) ||
		moved(published.GetMemoryBytes(), next.GetMemoryBytes()) ||
		moved(published.GetDiskBytes(), next.GetDiskBytes())
}
