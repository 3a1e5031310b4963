package podspec

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// claiming returns a pod that mounts the claims as the volumes v0, v1 and so on.
func claiming(claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "db"}}}}
	for i, claim := range claims {
		name, main := fmt.Sprint("v", i), &pod.Spec.Containers[0]
		main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/" + name})
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			Name: name, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}},
		})
	}
	return pod
}

func TestAPodsClaimsAreThoseThatItsLastingContainersUse(t *testing.T) {
	pod := claiming("data", "", "unused")
	pod.Spec.Volumes[1].VolumeSource = corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}
	main := &pod.Spec.Containers[0]
	pod.Spec.EphemeralContainers = []corev1.EphemeralContainer{{EphemeralContainerCommon: corev1.EphemeralContainerCommon{VolumeMounts: main.VolumeMounts}}}
	main.VolumeMounts, main.VolumeDevices = main.VolumeMounts[:1], []corev1.VolumeDevice{{Name: "v1", DevicePath: "/dev/raw"}}
	require.NoError(t, Check(pod))
	assert.Equal(t, []Claim{{Volume: "v0", Name: "data", Mounted: true}, {Volume: "v1", Name: "db-v1", Ephemeral: true, Block: true}}, Claims(pod))
}

func TestClaimsThatAVMCannotHaveAreRefused(t *testing.T) {
	require.ErrorContains(t, Check(claiming("a", "b", "a")), "spec.volumes[v2] is refused: volume v0 has the same claim")
	require.ErrorContains(t, Check(claiming("a", "b", "c", "d", "e", "f", "g", "h", "i")), "at most 8 claims")
	pod := claiming("a", "b")
	for i := range 14 {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: fmt.Sprint("c", i), Image: fmt.Sprint("image", i)})
	}
	require.ErrorContains(t, Check(pod), "at most 16 claims and different images together")
}

func TestNoPodForksFromOneThatHadAClaim(t *testing.T) {
	require.ErrorContains(t, CheckFork(claiming("data"), Digests(claiming("data"))), "spec.volumes[v0] of the saved pod was a claim")
	saved := claiming("data")
	saved.Spec.Volumes[0].VolumeSource = corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{}}
	require.ErrorContains(t, CheckFork(claiming("data"), Digests(saved)), "spec.volumes[v0].persistentVolumeClaim is set, but was not in the saved pod")
}
