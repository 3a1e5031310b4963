//go:build integration

package deploy

import (
	"maps"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
)

var (
	helpLine    = regexp.MustCompile(`(?m)^ +(?:-\w, )?--([a-z0-9-]+) .*?(?:\(default "?([^:][^ "]*)"?\))?$`)
	capitalised = regexp.MustCompile(`[A-Z]`)
)

// flagsOf returns a program's flags and their defaults. It also has the program parse the arguments.
func flagsOf(t *testing.T, program string, arguments []string) map[string]string {
	expand := strings.NewReplacer("$(POD_IP)", "192.0.2.1", "$(NODE_IP)", "192.0.2.1", "$(NODE_NAME)", "node", "$(CA_FINGERPRINT)", strings.Repeat("0", 64))
	command := []string{"run", "-buildvcs=false", "-ldflags=-s -w", "../cmd/" + program}
	for _, argument := range arguments {
		command = append(command, expand.Replace(argument))
	}
	help, err := exec.CommandContext(t.Context(), "go", append(command, "--help")...).CombinedOutput()
	require.NoError(t, err, "%s", help)
	flags := map[string]string{}
	for _, match := range helpLine.FindAllStringSubmatch(string(help), -1) {
		flags[match[1]] = match[2]
	}
	return flags
}

func TestSettingsAreTheProgramsFlags(t *testing.T) {
	rendered := render(t, `{image: {pullSecrets: [a]}, controller: {servingCertificateSecret: a, clientCA: a, snapshotRegistryCA: a, settings: {snapshotRegistry: a.test/b}}, hostd: {registryCA: a}}`)
	for _, test := range []struct {
		component, program string
		arguments          []string
		// unused are flags that make no sense in the chart's pods.
		unused []string
		// differing are settings whose default in the chart is deliberately not the program's.
		differing []string
	}{{
		component: "controller", program: "pool",
		arguments: object[appsv1.Deployment](t, rendered, "Deployment/vmpool-default").Spec.Template.Spec.Containers[0].Args,
		unused:    []string{"help", "version", "kubeconfig"},
	}, {
		component: "hostd", program: "hostd",
		arguments: object[appsv1.DaemonSet](t, rendered, "DaemonSet/vmpool-default-hostd").Spec.Template.Spec.Containers[0].Args,
		unused:    []string{"help", "version", "config", "bundle"},
		differing: []string{"reserve-cpu", "reserve-memory", "log-dir"},
	}} {
		t.Run(test.program, func(t *testing.T) {
			flags := flagsOf(t, test.program, test.arguments)
			covered := map[string]bool{}
			for _, argument := range append(test.unused, test.arguments...) {
				name, _, _ := strings.Cut(strings.TrimPrefix(argument, "--"), "=")
				covered[name] = true
			}
			for _, value := range chartValues(t) {
				if !slices.Equal(value.path[:len(value.path)-1], []string{test.component, "settings"}) {
					continue
				}
				name := strings.ToLower(capitalised.ReplaceAllString(value.key.Value, "-$0"))
				covered[name] = true
				if ours, theirs := value.value.Value, flags[name]; ours != "" && theirs != "" && !slices.Contains(test.differing, name) {
					// Go prints 168h as 168h0m0s, and a level in capitals.
					assert.Contains(t, []string{ours, ours + "0s", ours + "0m0s"}, strings.Replace(theirs, "INFO", "info", 1), "the default of --%s", name)
				}
			}
			assert.ElementsMatch(t, slices.Collect(maps.Keys(flags)), slices.Collect(maps.Keys(covered)), "the program's flags (A) and the chart's (B)")
		})
	}
	hook := object[batchv1.Job](t, rendered, "Job/vmpool-default-uninstall").Spec.Template.Spec.Containers[0].Args
	assert.Contains(t, flagsOf(t, "pool", hook), "pod-grace")
}
