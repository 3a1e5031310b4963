//go:build e2e

package e2e

import (
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/conformance"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestConformance(t *testing.T) {
	e := harness.Plain(t)
	onPool := harness.OnPool(&corev1.Pod{}, harness.DefaultPool)
	stock, pool := conformanceSide(e, "stock", harness.OnRealNode(&corev1.Pod{})), conformanceSide(e, "pool", onPool)
	conformance.PushImages(t, e.PushAddress())
	private, _ := servePrivateRegistry(e)
	e.On(devcluster.RealNode, "install", "-D", e.Dir.CAFile(), "/etc/containerd/dev-hosts/"+private+"/ca.crt")
	cases, err := conformance.Load("conformance/testdata")
	require.NoError(t, err)

	// These cases mostly idle, two of them because a stock kubelet looks at volumes once a minute. They take no turn.
	mostlyWaiting := []string{"volume-updates", "empty-dir-limit", "deadline", "grace-period"}
	turns := make(chan struct{}, 4)
	var running sync.WaitGroup
	for _, c := range cases {
		running.Go(func() {
			if !slices.Contains(mostlyWaiting, c.Name) {
				turns <- struct{}{}
				defer func() { <-turns }()
			}
			t.Run(c.Name, func(t *testing.T) {
				if err := c.Run(t.Context(), stock, pool, harness.Patience); err != nil {
					t.Error(err)
				}
			})
		})
	}
	running.Wait()
}

// conformanceSide returns a new namespace whose pods go where target does.
func conformanceSide(e *harness.Env, name string, target *corev1.Pod) conformance.Side {
	in := e.In(e.NewNamespace(nil))
	return conformance.Side{
		Name: name, Namespace: in.Namespace, Kube: e.Kube, Kubectl: in.KubectlCommand,
		NodeSelector: target.Spec.NodeSelector, Tolerations: target.Spec.Tolerations,
	}
}
