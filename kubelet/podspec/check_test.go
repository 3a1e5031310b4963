package podspec

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/api"
)

func podWith(t *testing.T, spec string) *corev1.Pod {
	t.Helper()
	var pod corev1.Pod
	require.NoError(t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec))
	return &pod
}

func refusedFields(t *testing.T, err error) []string {
	t.Helper()
	var refusal *Refusal
	require.ErrorAs(t, err, &refusal)
	var fields []string
	for _, problem := range refusal.Problems {
		fields = append(fields, problem.Field)
	}
	return fields
}

func TestCheckNamesTheRefusedField(t *testing.T) {
	for spec, field := range map[string]string{
		`hostNetwork: true`:   "spec.hostNetwork",
		`hostPID: true`:       "spec.hostPID",
		`hostIPC: true`:       "spec.hostIPC",
		`os: {name: windows}`: "spec.os",
		`volumes: [{name: a, emptyDir: {}}, {name: b, hostPath: {path: /}}]`:    "spec.volumes[1].hostPath",
		`volumes: [{name: a, csi: {driver: d}}]`:                                "spec.volumes[0].csi",
		`volumes: [{name: a, emptyDir: {medium: HugePages-2Mi}}]`:               "spec.volumes[0].emptyDir.medium",
		`volumes: [{name: a, projected: {sources: [{podCertificate: {}}]}}]`:    "spec.volumes[0].projected.sources[0].podCertificate",
		`securityContext: {seccompProfile: {type: Localhost}}`:                  "spec.securityContext.seccompProfile",
		`containers: [{ports: [{containerPort: 80, hostPort: 80}]}]`:            "spec.containers[0].ports[0].hostPort",
		`containers: [{resources: {limits: {example.com/gpu: 1}}}]`:             "spec.containers[0].resources.limits",
		`containers: [{restartPolicy: Always}]`:                                 "spec.containers[0].restartPolicy",
		`initContainers: [{restartPolicy: Never}]`:                              "spec.initContainers[0].restartPolicy",
		`initContainers: [{env: [{name: A, valueFrom: {fileKeyRef: {}}}]}]`:     "spec.initContainers[0].env[0].valueFrom.fileKeyRef",
		`containers: [{livenessProbe: {httpGet: {protocol: HTTP2}}}]`:           "spec.containers[0].livenessProbe.httpGet.protocol",
		`containers: [{resources: {limits: {cpu: 65}}}]`:                        "spec.containers[*].resources",
		`containers: [{resources: {requests: {cpu: "1e30"}}}]`:                  "spec.containers[*].resources",
		`containers: [{resources: {limits: {memory: 8Ei}}}]`:                    "spec.containers[*].resources",
		`containers: [{resources: {limits: {ephemeral-storage: 9Ti}}}]`:         "spec.containers[*].resources",
		`resources: {limits: {memory: 1Ti}}`:                                    "spec.resources",
		`containers: [{securityContext: {appArmorProfile: {type: Localhost}}}]`: "spec.containers[0].securityContext.appArmorProfile",
	} {
		err := Check(podWith(t, spec))
		assert.Equal(t, []string{field}, refusedFields(t, err), spec)
		assert.ErrorContains(t, err, field+" is refused: ")
	}
}

func TestCheckAcceptsAnOrdinaryPod(t *testing.T) {
	assert.NoError(t, Check(podWith(t, `
		os: {name: linux}, hostNetwork: false, resourceClaims: [],
		securityContext: {seccompProfile: {type: RuntimeDefault}, appArmorProfile: {type: Unconfined}},
		volumes: [{name: a, emptyDir: {medium: Memory, sizeLimit: 1Mi}}, {name: b, configMap: {name: c, items: [{key: k, path: p}]}}],
		initContainers: [{name: sidecar, restartPolicy: Always}],
		containers: [{name: main, ports: [{containerPort: 80}], securityContext: {privileged: true},
			resources: {limits: {cpu: 1, memory: 1Gi, hugepages-2Mi: 0}}}]`)))
}

func TestCheckBoundsCountsAndItsOwnMessage(t *testing.T) {
	pod := &corev1.Pod{}
	for i := range maxContainers + 1 {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Image: fmt.Sprint("image-", i)})
	}
	pod.Spec.Volumes = make([]corev1.Volume, maxVolumes+1)
	err := Check(pod)
	assert.ErrorContains(t, err, "at most 64 containers")
	assert.ErrorContains(t, err, fmt.Sprintf("at most %d different images", maxImages))
	assert.ErrorContains(t, err, "at most 256 volumes")

	for i := range pod.Spec.Volumes {
		pod.Spec.Volumes[i].HostPath = &corev1.HostPathVolumeSource{}
	}
	assert.Less(t, len(Check(pod).Error()), 1024)
}

func TestABadEphemeralContainerDoesNotRefuseItsPod(t *testing.T) {
	pod := podWith(t, `ephemeralContainers: [{name: good}, {name: bad, securityContext: {seccompProfile: {type: Localhost}}}]`)
	assert.NoError(t, Check(pod))
	assert.NoError(t, CheckEphemeral(pod, 0))
	assert.Equal(t, []string{"spec.ephemeralContainers[1].securityContext.seccompProfile"}, refusedFields(t, CheckEphemeral(pod, 1)))
}

func TestHostSelector(t *testing.T) {
	pod := &corev1.Pod{}
	selector, err := HostSelector(pod)
	require.NoError(t, err)
	assert.True(t, selector.Empty())

	pod.Annotations = map[string]string{api.AnnotationHostSelector: "zone in (a,b)"}
	selector, err = HostSelector(pod)
	require.NoError(t, err)
	assert.True(t, selector.Matches(labels.Set{"zone": "a"}))
	assert.False(t, selector.Matches(labels.Set{"zone": "c"}))

	pod.Annotations[api.AnnotationHostSelector] = "zone in (a"
	assert.Equal(t, []string{"metadata.annotations[vmpool.io/host-selector]"}, refusedFields(t, Check(pod)))
}
