//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

var poolClass = api.NodeName(harness.DefaultPool)

// createClaim makes a claim of 32Mi. more is members of its spec, each followed by a comma.
func createClaim(e *harness.Env, name, class, more string) {
	e.T.Helper()
	e.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s},
  spec: {%s storageClassName: %s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}`, name, more, class))
}

// createClass makes a storage class of the default pool for one test. more is members, each followed by a comma.
func createClass(e *harness.Env, name, more string) string {
	e.T.Helper()
	name = e.Namespace + "-" + name
	e.Apply(fmt.Sprintf(`{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: %s},
  %s provisioner: %s, volumeBindingMode: WaitForFirstConsumer}`, name, more, api.Provisioner(harness.DefaultPool)))
	e.T.Cleanup(func() { e.Kubectl("delete", "storageclass", name) })
	return name
}

// claimant returns an idle pod that has each claim mounted under its own name.
func claimant(name string, claims ...string) *corev1.Pod {
	pod := harness.Pod(name, harness.Idle)
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, claimVolume(claim))
		main := &pod.Spec.Containers[0]
		main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: claim, MountPath: "/" + claim})
	}
	return pod
}

func claimVolume(claim string) corev1.Volume {
	return corev1.Volume{Name: claim, VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}}
}

// withDevice gives a pod a claim as the block device /dev/CLAIM, and returns it.
func withDevice(pod *corev1.Pod, claim string) *corev1.Pod {
	pod.Spec.Volumes = append(pod.Spec.Volumes, claimVolume(claim))
	main := &pod.Spec.Containers[0]
	main.VolumeDevices = append(main.VolumeDevices, corev1.VolumeDevice{Name: claim, DevicePath: "/dev/" + claim})
	return pod
}

func pinnedTo(host string, pod *corev1.Pod) *corev1.Pod {
	pod.Annotations = map[string]string{api.AnnotationHostSelector: onlyHost(host)}
	return pod
}

func volumeOfClaim(e *harness.Env, claim string) string {
	e.T.Helper()
	return e.Kubectl("get", "pvc", claim, "--output=jsonpath={.spec.volumeName}")
}

// awaitVolume returns a PersistentVolume's annotations once a condition is true of them.
func awaitVolume(e *harness.Env, name, what string, condition func(annotations map[string]string) bool) (annotations map[string]string) {
	e.T.Helper()
	e.Eventually("volume "+name+" "+what, func() error {
		volume, err := e.Kube.CoreV1().PersistentVolumes().Get(e.T.Context(), name, metav1.GetOptions{})
		if annotations = volume.Annotations; err != nil || condition(annotations) {
			return err
		}
		return fmt.Errorf("its annotations are %v", annotations)
	})
	return annotations
}

func awaitVolumeState(e *harness.Env, name, state string) map[string]string {
	e.T.Helper()
	return awaitVolume(e, name, "to be "+state, func(annotations map[string]string) bool { return annotations[api.AnnotationVolumeState] == state })
}

func awaitVolumeGone(e *harness.Env, name string) {
	e.T.Helper()
	e.Eventually("volume "+name+" to go", func() error {
		_, err := e.Kube.CoreV1().PersistentVolumes().Get(e.T.Context(), name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return errors.Join(errors.New("it is still there"), err)
	})
}

// disksOn returns the files of a volume's disks on a host.
func disksOn(e *harness.Env, host, volume string) []string {
	e.T.Helper()
	dir, err := e.Path(e.T.Context(), host, filepath.Join(devcluster.HostStateDir, "volumes"))
	require.NoError(e.T, err)
	_, err = os.Stat(dir)
	require.NoError(e.T, err)
	disks, err := filepath.Glob(filepath.Join(dir, volume, "disk.*"))
	require.NoError(e.T, err)
	return disks
}

func awaitNoDiskOn(e *harness.Env, host, volume string) {
	e.T.Helper()
	e.Eventually("host "+host+" to drop its disk of "+volume, func() error {
		if disks := disksOn(e, host, volume); len(disks) > 0 {
			return fmt.Errorf("it has %v", disks)
		}
		return nil
	})
}

// awaitWaiting returns a pod's message once it waits for that reason.
func awaitWaiting(e *harness.Env, name, reason string) string {
	e.T.Helper()
	pod := e.WaitPod(name, "to wait as "+reason, func(pod *corev1.Pod) bool {
		return pod.Status.Reason == reason || pod.Status.Phase != corev1.PodPending
	})
	require.Equal(e.T, corev1.PodPending, pod.Status.Phase, "pod %s, which should wait as %s", name, reason)
	return pod.Status.Message
}

// deleteClaimsAfter leaves no volume whose copies later tests would count. It comes after the hosts' own cleanups are set.
func deleteClaimsAfter(e *harness.Env) {
	e.T.Cleanup(func() {
		volumes := strings.Fields(e.Kubectl("get", "pvc", "--output=jsonpath={.items[*].spec.volumeName}"))
		e.Kubectl("delete", "statefulsets,pods,pvc", "--all", "--grace-period=1", "--wait=false")
		if len(volumes) > 0 && !e.T.Failed() {
			e.Kubectl(append([]string{"wait", "pv", "--for=delete", "--timeout=" + harness.Patience.String()}, volumes...)...)
		}
	})
}
