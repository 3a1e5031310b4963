package translate

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
)

func pullSecret(auths string) *corev1.Secret {
	return &corev1.Secret{Type: corev1.SecretTypeDockerConfigJson, Data: map[string][]byte{corev1.DockerConfigJsonKey: []byte(`{"auths": {` + auths + `}}`)}}
}

func TestCredentialsGoOnlyToTheirRegistry(t *testing.T) {
	keys := keyring{}
	require.NoError(t, keys.add(pullSecret(`
		"https://index.docker.io/v1/": {"username": "hub"}, "docker.io/team": {"username": "hub-team"},
		"example.com": {"username": "plain"}, "http://example.com/v2/team": {"username": "team"},
		"example.com:5000": {"username": "port"}, "*.example.com": {"username": "wild"}, "localhost": {"username": "local"}`)))
	for image, want := range map[string][]string{
		"busybox":                         {"hub"},
		"index.docker.io/other/app:1":     {"hub"},
		"team/app":                        {"hub-team"},
		"example.com/app:1":               {"plain"},
		"example.com/team/app@sha256:abc": {"team", "plain"},
		"example.com:5000/app":            {"port"},
		"eu.example.com/app":              {"wild"},
		"localhost/app":                   {"local"},
		"a.eu.example.com/app":            nil,
		"example.com.other.test/app":      nil,
		"other.test/example.com":          nil,
		"localhost:5000/app":              nil,
	} {
		var users []string
		for _, credential := range keys.lookup(image) {
			users = append(users, credential.Username)
		}
		assert.Equal(t, want, users, image)
	}
}

func TestUnusablePullSecretsOnlyWarn(t *testing.T) {
	secrets := fakeSources{secrets: map[string]*corev1.Secret{
		"old":    {Type: corev1.SecretTypeDockercfg, Data: map[string][]byte{corev1.DockerConfigKey: []byte(`{"r.test": {"auth": "dTpwOnE="}}`)}},
		"opaque": {Type: corev1.SecretTypeOpaque},
		"broken": pullSecret(`hunter2`),
		"auth":   pullSecret(`"r.test": {"auth": "hunter2"}`),
	}}
	result := Pod(podWith(t, `containers: [{image: r.test/app}],
		imagePullSecrets: [{name: absent}, {name: opaque}, {name: broken}, {name: auth}, {}, {name: old}]`), placement, cluster, secrets)
	assert.False(t, result.Held)
	assertProto(t, `reference: "r.test/app" pull_policy: PULL_POLICY_IF_NOT_PRESENT credentials {username: "u" password: "p:q"}`, result.Pod.Containers[0].Image)
	require.Len(t, result.Warnings, 4)
	for _, warning := range result.Warnings {
		assert.Equal(t, "FailedToRetrieveImagePullSecret", warning.Reason)
		assert.NotContains(t, warning.Message, "hunter2")
	}
}
