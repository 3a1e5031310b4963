package translate

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"pgregory.net/rapid"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func variables(container *podv1.Container) map[string]string {
	out := map[string]string{}
	for _, variable := range container.Env {
		out[variable.Name] = string(variable.Value)
	}
	return out
}

func TestExpand(t *testing.T) {
	env := environment{"A": "1", "EMPTY": "", "NESTED": "$(A)"}
	for text, want := range map[string]string{
		"$(A)": "1", "x$(A)y$(A)": "x1y1", "$(EMPTY)": "", "$(NESTED)": "$(A)", "$(UNSET)": "$(UNSET)",
		"$$(A)": "$(A)", "$$$(A)": "$1", "$$": "$", "$": "$", "$A ${A}": "$A ${A}", "$(A": "$(A", "$()": "$()",
		"$(A$(A))": "$(A$(A))", "$($$": "$($", "$(A)$($($$": "1$($($", "é$é": "é$é",
	} {
		assert.Equal(t, want, new(translator).expand(text, env), text)
	}
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.RuneFrom([]rune("$()A"))).Draw(t, "text")
		require.Equal(t, text, new(translator).expand(strings.ReplaceAll(text, "$", "$$"), env))
	})
}

func TestEnvironmentOrderAndSources(t *testing.T) {
	container := describe(t, `containers: [{
		envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: keys}, prefix: S_}, {secretRef: {name: absent, optional: true}}],
		env: [
			{name: EARLY, value: $(LATE)-$(COLOUR)}, {name: LATE, value: late}, {name: COLOUR, value: blue},
			{name: KEY, valueFrom: {secretKeyRef: {name: keys, key: PASSWORD}}},
			{name: SIZE, valueFrom: {configMapKeyRef: {name: settings, key: absent, optional: true}}},
			{name: NONE, valueFrom: {configMapKeyRef: {name: absent, key: k, optional: true}}}],
		command: [$(COLOUR)], args: [$(KEY), $(NONE)]}]`).Pod.Containers[0]
	assert.Equal(t, map[string]string{
		"COLOUR": "blue", "SIZE": "9", "S_PASSWORD": "pw", "S_RAW": "\xff", "EARLY": "$(LATE)-red", "LATE": "late", "KEY": "pw",
	}, variables(container))
	assert.Equal(t, []string{"blue"}, container.Command)
	assert.Equal(t, []string{"pw", "$(NONE)"}, container.Args)
}

func TestDownwardVariables(t *testing.T) {
	for from, want := range map[string]string{
		`fieldRef: {fieldPath: metadata.name}`:                                            "web",
		`fieldRef: {fieldPath: metadata.namespace}`:                                       "shop",
		`fieldRef: {fieldPath: metadata.uid}`:                                             "uid-1",
		`fieldRef: {fieldPath: "metadata.labels['tier']"}`:                                "front",
		`fieldRef: {fieldPath: "metadata.annotations['absent']"}`:                         "",
		`fieldRef: {fieldPath: spec.nodeName}`:                                            "vmpool-a",
		`fieldRef: {fieldPath: spec.serviceAccountName}`:                                  "robot",
		`fieldRef: {fieldPath: status.podIP}`:                                             "10.208.0.5",
		`fieldRef: {fieldPath: status.podIPs}`:                                            "10.208.0.5",
		`fieldRef: {fieldPath: status.hostIP}`:                                            "192.0.2.1",
		`fieldRef: {fieldPath: status.hostIPs}`:                                           "192.0.2.1",
		`resourceFieldRef: {resource: requests.cpu}`:                                      "1",
		`resourceFieldRef: {resource: requests.cpu, divisor: 1m}`:                         "250",
		`resourceFieldRef: {resource: requests.memory}`:                                   "0",
		`resourceFieldRef: {resource: limits.cpu}`:                                        "2",
		`resourceFieldRef: {resource: limits.memory, divisor: 1Mi}`:                       "96",
		`resourceFieldRef: {resource: limits.hugepages-2Mi}`:                              "0",
		`resourceFieldRef: {resource: limits.ephemeral-storage, divisor: 1Gi}`:            "1",
		`resourceFieldRef: {resource: limits.memory, divisor: 1Mi, containerName: setup}`: "512",
	} {
		container := describe(t, `nodeName: vmpool-a, serviceAccountName: robot, initContainers: [{name: setup}], containers: [{name: main,
			resources: {requests: {cpu: 250m}, limits: {memory: 100M}}, env: [{name: V, valueFrom: {`+from+`}}]}]`).Pod.Containers[1]
		assert.Equal(t, map[string]string{"V": want}, variables(container), from)
	}
}

