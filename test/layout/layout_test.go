// Package layout holds the rules for what may import what.
package layout

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/vmpool/vmpool/"

// dependencies maps each package of the module to all that it links. The module's own paths are relative.
func dependencies(t *testing.T) map[string][]string {
	output, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"...").Output()
	require.NoError(t, err)
	all := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(output), module, "./")) {
		paths := strings.Fields(line)
		all[paths[0]] = paths[1:]
	}
	return all
}

func under(path string, roots ...string) bool {
	return slices.ContainsFunc(roots, func(root string) bool { return path == root || strings.HasPrefix(path, root+"/") })
}

func TestImports(t *testing.T) {
	public := []string{"./scheduler", "./membership", "./hostclient", "./kubelet", "./snapshot"}
	kubernetesClient := []string{"k8s.io/client-go", "k8s.io/api", "./api/v1alpha1"}
	packages := dependencies(t)
	for _, rule := range []struct {
		from, never []string
		because     string
	}{
		{[]string{"./api"}, append(public, "./internal", "./cmd"), "the API stands alone"},
		{public, []string{"./internal", "./cmd"}, "public packages are usable from other modules"},
		{[]string{"./cmd", "./internal"}, []string{"./test"}, "tests are not part of the product"},
		{[]string{"./cmd/pool", "./internal/pool"}, []string{"./internal/host", "./internal/qemu", "./internal/network"}, "the controller meets hosts only over gRPC"},
		{[]string{"./cmd/hostd", "./internal/host"}, append(kubernetesClient, "./internal/pool"), "hosts hold no Kubernetes credentials"},
		{[]string{"./cmd/guest"}, append(kubernetesClient, "google.golang.org/grpc", "go.opentelemetry.io", "net/http/pprof", "./internal/host"), "every VM pays for the agent's size"},
		{[]string{"./cmd/kubectl-vmpool", "./internal/plugin"}, []string{"./hostclient", "./membership", "./internal/pki", "./internal/host"}, "the plugin acts through the Kubernetes API only"},
		{[]string{"./scheduler"}, []string{"k8s.io/client-go", "google.golang.org/grpc"}, "placement does no I/O"},
	} {
		checked := 0
		for path, linked := range packages {
			if !under(path, rule.from...) {
				continue
			}
			checked++
			for _, dependency := range linked {
				assert.False(t, under(dependency, rule.never...), "%s links %s, but %s", path, dependency, rule.because)
			}
		}
		assert.NotZero(t, checked, "no package is under %v", rule.from)
	}

	for path := range packages {
		assert.True(t, under(path, append(public, "./api", "./cmd", "./internal", "./deploy", "./test")...), "%s is a new public package: give it rules here", path)
		assert.NotRegexp(t, `/(utils?|common|types)$`, path, "name a package after its job")
	}
}
