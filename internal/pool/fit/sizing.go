package fit

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/kubelet/podspec"
)

// FormatSizing writes a pool's defaults as the Node's annotations give sizes.
func FormatSizing(sizing podspec.Sizing) string {
	return fmt.Sprintf("cpu=%s,memory=%s,ephemeral-storage=%s", resource.NewMilliQuantity(sizing.DefaultMilliCPU, resource.DecimalSI),
		resource.NewQuantity(sizing.DefaultMemoryBytes, resource.BinarySI), resource.NewQuantity(sizing.DefaultDiskBytes, resource.BinarySI))
}

// ParseSize reads a size from one of the Node's annotations.
func ParseSize(text string) (corev1.ResourceList, error) {
	size := corev1.ResourceList{}
	for entry := range strings.SplitSeq(text, ",") {
		name, amount, _ := strings.Cut(entry, "=")
		quantity, err := resource.ParseQuantity(amount)
		if err != nil {
			return nil, fmt.Errorf("%q is not a size like cpu=1,memory=1Gi", text)
		}
		size[corev1.ResourceName(name)] = quantity
	}
	return size, nil
}

// ParseSizing undoes FormatSizing.
func ParseSizing(text string) (podspec.Sizing, error) {
	size, err := ParseSize(text)
	return podspec.Sizing{DefaultMilliCPU: size.Cpu().MilliValue(), DefaultMemoryBytes: size.Memory().Value(), DefaultDiskBytes: size.StorageEphemeral().Value()}, err
}
