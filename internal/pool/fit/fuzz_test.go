package fit

import (
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
)

// FuzzHostRules checks that an annotation, which any user can write, gives only a few sound rules.
func FuzzHostRules(f *testing.F) {
	f.Add(`{"version":1,"podAffinity":[{"topologyKey":"zone","labelSelector":{"matchLabels":{"a":"b"}},"matchLabelKeys":["app"],"namespaceSelector":{}}]}`)
	f.Add(`{"version":1,"topologySpreadConstraints":[{"topologyKey":"zone","maxSkew":1,"minDomains":2,"whenUnsatisfiable":"DoNotSchedule"}]}`)
	f.Add(`{"version":2}`)
	f.Fuzz(func(t *testing.T, annotation string) {
		rules, _ := rulesOf(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Labels: map[string]string{"app": "web"}, Annotations: map[string]string{api.AnnotationHostRules: annotation},
		}}, nil)
		require.LessOrEqual(t, len(rules.Affinity)+len(rules.Spreads), maxRules)
		for _, term := range rules.Affinity {
			require.True(t, term.Key != "" && (term.NamespaceSelector != nil || len(term.Namespaces) > 0), term)
		}
		for _, spread := range rules.Spreads {
			require.True(t, spread.Key != "" && spread.MaxSkew > 0 && spread.MinDomains > 0, spread)
		}
	})
}
