package translate

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/kubelet/podspec"
)

func TestVolumeFilesMayTakeTheirLimitAndNoMore(t *testing.T) {
	pod := podWith(t, `containers: [{volumeMounts: [{name: v}]}], volumes: [{name: v, secret: {secretName: s}}]`)
	overLimit := func(bytes int) string {
		secret := &corev1.Secret{Data: map[string][]byte{"key": make([]byte, bytes)}}
		return Pod(pod, placement, cluster, fakeSources{secrets: map[string]*corev1.Secret{"s": secret}}).OverLimit
	}
	assert.Empty(t, overLimit(maxResolvedBytes-1024))
	assert.Contains(t, overLimit(maxResolvedBytes), "at most 16 MiB")
}

func TestCredentialsCountForEachContainer(t *testing.T) {
	config := fmt.Appendf(nil, `{"auths": {"r.test": {"password": %q}}}`, strings.Repeat("x", 1<<20))
	secret := &corev1.Secret{Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: config}}
	pod := podWith(t, `imagePullSecrets: [{name: s}], containers: [`+strings.Repeat(`{image: r.test/a},`, 20)+`]`)
	result := Pod(pod, placement, cluster, fakeSources{secrets: map[string]*corev1.Secret{"s": secret}})
	assert.Equal(t, tooLarge, result.OverLimit)
	assert.Less(t, proto.Size(result.Pod), 8192)
}

func TestEphemeralContainersPastTheLimitAreLeftOut(t *testing.T) {
	for extra := range 3 {
		result := describe(t, `containers: [{}], ephemeralContainers: [`+strings.Repeat(`{},`, podspec.MaxEphemeralContainers+extra)+`]`)
		assert.Len(t, result.Pod.Containers, 1+podspec.MaxEphemeralContainers)
		assert.False(t, result.Held)
		require.Len(t, result.Warnings, min(extra, 1))
		if extra > 0 {
			assert.Equal(t, "spec.ephemeralContainers[64] is refused: a pod may have at most 64 ephemeral containers", result.Warnings[0].Message)
		}
	}
}
