package podspec

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// list repeats an item of a YAML list, with its number in place of #.
func list(count int, item string) string {
	var items []string
	for i := range count {
		items = append(items, strings.ReplaceAll(item, "#", fmt.Sprint(i)))
	}
	return "[" + strings.Join(items, ",") + "]"
}

func TestAPodMayHaveEachLimitAndNoMore(t *testing.T) {
	limited := func(resource, unit string) func(int) string {
		return func(n int) string {
			return fmt.Sprintf("containers: [{resources: {limits: {%s: %d%s}}}]", resource, n, unit)
		}
	}
	for _, test := range []struct {
		limit int
		unit  string
		spec  func(int) string
	}{
		{64, "containers", func(n int) string { return "initContainers: [{}], containers: " + list(n-1, "{}") }},
		{16, "different images", func(n int) string { return "containers: " + list(n, "{image: i#}") }},
		{256, "volumes", func(n int) string { return "volumes: " + list(n, "{emptyDir: {}}") }},
		{32, "service-account tokens", func(n int) string {
			return "volumes: " + list(n, "{projected: {sources: [{serviceAccountToken: {}}]}}")
		}},
		{256, "different ConfigMaps and Secrets", func(n int) string {
			return `imagePullSecrets: [{name: a}, {name: a}],
				volumes: [{secret: {secretName: b}}, {configMap: {name: b}}, {projected: {sources: [{secret: {name: c}}, {configMap: {name: c}}]}}],
				initContainers: [{env: [{valueFrom: {secretKeyRef: {name: d}}}, {valueFrom: {configMapKeyRef: {name: d}}}], envFrom: [{secretRef: {name: e}}]}],
				containers: [{envFrom: ` + list(n-8, "{configMapRef: {name: m#}}") + "}]"
		}},
		{64, "CPUs", limited("cpu", "")},
		{512, "GiB of memory", limited("memory", "Gi")},
		{8192, "GiB of ephemeral storage", limited("ephemeral-storage", "Gi")},
	} {
		assert.NoError(t, Check(podWith(t, test.spec(test.limit))), test.unit)
		assert.ErrorContains(t, Check(podWith(t, test.spec(test.limit+1))), fmt.Sprintf("a pod may have at most %d %s", test.limit, test.unit))
	}
}

func TestOnlyTheEphemeralContainerThatPassesTheLimitOfSourcesIsRefused(t *testing.T) {
	pod := podWith(t, "imagePullSecrets: "+list(maxSources-1, "{name: s#}")+
		", ephemeralContainers: [{envFrom: [{secretRef: {name: a}}]}, {envFrom: [{secretRef: {name: b}}]}, {}]")
	assert.NoError(t, Check(pod))
	assert.NoError(t, CheckEphemeral(pod, 0))
	assert.ErrorContains(t, CheckEphemeral(pod, 1), "at most 256 different ConfigMaps and Secrets")
	assert.NoError(t, CheckEphemeral(pod, 2))
}
