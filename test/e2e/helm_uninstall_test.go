//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// uninstallAndReinstall removes a pool that has a VM on a bare host and one on a node, and then
// installs it again from the packaged chart.
func uninstallAndReinstall(bare bareHost, pool string) {
	e, t, release := bare.Env, bare.T, api.NodeName(pool)
	system := e.In(devcluster.Namespace)
	on := func(name, pool, selector, script string) *corev1.Pod {
		pod := harness.OnPool(harness.Pod(name, script), pool)
		pod.Annotations = map[string]string{api.AnnotationHostSelector: selector}
		return pod
	}
	// This one ignores its stop signal, and would take an hour.
	stubborn := on("stubborn", pool, "!kind", "trap '' TERM; sleep inf")
	stubborn.Spec.TerminationGracePeriodSeconds = new(int64(3600))
	e.Create(stubborn, harness.Pod("bystander", harness.Idle))
	stubborn = e.WaitReady("stubborn")
	node := harness.HostOf(stubborn)
	require.NotEmpty(t, e.VMProcess(stubborn))
	e.WaitReady("bystander")

	kept := func() []string {
		return []string{
			system.Kubectl("get", "secrets", release+"-keys", release+"-join", "--output=jsonpath={.items[*].data}"),
			e.Kubectl("get", "vmhost", bare.name, "--output=jsonpath={.spec}"),
			e.On(node, "find", "/var/lib/vmpool/"+pool+"/images", "-type", "f", "-size", "+100k"),
		}
	}
	before := kept()
	require.NotContains(t, before, "")
	devices := func(machine string) []string {
		return regexp.MustCompile(`\b(vxp\d+|vmp[0-9a-f]{8}):`).FindAllString(e.On(machine, "cat", "/proc/net/dev"), -1)
	}
	require.Len(t, devices(devcluster.RealNode), 2, "each pool's gateway has an overlay")
	values := filepath.Join(bare.dist, "values.yaml")
	require.NoError(t, os.WriteFile(values, []byte(e.Helm("get", "values", release, "--output=yaml")), 0o644))
	// The hook's settings are those of the installed release.
	e.Helm("upgrade", release, e.Chart(), "--reuse-values", "--set=uninstall.podGrace=2s")

	e.Helm("uninstall", release)

	assert.Empty(t, system.Kubectl("get", "events", "--field-selector=reason=UninstallIncomplete", "--output=jsonpath={.items[*].message}"))
	assert.Empty(t, e.Kubectl("get", "node,mutatingwebhookconfiguration,runtimeclass,clusterrole", release, "--ignore-not-found", "--output=name"))
	assert.Empty(t, e.Kubectl("get", "pods", "--all-namespaces", "--field-selector=spec.nodeName="+release, "--output=name"))
	assert.Empty(t, e.Kubectl("get", "nodes", "--selector="+api.LabelHostdOf+"="+pool, "--output=name"))
	assert.Empty(t, system.Kubectl("get", "pods,poddisruptionbudgets", "--selector="+api.LabelGuardOf+"="+pool, "--output=name"))
	expectKubectl(system, "", "get", "pods,jobs,serviceaccounts,clusterroles", "--selector="+api.LabelPool+"="+pool, "--output=name")
	for _, machine := range []string{node, bare.name} {
		// The bare host's hostd runs on, and with it its stock.
		isLeft := func(p harness.Process) bool { return p.IsQEMU() && (machine == node || !p.VM.Waiting) }
		assert.False(t, slices.ContainsFunc(e.Processes(machine), isLeft), "a VM is left on %s", machine)
		if machine != bare.name {
			assert.False(t, slices.ContainsFunc(e.Processes(machine), isKeeper), "a keeper is left on %s", machine)
		}
	}
	// The other pool's gateway keeps its own overlay on both nodes.
	for _, machine := range []string{node, devcluster.RealNode} {
		assert.Len(t, devices(machine), 1, machine)
	}
	assert.Equal(t, before, kept())
	assert.Equal(t, "bystander", e.Exec("bystander", "hostname"))

	e.Helm("install", release, bare.built("*.tgz"), "--values", values)
	awaitHostReady(e, node)
	awaitHostReady(e, bare.name)
	assert.Equal(t, before, kept())
	e.Create(on("node-again", pool, "!kind", "true"), on("bare-again", pool, "kind=bare", "true"))
	e.WaitPhase("node-again", corev1.PodSucceeded)
	e.WaitPhase("bare-again", corev1.PodSucceeded)
	e.Kubectl("delete", "pod", "bare-again")
}

func isKeeper(process harness.Process) bool { return process.Args[0] == "vmpool-keeper" }
