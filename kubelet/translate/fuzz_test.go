package translate

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
)

// FuzzSources checks that a pod can be sent to its host whatever its Secret holds or its texts expand to.
func FuzzSources(f *testing.F) {
	f.Add([]byte(`{"auths":{"https://*.r.test/v2/":{"auth":"YTpi"},"a.r.test/app":{"identitytoken":"t"}}}`), "a.r.test/app:1", "$(A)$$(A)$(B")
	f.Add([]byte("\xff"), "app", "$(A)")
	f.Add([]byte(`{"auths":{"[":{"auth":"!"}}}`), "[/a", "../$(A)")
	f.Fuzz(func(t *testing.T, content []byte, image, text string) {
		// The API server stores only UTF-8 in a pod.
		image, text = string([]rune(image)), string([]rune(text))
		secret := corev1.LocalObjectReference{Name: "secret"}
		pod := &corev1.Pod{Spec: corev1.PodSpec{ImagePullSecrets: []corev1.LocalObjectReference{secret}, Containers: []corev1.Container{{
			Image: image, Args: []string{text}, VolumeMounts: []corev1.VolumeMount{{Name: "v", SubPathExpr: text}},
			Env: []corev1.EnvVar{
				{Name: "A", ValueFrom: &corev1.EnvVarSource{SecretKeyRef: &corev1.SecretKeySelector{LocalObjectReference: secret, Key: corev1.DockerConfigJsonKey}}},
				{Name: "B", Value: text},
			},
		}}, Volumes: []corev1.Volume{{Name: "v", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}}}
		result := Pod(pod, placement, cluster, fakeSources{secrets: map[string]*corev1.Secret{
			secret.Name: {Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: content}},
		}})
		encoded, err := proto.Marshal(result.Pod)
		require.NoError(t, err)
		require.Less(t, len(encoded), maxResolvedBytes+4*len(text)+len(image)+4096)
	})
}
