package podspec

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func diskPod(t *testing.T, spec string) *corev1.Pod {
	pod := podWith(t, spec)
	pod.Annotations = map[string]string{api.AnnotationBoot: " Disk\n"}
	return pod
}

func TestAFullVMIsRefusedWhatNeedsTheAgent(t *testing.T) {
	for field, spec := range map[string]string{
		"spec.initContainers":                            `initContainers: [{}], containers: [{}]`,
		"spec.containers[1]":                             `containers: [{}, {}]`,
		"spec.containers[0].command":                     `containers: [{command: [sh]}]`,
		"spec.containers[0].env":                         `containers: [{env: [{name: A}]}]`,
		"spec.containers[0].image":                       `containers: [{image: "https://images.test/a"}]`,
		"spec.containers[0].volumeMounts[0]":             `containers: [{volumeMounts: [{name: cloud-init}]}]`,
		"spec.containers[0].livenessProbe.exec":          `containers: [{livenessProbe: {exec: {}}}]`,
		"spec.containers[0].readinessProbe.httpGet.host": `containers: [{readinessProbe: {httpGet: {host: a, port: 1}}}]`,
		"spec.containers[0].startupProbe.tcpSocket.host": `containers: [{startupProbe: {tcpSocket: {host: a, port: 1}}}]`,
		"spec.hostAliases":                               `containers: [{}], hostAliases: [{ip: 192.0.2.1}]`,
		"spec.volumes[0]":                                `containers: [{}], volumes: [{name: cloud-init, emptyDir: {}}]`,
		"spec.volumes[2]":                                `containers: [{}], volumes: [{name: a, ephemeral: {}}, {name: b, persistentVolumeClaim: {}}, {name: c, persistentVolumeClaim: {readOnly: true}}]`,
		"spec.volumes[1]":                                `containers: [{}], volumes: [{name: cloud-init, secret: {}}, {name: other, secret: {}}]`,
	} {
		assert.Equal(t, []string{field}, refusedFields(t, Check(diskPod(t, spec))))
	}
	ordinary := diskPod(t, `containers: [{volumeMounts: [{name: kube-api-access-x}], securityContext: {runAsNonRoot: true}}],
		volumes: [{name: kube-api-access-x, projected: {}}, {name: cloud-init, configMap: {}}], ephemeralContainers: [{name: debug}]`)
	assert.NoError(t, Check(ordinary))
	assert.ErrorContains(t, CheckEphemeral(ordinary, 0), "a full VM runs no containers")
}

func TestTheAnnotationsOfAFullVMAreChecked(t *testing.T) {
	for annotation, test := range map[string]struct{ value, cause string }{
		api.AnnotationBoot:             {"iso", `must be containers or disk, not "iso"`},
		api.AnnotationFirmware:         {"efi", "must be bios or uefi"},
		api.AnnotationOSProfile:        {"bsd", "must be linux or windows"},
		api.AnnotationSSHUser:          {"-o x", "must be a user's name"},
		api.AnnotationRestoreFrom:      {"saved", NoForks},
		api.AnnotationSnapshotOnDelete: {"saved", NoForks},
	} {
		pod := diskPod(t, "containers: [{}]")
		pod.Annotations[annotation] = test.value
		assert.Equal(t, []string{"metadata.annotations[" + annotation + "]"}, refusedFields(t, Check(pod)))
		assert.ErrorContains(t, Check(pod), test.cause)
	}
	containers := podWith(t, "containers: [{}]")
	containers.Annotations = map[string]string{api.AnnotationFirmware: "uefi"}
	assert.ErrorContains(t, Check(containers), "only for a pod with vmpool.io/boot: disk")
}

func TestAFullVMGetsWhatItStates(t *testing.T) {
	stated := Size(diskPod(t, `containers: [{resources: {limits: {cpu: 4500m, memory: 1000Mi}, requests: {ephemeral-storage: 3Gi}}}]`), DefaultSizing())
	assert.Equal(t, []int64{5, 1000 * mib, 3 * gib, 1196 * mib}, []int64{int64(stated.Vcpus), stated.MemoryBytes, stated.DiskBytes, stated.Charge.MemoryBytes})
	assert.Equal(t, "root", stated.DiskBoot.SshUser)

	pod := diskPod(t, "containers: [{}]")
	pod.Annotations[api.AnnotationFirmware], pod.Annotations[api.AnnotationOSProfile] = "UEFI", "Windows"
	unstated := Size(pod, DefaultSizing())
	assert.Equal(t, []int64{1, gib, 10 * gib}, []int64{int64(unstated.Vcpus), unstated.MemoryBytes, unstated.DiskBytes})
	require.NotNil(t, unstated.DiskBoot)
	assert.Equal(t, podv1.DiskBoot_FIRMWARE_UEFI, unstated.DiskBoot.Firmware)
	assert.Equal(t, "Admin", unstated.DiskBoot.SshUser)
}
