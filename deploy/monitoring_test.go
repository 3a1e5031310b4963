//go:build integration

package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/internal/devcluster/prometheus"
)

type prometheusRule struct {
	metav1.PartialObjectMetadata
	Spec struct {
		Groups []struct {
			Name  string      `json:"name"`
			Rules []alertRule `json:"rules"`
		} `json:"groups"`
	} `json:"spec"`
}

type alertRule struct {
	Alert       string            `json:"alert"`
	Expr        string            `json:"expr"`
	For         string            `json:"for,omitempty"`
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
}

func TestAlertsPassPromtool(t *testing.T) {
	programs, err := prometheus.Find(t.Context())
	require.NoError(t, err)
	rule := object[prometheusRule](t, render(t, "{pool: blue, prometheusRule: {enabled: true}}"), "PrometheusRule/vmpool-blue")
	rules, err := yaml.Marshal(rule.Spec)
	require.NoError(t, err)
	tests, err := os.ReadFile("testdata/alerts_test.yaml")
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "rules.yaml"), rules, 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "tests.yaml"), tests, 0o644))

	for _, arguments := range [][]string{{"check", "rules", "--lint-fatal", "rules.yaml"}, {"test", "rules", "tests.yaml"}} {
		promtool := exec.CommandContext(t.Context(), programs.Promtool, arguments...)
		promtool.Dir = dir
		output, err := promtool.CombinedOutput()
		assert.NoError(t, err, "%s", output)
		assert.Contains(t, string(output), "SUCCESS")
	}
	manual, err := os.ReadFile("../docs/monitoring.md")
	require.NoError(t, err)
	require.NotEmpty(t, rule.Spec.Groups[0].Rules)
	for _, alert := range rule.Spec.Groups[0].Rules {
		assert.Contains(t, string(tests), "- alertname: "+alert.Alert+"\n", "no test makes it fire")
		assert.Contains(t, string(manual), "`"+alert.Alert+"`")
	}
}

func TestAlertsCanBeLabelledAndLeftOut(t *testing.T) {
	rule := object[prometheusRule](t, render(t, `
pool: "1"
prometheusRule: {enabled: true, labels: {release: ours}, alertLabels: {team: a, severity: page}, disabled: [VMPoolNoLeader]}`), "PrometheusRule/vmpool-1")
	assert.Equal(t, "ours", rule.Labels["release"])
	require.NotEmpty(t, rule.Spec.Groups[0].Rules)
	for _, alert := range rule.Spec.Groups[0].Rules {
		assert.NotEqual(t, "VMPoolNoLeader", alert.Alert)
		assert.Equal(t, map[string]string{"pool": "1", "team": "a", "severity": "page"}, alert.Labels)
	}
	_, err := tryRender(t, "prometheusRule: {enabled: true, disabled: [NoLeader]}", "--set=image.registry=registry.test/vmpool")
	assert.ErrorContains(t, err, `prometheusRule.disabled has "NoLeader", but the alerts are VMPoolNoLeader, `)
}

func TestTheDashboardArrivesUnchangedAndItsLabelsAreScraped(t *testing.T) {
	rendered := render(t, "{pool: blue, dashboard: {enabled: true}, serviceMonitor: {enabled: true}}")
	dashboard := object[corev1.ConfigMap](t, rendered, "ConfigMap/vmpool-blue-dashboard")
	assert.Equal(t, "1", dashboard.Labels["grafana_dashboard"])
	assert.Equal(t, string(chartFile(t, "files/dashboard.json")), dashboard.Data["vmpool.json"])

	var monitor struct {
		Spec struct {
			Endpoints []struct{ Relabelings []map[string]any }
		}
	}
	require.NoError(t, yaml.Unmarshal(rendered["ServiceMonitor/vmpool-blue"], &monitor))
	assert.Equal(t, []map[string]any{
		{"action": "replace", "targetLabel": "pool", "replacement": "blue"},
		{"action": "replace", "targetLabel": "host", "sourceLabels": []any{"__meta_kubernetes_pod_node_name"}},
	}, monitor.Spec.Endpoints[0].Relabelings)
}
