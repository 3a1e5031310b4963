package fit

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/scheduler"
)

var onNode = map[string]string{"region": "north"}

func podWith(t *testing.T, spec string) *corev1.Pod {
	pod := &corev1.Pod{}
	require.NoError(t, yaml.UnmarshalStrict([]byte(`{metadata: {namespace: ns, labels: {app: web, hash: x, tenant: t}}, spec: {`+spec+`}}`), pod))
	return pod
}

const (
	web       = `labelSelector: {matchLabels: {app: web}}`
	everyRule = `affinity: {
  podAffinity: {
    requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone, ` + web + `, mismatchLabelKeys: [tenant]}, {topologyKey: region, ` + web + `}],
    preferredDuringSchedulingIgnoredDuringExecution: [{weight: 5, podAffinityTerm: {topologyKey: rack, namespaces: [other]}}]},
  podAntiAffinity: {
    requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, ` + web + `, namespaceSelector: {}}],
    preferredDuringSchedulingIgnoredDuringExecution: [{weight: 7, podAffinityTerm: {topologyKey: rack, ` + web + `}}]}},
topologySpreadConstraints: [
  {topologyKey: rack, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, nodeAffinityPolicy: Ignore, ` + web + `},
  {topologyKey: region, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, ` + web + `},
  {topologyKey: zone, maxSkew: 2, minDomains: 3, whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor, matchLabelKeys: [hash, absent], ` + web + `}]`
)

func TestRulesAreTheSameAfterTheyAreLifted(t *testing.T) {
	term := func(key, selector string) scheduler.Term {
		pods, err := labels.Parse(selector)
		require.NoError(t, err)
		return scheduler.Term{Key: key, Pods: pods, Namespaces: []string{"ns"}}
	}
	anywhere := term("kubernetes.io/hostname", "app=web")
	anywhere.Namespaces, anywhere.NamespaceSelector = nil, labels.Everything()
	want := fmt.Sprint(scheduler.Rules{
		Affinity:     []scheduler.Term{term("zone", "app=web,tenant notin (t)")},
		AntiAffinity: []scheduler.Term{anywhere},
		Preferred:    []scheduler.Preference{{Term: scheduler.Term{Key: "rack", Namespaces: []string{"other"}}, Weight: 5}, {Term: term("rack", "app=web"), Weight: -7}},
		Spreads: []scheduler.SpreadRule{
			{Term: term("rack", "app=web"), MaxSkew: 1, MinDomains: 1, AnyHost: true},
			{Term: term("zone", "app=web,hash in (x)"), MaxSkew: 2, MinDomains: 3, Required: true, ReadyOnly: true},
		},
	})
	pod := podWith(t, everyRule)
	for _, changes := range []bool{true, false} {
		request, err := Requester{NodeLabels: onNode}.Request(pod)
		require.NoError(t, err)
		assert.Equal(t, want, fmt.Sprint(request.Pod.Rules))
		assert.Equal(t, changes, Lift(pod, onNode))
	}
	required := pod.Spec.Affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	require.Len(t, required, 1)
	assert.Equal(t, "region", required[0].TopologyKey, "a key of the Node is kube-scheduler's")
	assert.Len(t, pod.Spec.TopologySpreadConstraints, 2)

	again := podWith(t, everyRule)
	again.Annotations = map[string]string{api.AnnotationHostRules: pod.Annotations[api.AnnotationHostRules]}
	Lift(again, onNode)
	assert.Equal(t, pod, again, "a rule is not listed twice")
}

func TestFaultyRulesAreNamedAndNotLifted(t *testing.T) {
	const good = `{topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule`
	for want, test := range map[string]struct{ spread, annotation string }{
		"maxSkew":              {spread: `{topologyKey: rack, whenUnsatisfiable: DoNotSchedule}`},
		"whenUnsatisfiable is": {spread: `{topologyKey: rack, maxSkew: 1}`},
		"neither Honor":        {spread: good + `, nodeTaintsPolicy: Maybe}`},
		"no label's key":       {spread: `{maxSkew: 1, whenUnsatisfiable: DoNotSchedule}`},
		"not a valid label":    {spread: good + `, labelSelector: {matchExpressions: [{key: a, operator: Near}]}}`},
		"32 such rules":        {spread: strings.Repeat(good+`}, `, maxRules)},
		"invalid character":    {annotation: `zone`},
		"unknown field":        {annotation: `{"version": 1, "spread": []}`},
		"its version is 2":     {annotation: `{"version": 2}`},
	} {
		pod := podWith(t, `topologySpreadConstraints: [`+good+`}, `+test.spread+`]`)
		if test.annotation != "" {
			pod.Annotations = map[string]string{api.AnnotationHostRules: test.annotation}
		}
		request, err := Requester{}.Request(pod)
		assert.ErrorContains(t, err, want)
		assert.NotEmpty(t, request.Pod.Rules.Spreads, "%s: the sound rule still counts", want)
		assert.False(t, Lift(pod, nil), want)
	}
}
