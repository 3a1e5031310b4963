//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// makeInstall returns the bin directory of a new tree. The tests' own build is not repeated under them.
func makeInstall(e *harness.Env) string {
	prefix, err := os.MkdirTemp(string(e.Dir), "prefix-")
	require.NoError(e.T, err)
	e.T.Cleanup(func() { _ = os.RemoveAll(prefix) })
	require.NoError(e.T, os.Chmod(prefix, 0o755))
	e.Must(exec.Command("make", "--directory="+harness.Checkout(), "--old-file=build", "install", "PREFIX="+prefix, "DESTDIR="))
	return filepath.Join(prefix, "bin")
}

// joinFromTree pipes the plugin's join command into a new machine's shell, and runs the installed
// hostd there in systemd's place.
func joinFromTree(operator pluginUser, pool string) string {
	e := operator.e
	name, err := e.AddBareMachine(e.T.Context())
	require.NoError(e.T, err)
	e.T.Cleanup(func() {
		assert.NoError(e.T, e.RemoveMachine(context.Background(), name))
		e.Kubectl("delete", "vmhost", name, "--ignore-not-found")
	})
	settings := fmt.Sprintf("allow-emulation: true\ncpu: 2\nmemory: 1Gi\ndisk: 20Gi\nwarm-vms: 0\nregistry-ca-file: %s\n", e.Dir.CAFile())
	e.On(name, "sh", "-ec", `mkdir -p /etc/vmpool; printf %s "$1" > /etc/vmpool/hostd.yaml; ln -sf /bin/true /usr/local/bin/systemctl`, "sh", settings)

	shell := e.CommandOn(name, "sh", "-c", `PATH=$1:$PATH exec sh`, "sh", operator.bin)
	shell.Stdin = strings.NewReader(operator.run("join-command", "--pool="+pool))
	assert.Contains(e.T, e.Must(shell), "hostd is started")
	bareHost{Env: e, name: name}.start(e.CommandOn(name, "sh", "-c", `cd / && exec "$1"/hostd`, "sh", operator.bin))
	return name
}

func TestHelmPluginAndHostdRunFromAnInstalledTree(t *testing.T) {
	e := harness.Helm(t)
	const pool = harness.SecondPool
	operator := poolUser(e, pool, "operator")
	operator.bin = makeInstall(e)
	node := e.Hosts(pool, 1)[0]
	t.Cleanup(func() {
		e.Kubectl("label", "node", node, api.LabelHostOf+"="+pool, "--overwrite")
		awaitHostReady(e, node)
		administrator(e).run("uncordon", node)
	})
	assert.Contains(t, e.Must(operator.kubectl("__complete", "vmpool", "dr")), "drain\t")
	assert.Contains(t, e.Must(operator.kubectl("__complete", "vmpool", "drain", "")), node+"\n")

	bare := joinFromTree(operator, pool)
	e.Kubectl("cordon", node)
	assert.Contains(t, operator.refused("uncordon", node), "kubectl uncordon "+node)
	e.Kubectl("uncordon", node)
	operator.run("cordon", node)
	require.Equal(t, bare, harness.HostOf(e.Start(harness.OnPool(harness.Pod("tenant", remembering), pool))))
	drawn := drawnBy(e, "tenant")

	assert.Equal(t, node+" is removed from pool second", operator.run("remove", node))
	assert.ErrorContains(t, e.TryKubectl("get", "vmhost", node).Err, "NotFound")
	assert.NotContains(t, e.Kubectl("get", "node", node, "--show-labels"), "vmpool.io/host")

	e.Must(operator.kubectl("label", "node", node, api.LabelHostOf+"="+pool))
	awaitHostReady(e, node)
	assert.Contains(t, operator.run("remove", bare), "hostd cleanup")
	assert.ErrorContains(t, e.TryKubectl("get", "vmhost", bare).Err, "NotFound")
	assert.Equal(t, node, harness.HostOf(e.GetPod("tenant")))
	assertRemembers(e, "tenant", drawn)
	e.Kubectl("delete", "pod", "tenant")
}
