package translate

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/kubelet/podspec"
)

func (t *translator) field(path string) (string, error) {
	switch path {
	case "metadata.name":
		return t.pod.Name, nil
	case "metadata.namespace":
		return t.pod.Namespace, nil
	case "metadata.uid":
		return string(t.pod.UID), nil
	case "metadata.labels":
		return formatMap(t.pod.Labels), nil
	case "metadata.annotations":
		return formatMap(t.pod.Annotations), nil
	case "spec.nodeName", "spec.host":
		return t.pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return t.pod.Spec.ServiceAccountName, nil
	case "status.hostIP", "status.hostIPs":
		return t.placement.HostIP, nil
	case "status.podIP", "status.podIPs":
		return t.placement.PodIP, nil
	}
	if open, ok := strings.CutSuffix(path, "']"); ok {
		switch name, key, _ := strings.Cut(open, "['"); name {
		case "metadata.labels":
			return t.pod.Labels[key], nil
		case "metadata.annotations":
			return t.pod.Annotations[key], nil
		}
	}
	return "", fmt.Errorf("unsupported fieldPath: %s", path)
}

func formatMap(entries map[string]string) string {
	var lines []string
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		lines = append(lines, key+"="+strconv.Quote(entries[key]))
	}
	return strings.Join(lines, "\n")
}

// resourceField reads a resource of the named container, or of own if the selector names none.
func (t *translator) resourceField(own *corev1.Container, selector *corev1.ResourceFieldSelector) (string, error) {
	container := own
	if selector.ContainerName != "" {
		all := t.allContainers()
		i := slices.IndexFunc(all, func(c corev1.Container) bool { return c.Name == selector.ContainerName })
		if i < 0 {
			return "", fmt.Errorf("container %s not found", selector.ContainerName)
		}
		container = &all[i]
	}
	if container == nil {
		return "", fmt.Errorf("resourceFieldRef %s names no container", selector.Resource)
	}

	kind, text, _ := strings.Cut(selector.Resource, ".")
	name := corev1.ResourceName(text)
	var amount int64
	switch kind {
	case "requests":
		amount = podspec.Amount(podspec.Resources(t.pod, container).Requests, name)
	case "limits":
		amount = cmp.Or(t.limit(container, name), t.machineAmount(name))
	default:
		return "", fmt.Errorf("unsupported container resource: %s", selector.Resource)
	}

	divisor := cmp.Or(selector.Divisor.Value(), 1)
	if name == corev1.ResourceCPU {
		divisor = cmp.Or(selector.Divisor.MilliValue(), 1000)
	}
	return strconv.FormatInt((amount+divisor-1)/divisor, 10), nil
}

func (t *translator) machineAmount(name corev1.ResourceName) int64 {
	switch machine := t.placement.Machine; name {
	case corev1.ResourceCPU:
		return int64(machine.GetVcpus()) * 1000
	case corev1.ResourceMemory:
		return machine.GetMemoryBytes()
	case corev1.ResourceEphemeralStorage:
		return machine.GetDiskBytes()
	}
	return 0
}

func (t *translator) allContainers() []corev1.Container {
	all := slices.Concat(t.pod.Spec.InitContainers, t.pod.Spec.Containers)
	for _, ephemeral := range t.pod.Spec.EphemeralContainers {
		all = append(all, corev1.Container(ephemeral.EphemeralContainerCommon))
	}
	return all
}