func TestConfigErrorsHoldOnlyTheirContainer(t *testing.T) {
	for container, want := range map[string]string{
		`envFrom: [{configMapRef: {name: absent}}]`:                                            `configmap "absent" not found`,
		`envFrom: [{secretRef: {name: unreadable, optional: true}}]`:                           "no answer",
		`env: [{name: A, valueFrom: {secretKeyRef: {name: keys, key: k}}}]`:                    "couldn't find key k in Secret shop/keys",
		`env: [{name: A, valueFrom: {configMapKeyRef: {name: settings, key: blob}}}]`:          "couldn't find key blob in ConfigMap shop/settings",
		`env: [{name: A, valueFrom: {fieldRef: {fieldPath: spec.nope}}}]`:                      "unsupported fieldPath: spec.nope",
		`envFrom: [{secretRef: {name: keys}}], args: [$(RAW)]`:                                 "not UTF-8",
		`envFrom: [{secretRef: {name: keys}}], volumeMounts: [{name: v, subPathExpr: $(RAW)}]`: "not UTF-8",
		`volumeMounts: [{name: v, subPathExpr: $(B)/$(A)}]`:                                    "missing value for A, B",
		`env: [{name: A, value: ..}], volumeMounts: [{name: v, subPathExpr: a/$(A)/b}]`:        "contains '..'",
		`env: [{name: A, value: /etc}], volumeMounts: [{name: v, subPathExpr: $(A)}]`:          "absolute",
	} {
		result := describe(t, `containers: [{`+container+`}, {}]`)
		assert.Contains(t, result.Pod.Containers[0].ConfigError, want)
		assert.Empty(t, result.Pod.Containers[1].ConfigError)
		assert.False(t, result.Held)
	}
}

func TestServiceLinks(t *testing.T) {
	service := func(name, address string) *corev1.Service {
		return &corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.ServiceSpec{
			ClusterIP: address, Ports: []corev1.ServicePort{{Name: "dns-udp", Port: 53, Protocol: corev1.ProtocolUDP}},
		}}
	}
	linked := fakeSources{services: []*corev1.Service{service("my-dns", "fd00::1"), service("headless", "None"), service("external", "")}}
	pod := podWith(t, `containers: [{env: [{name: MY_DNS_SERVICE_PORT, value: "5$(MY_DNS_SERVICE_PORT)"}]}]`)
	assert.Equal(t, map[string]string{
		"MY_DNS_SERVICE_HOST": "fd00::1", "MY_DNS_SERVICE_PORT": "553", "MY_DNS_SERVICE_PORT_DNS_UDP": "53",
		"MY_DNS_PORT": "udp://[fd00::1]:53", "MY_DNS_PORT_53_UDP": "udp://[fd00::1]:53",
		"MY_DNS_PORT_53_UDP_PROTO": "udp", "MY_DNS_PORT_53_UDP_PORT": "53", "MY_DNS_PORT_53_UDP_ADDR": "fd00::1",
	}, variables(Pod(pod, placement, cluster, linked).Pod.Containers[0]))

	pod.Spec.EnableServiceLinks = new(false)
	assert.Len(t, Pod(pod, placement, cluster, linked).Pod.Containers[0].Env, 1)
}
