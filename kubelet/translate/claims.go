package translate

import (
	"path"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// claims says only how the pod uses its persistent volumes. Which disks those are is in the order to its host.
func (t *translator) claims() (out []*podv1.Volume) {
	policy := ptr.Deref(t.pod.Spec.SecurityContext, corev1.PodSecurityContext{}).FSGroupChangePolicy
	for _, claim := range podspec.Claims(t.pod) {
		out = append(out, &podv1.Volume{Name: claim.Volume, Source: &podv1.Volume_Claim{Claim: &podv1.Claim{
			Block: claim.Block, ReadOnly: claim.ReadOnly, GroupOnRootMismatch: ptr.Deref(policy, "") == corev1.FSGroupChangeOnRootMismatch,
		}}})
	}
	return out
}

func devices(container *corev1.Container) (out []*podv1.Device) {
	for _, device := range container.VolumeDevices {
		out = append(out, &podv1.Device{Volume: device.Name, Path: path.Join("/", device.DevicePath)})
	}
	return out
}
