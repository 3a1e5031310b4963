//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	promapi "github.com/prometheus/client_golang/api"
	promv1 "github.com/prometheus/client_golang/api/prometheus/v1"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/prometheus"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// startPrometheus scrapes every controller and host under the labels that the chart's ServiceMonitor
// gives, and evaluates the default pool's alerts. It returns once each target has been scraped.
func startPrometheus(e *harness.Env) promv1.API {
	const machine, address = string(devcluster.RoleControlPlane), "127.0.0.1:19090"
	programs, err := prometheus.Find(e.T.Context())
	require.NoError(e.T, err)
	dir, err := os.MkdirTemp(string(e.Dir), "prometheus-")
	require.NoError(e.T, err)
	e.T.Cleanup(func() { _ = os.RemoveAll(dir) })

	type section = map[string]any
	var targets []section
	for role, port := range map[devcluster.Role]string{devcluster.RoleController: "9810", devcluster.RoleHost: "9811"} {
		machines, err := e.Machines(e.T.Context(), role)
		require.NoError(e.T, err)
		for _, m := range machines {
			targets = append(targets, section{"targets": []string{net.JoinHostPort(m.Address.String(), port)}, "labels": section{"pool": m.Pool, "host": m.Name}})
		}
	}
	var rule struct{ Spec section }
	require.NoError(e.T, yaml.Unmarshal([]byte(renderTemplate(e, "alerts.yaml", "--set=prometheusRule.enabled=true")), &rule))
	for name, content := range map[string]section{"rules.yaml": rule.Spec, "prometheus.yaml": {
		"global":         section{"scrape_interval": "2s", "evaluation_interval": "2s"},
		"rule_files":     []string{"rules.yaml"},
		"scrape_configs": []section{{"job_name": "vmpool", "honor_labels": true, "static_configs": targets}},
	}} {
		text, err := yaml.Marshal(content)
		require.NoError(e.T, err)
		require.NoError(e.T, os.WriteFile(filepath.Join(dir, name), text, 0o644))
	}

	var log strings.Builder
	server := e.CommandOn(machine, programs.Server, "--config.file="+filepath.Join(dir, "prometheus.yaml"), "--storage.tsdb.path="+filepath.Join(dir, "data"), "--web.listen-address="+address)
	server.Stderr, server.WaitDelay = &log, time.Second
	require.NoError(e.T, server.Start())
	e.T.Cleanup(func() {
		_ = server.Process.Kill()
		if _ = server.Wait(); e.T.Failed() {
			e.T.Log(log.String())
		}
	})
	client, err := promapi.NewClient(promapi.Config{Address: "http://" + address, RoundTripper: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			return e.Dial(ctx, machine, network, address)
		},
	}})
	require.NoError(e.T, err)
	api := promv1.NewAPI(client)
	awaitSamples(e, api, fmt.Sprintf("sum(max_over_time(up[1h])) == %d", len(targets)))
	return api
}

// awaitSamples returns once a query gives a number.
func awaitSamples(e *harness.Env, api promv1.API, query string) {
	e.T.Helper()
	e.Eventually("a number from "+query, func() error {
		value, _, _, err := api.Query(e.T.Context(), query, time.Time{})
		if vector, _ := value.(model.Vector); err == nil && !slices.ContainsFunc(vector, func(s *model.Sample) bool { return !math.IsNaN(float64(s.Value)) }) {
			return fmt.Errorf("it gives %v", value)
		}
		return err
	})
}

func TestTheDashboardAndAlertsWorkOnARealPrometheus(t *testing.T) {
	e := harness.Plain(t)
	e.Hosts(harness.DefaultPool, 2)
	api := startPrometheus(e)
	// A histogram gives no number until something has happened.
	e.Start(harness.Pod("busy", harness.Idle))
	// A source that does not hear of its target's resumption at once records no pause.
	e.Eventually("a move whose pause is known", func() error {
		if said := administrator(e).run("move", "busy", patient); !strings.Contains(said, "with a pause of") {
			return fmt.Errorf("the plugin said %q", said)
		}
		return nil
	})
	for _, command := range []string{"hibernate", "wake"} {
		administrator(e).run(command, "busy", patient)
	}

	text, err := os.ReadFile(filepath.Join(e.Chart(), "files/dashboard.json"))
	require.NoError(t, err)
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct{ Expr, LegendFormat string }
		}
		Templating struct {
			List []struct{ Name, Query string }
		}
	}
	require.NoError(t, json.Unmarshal(text, &dashboard))
	require.NotEmpty(t, dashboard.Panels)
	variables := strings.NewReplacer("$pool", harness.DefaultPool, "$__rate_interval", "30m")
	for _, panel := range dashboard.Panels {
		assert.Equal(t, panel.Type == "row", len(panel.Targets) == 0, panel.Title)
		for _, target := range panel.Targets {
			// A legend's labels must be there too.
			query := variables.Replace(target.Expr)
			for _, label := range regexp.MustCompile(`\{\{(\w+)\}\}`).FindAllStringSubmatch(target.LegendFormat, -1) {
				query = fmt.Sprintf(`(%s) unless on (%s) vector(1)`, query, label[1])
			}
			awaitSamples(e, api, query)
		}
	}
	picker := regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).FindStringSubmatch(dashboard.Templating.List[1].Query)
	require.NotNil(t, picker)
	pools, _, _, err := api.LabelValues(t.Context(), picker[2], picker[1:2], time.Time{}, time.Time{})
	require.NoError(t, err)
	assert.Equal(t, model.LabelValues{harness.DefaultPool, harness.SecondPool}, pools)

	// promtool's tests make their series up, so each that an alert selects must be seen here.
	rules, err := api.Rules(t.Context(), nil)
	require.NoError(t, err)
	require.Len(t, rules.Groups, 1)
	for _, rule := range rules.Groups[0].Rules {
		alert := rule.(promv1.AlertingRule)
		assert.Empty(t, alert.LastError, alert.Name)
		selectors := regexp.MustCompile(`vmpool_\w+\{[^}]*\}`).FindAllString(alert.Query, -1)
		assert.NotEmpty(t, selectors, alert.Name)
		for _, selector := range selectors {
			awaitSamples(e, api, selector)
		}
	}
	if e.Kubectl("get", "vmhost", harness.HostOf(e.GetPod("busy")), "--output=jsonpath={.status.accelerator}") == "emulation" {
		awaitSamples(e, api, `ALERTS{alertname="VMPoolEmulationInUse", pool="default"}`)
	}
}
