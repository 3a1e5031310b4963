package webhook

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/api"
)

func TestRulesAboutHostsAreLiftedForPodsOfThePoolOnly(t *testing.T) {
	const rules = `affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: rack}]}},
topologySpreadConstraints: [{topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]`
	manifest := func(selector string) []byte {
		pod, err := yaml.YAMLToJSON([]byte(`{metadata: {annotations: {note: kept}}, spec: {nodeSelector: {` + selector + `}, ` + rules + `}}`))
		require.NoError(t, err)
		return pod
	}
	for selector, mutate := range map[string]mutation{"": sendToPool, "vmpool.io/pool: a": completeSelector} {
		patch, err := jsonpatch.DecodePatch(review(t, mutate, manifest(selector)).Patch)
		require.NoError(t, err)
		patched, err := patch.Apply(manifest(selector))
		require.NoError(t, err)
		var pod corev1.Pod
		require.NoError(t, json.Unmarshal(patched, &pod))
		assert.Empty(t, pod.Spec.TopologySpreadConstraints)
		assert.Empty(t, pod.Spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution)
		assert.Equal(t, "kept", pod.Annotations["note"])
		assert.JSONEq(t, `{"version": 1, "podAffinity": [{"topologyKey": "rack"}],
			"topologySpreadConstraints": [{"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]}`, pod.Annotations[api.AnnotationHostRules])
		assert.Nil(t, review(t, mutate, patched).Patch, "a second call changes nothing")
	}
	assert.Nil(t, review(t, completeSelector, manifest("vmpool.io/pool: b")).Patch)
}
