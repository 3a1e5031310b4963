package clusternet

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestPolicyCompiles(t *testing.T) {
	namespaces := []*corev1.Namespace{
		parse[corev1.Namespace](t, `metadata: {name: shop}`), parse[corev1.Namespace](t, `metadata: {name: ops, labels: {team: ops}}`),
	}
	pods := map[string][]*corev1.Pod{}
	for _, text := range []string{
		`{metadata: {namespace: shop, labels: {role: db}}, spec: {containers: [{ports: [{name: sql, containerPort: 5432}]}]}, status: {podIP: 10.0.0.1}}`,
		`{metadata: {namespace: shop, labels: {role: web}}, status: {podIP: 10.0.0.2}}`,
		`{metadata: {namespace: shop, labels: {role: web}}, status: {podIP: 10.0.0.8, phase: Failed}}`,
		`{metadata: {namespace: shop, labels: {role: web}}, spec: {hostNetwork: true}, status: {podIP: 192.0.2.1}}`,
		`{metadata: {namespace: ops, labels: {role: web}}, spec: {containers: [{ports: [{name: sql, containerPort: 3306}]}]}, status: {podIP: 10.0.1.3}}`,
		`{metadata: {namespace: ops}, status: {podIP: 10.0.1.4}}`,
	} {
		pod := parse[corev1.Pod](t, text)
		pods[pod.Namespace] = append(pods[pod.Namespace], pod)
	}

	for spec, want := range map[string]string{
		`podSelector: {matchLabels: {role: web}}, policyTypes: [Ingress]`:                                                                   "in open; out open",
		`policyTypes: [Ingress, Egress]`:                                                                                                    "in []; out []",
		`policyTypes: [Ingress], ingress: [{}]`:                                                                                             "in [anyone]; out open",
		`policyTypes: [Ingress], ingress: [{from: [{podSelector: {matchLabels: {role: web}}}]}]`:                                            "in [[10.0.0.2:0]]; out open",
		`policyTypes: [Ingress], ingress: [{from: [{namespaceSelector: {matchLabels: {team: ops}}}]}]`:                                      "in [[10.0.1.3:0 10.0.1.4:0]]; out open",
		`policyTypes: [Ingress], ingress: [{from: [{namespaceSelector: {}, podSelector: {matchLabels: {role: web}}}]}]`:                     "in [[10.0.0.2:0 10.0.1.3:0]]; out open",
		`policyTypes: [Ingress], ingress: [{ports: [{port: sql}, {protocol: UDP}, {port: 10, endPort: 20}]}]`:                               "in [anyone 17/0-65535 6/10-20 6/5432-5432]; out open",
		`policyTypes: [Ingress], ingress: [{ports: [{port: absent}]}, {ports: [{port: sql, protocol: UDP}]}]`:                               "in []; out open",
		`policyTypes: [Ingress], ingress: [{from: [{ipBlock: {cidr: "::/0"}}]}]`:                                                            "in []; out open",
		`policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.1.0/24]}}], ports: [{port: 53, protocol: UDP}]}]`: "in open; out [10.0.0.0/8-[10.0.1.0/24] 17/53-53]",
		`policyTypes: [Egress], egress: [{ports: [{port: sql}]}]`:                                                                           "in open; out [[10.0.0.1:5432 10.0.1.3:3306]]",
		`policyTypes: [Egress], egress: [{to: [{ipBlock: {cidr: 10.0.1.0/24}}], ports: [{port: sql}]}]`:                                     "in open; out [[10.0.1.3:3306]]",
	} {
		policy := parse[networkingv1.NetworkPolicy](t, `{metadata: {namespace: shop}, spec: {`+spec+`}}`)
		members := map[string]string{}
		for _, set := range setsOf(policy) {
			members[set.name()] = fmt.Sprint(describe(set.members(namespaces, func(namespace string) []*corev1.Pod { return pods[namespace] })))
		}
		compiled := compilePolicy(pods["shop"][0], []*networkingv1.NetworkPolicy{policy})
		require.Equal(t, want, "in "+show(compiled.GetIngress(), members)+"; out "+show(compiled.GetEgress(), members), spec)
	}
}

func show(allowance *podv1.Allowance, members map[string]string) string {
	if allowance == nil {
		return "open"
	}
	var words []string
	for _, rule := range allowance.Rules {
		switch block := rule.GetBlock(); {
		case rule.Peer == nil:
			words = append(words, "anyone")
		case block != nil:
			words = append(words, fmt.Sprintf("%s-%s", block.Prefix, block.Except))
		default:
			words = append(words, members[rule.GetAddressSet()+rule.GetEndpointSet()])
		}
		for _, ports := range rule.Ports {
			words = append(words, fmt.Sprintf("%d/%d-%d", ports.Protocol, ports.First, ports.Last))
		}
	}
	return "[" + strings.Join(words, " ") + "]"
}

func TestPoliciesAddUp(t *testing.T) {
	compiled := compilePolicy(&corev1.Pod{}, []*networkingv1.NetworkPolicy{
		parse[networkingv1.NetworkPolicy](t, `{metadata: {name: b}, spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 2}]}]}}`),
		parse[networkingv1.NetworkPolicy](t, `{metadata: {name: c}, spec: {policyTypes: [Ingress]}}`),
		parse[networkingv1.NetworkPolicy](t, `{metadata: {name: a}, spec: {policyTypes: [Ingress], ingress: [{ports: [{port: 1}]}]}}`),
	})
	require.Equal(t, "[anyone 6/1-1 anyone 6/2-2]", show(compiled.Ingress, nil))
	require.Nil(t, compiled.Egress)
}

func TestAPolicyWithTooManyRulesAdmitsNothing(t *testing.T) {
	policy := func(name string, peers, ports int) *networkingv1.NetworkPolicy {
		return parse[networkingv1.NetworkPolicy](t, fmt.Sprintf(`{metadata: {name: %s}, spec: {policyTypes: [Egress], egress: [{to: [%s], ports: [%s]}]}}`,
			name, strings.Repeat("{podSelector: {}},", peers), strings.Repeat("{port: 1},", ports)))
	}
	compiled := compilePolicy(&corev1.Pod{}, []*networkingv1.NetworkPolicy{policy("a", 100, 100), policy("b", 1, 1)})
	require.Len(t, compiled.Egress.Rules, 100)
	require.Equal(t, []string{"b"}, compiled.TooLarge)

	large := policy("large", 100, 101)
	compiled = compilePolicy(&corev1.Pod{}, []*networkingv1.NetworkPolicy{large})
	require.Equal(t, "[]", show(compiled.Egress, nil))
	require.Equal(t, []string{"large"}, compiled.TooLarge)
	require.Empty(t, setsOf(large))
}
