package plugin

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/cli-runtime/pkg/genericiooptions"
)

const (
	nodesPath  = "/api/v1/nodes"
	leasePath  = "/apis/coordination.k8s.io/v1/namespaces/pools/leases/vmpool-blue"
	secretPath = "/api/v1/namespaces/pools/secrets/vmpool-blue-join"
	joinPath   = "/api/v1/namespaces/pools/services/vmpool-blue-join"
	poolNode   = `{"metadata": {"name": "vmpool-blue", "labels": {"vmpool.io/pool": "blue"}, "annotations":
		{"vmpool.io/namespace": "pools", "vmpool.io/largest-pod": "none", "vmpool.io/default-size": "cpu=2,memory=1Gi,ephemeral-storage=1Gi"}}}`
	runningPod = `{"metadata": {"namespace": "default", "name": "web"}, "spec": {"nodeName": "vmpool-blue", "containers": [{"name": "main"}]},
		"status": {"phase": "Running", "podIP": "10.0.0.2", "conditions": [{"type": "Ready", "status": "True"},
		{"type": "vmpool.io/Placed", "status": "True", "reason": "Placed", "message": "host a, generation 1"}]}}`
)

func list(items ...string) string { return `{"items": [` + strings.Join(items, ",") + `]}` }

// run runs a command line against an API server that has the pool "blue" and these objects, by path.
func run(t *testing.T, objects map[string]string, args ...string) (stdout, stderr string) {
	empty := map[string]string{nodesPath: list(poolNode), "/api/v1/pods": list(), "/apis/vmpool.io/v1alpha1/vmhosts": list()}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		for _, known := range []map[string]string{objects, empty} {
			if body, found := known[r.URL.Path]; found {
				fmt.Fprint(w, body)
				return
			}
		}
		http.NotFound(w, r)
	}))
	defer server.Close()
	return runWith(t, fmt.Sprintf(`{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q}}]}`, server.URL), args...)
}

func runWith(t *testing.T, kubeconfig string, args ...string) (stdout, stderr string) {
	path := filepath.Join(t.TempDir(), "kubeconfig")
	require.NoError(t, os.WriteFile(path, []byte(kubeconfig), 0o600))
	streams, _, out, errOut := genericiooptions.NewTestIOStreams()
	code := Run(t.Context(), append(args, "--kubeconfig="+path), streams)
	assert.Equal(t, strings.Contains(errOut.String(), "error: "), code == 1, "the exit code is %d", code)
	return out.String(), errOut.String()
}

func TestBadInputIsNamed(t *testing.T) {
	for line, want := range map[string]string{
		"statsu":                      "Did you mean this?",
		"drain":                       "got 0 arguments, but the usage is: kubectl vmpool drain HOST",
		"move a b c":                  "got 3 arguments",
		"why Web":                     `"Web" is no name`,
		"why \x1b[2J":                 `"\x1b[2J" is no name`,
		"why web":                     "in namespace default: ",
		"cordon nowhere":              `there is no host "nowhere"`,
		"pods --host=nowhere":         `there is no host "nowhere"`,
		"status --pool=red":           `there is no pool "red"; the cluster has: blue`,
		"status -o name":              "use one of json, yaml, wide",
		"fork web --count=0":          "--count must be from 1 to 1000",
		"drain a --timeout=-1s":       "--timeout must not be negative",
		"wake web --patience=-1s":     "--patience must not be negative",
		"top --interval=0":            "--interval must be at least",
		"join-command --address=host": `--address "host" is not HOST:PORT`,
	} {
		stdout, stderr := run(t, nil, strings.Fields(line)...)
		assert.Contains(t, stderr, want, line)
		assert.Empty(t, stdout, line)
	}
	_, stderr := run(t, map[string]string{nodesPath: list()}, "hosts")
	assert.Contains(t, stderr, "the cluster has no pool")
}

func TestNoKubeconfigMeansNoCluster(t *testing.T) {
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	a := newApp(genericiooptions.NewTestIOStreamsDiscard())
	*a.kubeconfig.KubeConfig = filepath.Join(t.TempDir(), "empty")
	require.NoError(t, os.WriteFile(*a.kubeconfig.KubeConfig, nil, 0o600))
	_, err := a.connect()
	assert.ErrorContains(t, err, "no cluster is configured")
}

func TestAnEmptyListHasItems(t *testing.T) {
	for _, command := range []string{"hosts", "pods -A"} {
		stdout, _ := run(t, nil, append(strings.Fields(command), "-o", "json")...)
		assert.JSONEq(t, `{"items": []}`, stdout)
	}
}

func TestALeaseThatIsNotRenewedIsNoLeader(t *testing.T) {
	for want, renewed := range map[string]time.Time{"pool-0": time.Now(), "": time.Now().Add(-time.Hour)} {
		// Only the old renewal is waited on, for a third of its lease.
		seconds := map[string]int{"pool-0": 600, "": 1}[want]
		lease := fmt.Sprintf(`{"spec": {"holderIdentity": "pool-0_abc", "leaseDurationSeconds": %d, "renewTime": %q}}`, seconds, renewed.UTC().Format("2006-01-02T15:04:05.000000Z"))
		stdout, _ := run(t, map[string]string{leasePath: lease}, "status", "-o", "json")
		var status struct{ Items []map[string]any }
		require.NoError(t, json.Unmarshal([]byte(stdout), &status))
		assert.Equal(t, want, status.Items[0]["leader"])
		assert.NotContains(t, status.Items[0], "leaderUnknown")
	}
}

func TestPodsUseTheMetricsAPIAndThePoolsDefaultSize(t *testing.T) {
	objects := map[string]string{"/api/v1/namespaces/default/pods": list(runningPod, `{"metadata": {"name": "ordinary"}, "spec": {"nodeName": "vmpool-lookalike"}}`)}
	stdout, _ := run(t, objects, "pods")
	assert.Regexp(t, `\nweb +a +Running +10.0.0.2 +-/2 +-/1.5Gi\nPods' use is not shown`, stdout)
	assert.NotContains(t, stdout, "ordinary")

	objects["/apis/metrics.k8s.io/v1beta1/namespaces/default/pods"] = list(`{"metadata": {"namespace": "default", "name": "web"},
		"containers": [{"usage": {"cpu": "750000000n", "memory": "512Mi"}}, {"usage": {"cpu": "250m", "memory": "256Mi"}}]}`)
	stdout, _ = run(t, objects, "pods")
	assert.Regexp(t, `█████░░░░░ 1/2 +█████░░░░░ 768Mi/1.5Gi\n$`, stdout)
}

func TestAFullVMIsShownWithItsOverheadAndPointsToItsConsole(t *testing.T) {
	booting := strings.NewReplacer(`"name": "web"`, `"name": "web", "annotations": {"vmpool.io/boot": "disk"}`,
		`"Ready", "status": "True"`, `"Ready", "status": "False"`).Replace(runningPod)
	objects := map[string]string{"/api/v1/namespaces/default/pods": list(booting), "/api/v1/namespaces/default/pods/web": booting}
	stdout, _ := run(t, objects, "pods")
	assert.Regexp(t, `\nweb +a +NotReady .* -/1\.\d+Gi\n`, stdout)
	stdout, _ = run(t, objects, "why", "web")
	assert.Contains(t, stdout, "kubectl logs web -n default")
}

func TestAnUninstallCheckListsTheVolumesOfEveryClassOfThePool(t *testing.T) {
	volume := func(name, pool, claim string) string {
		return fmt.Sprintf(`{"metadata": {"name": %q, "labels": {"vmpool.io/pool": %q}}, "spec": {"storageClassName": "databases",
			"capacity": {"storage": "1Gi"}, "claimRef": {"namespace": "default", "name": %q}}}`, name, pool, claim)
	}
	pod := strings.Replace(runningPod, `[{"name": "main"}]`, `[{"volumeMounts": [{"name": "scratch"}]}], "volumes": [{"name": "scratch", "ephemeral": {}}]`, 1)
	stdout, _ := run(t, map[string]string{
		"/api/v1/pods": list(pod), "/api/v1/namespaces": list(), "/apis/vmpool.io/v1alpha1/vmsnapshots": list(),
		"/api/v1/persistentvolumes": list(volume("one", "blue", "data"), volume("two", "blue", "web-scratch"), volume("foreign", "red", "other")),
	}, "uninstall-check")
	assert.Regexp(t, `one +default/data +1Gi +Kept`, stdout)
	assert.Regexp(t, `two +default/web-scratch +1Gi +Deleted`, stdout)
	assert.NotContains(t, stdout, "foreign")
}

func TestTheJoinCommandKeepsItsTokenAsText(t *testing.T) {
	secret := func(token, expires string) string {
		encoded, err := json.Marshal(map[string]map[string][]byte{"data": {"token": []byte(token), "ca-fingerprint": []byte("ab\n"), "expires": []byte(expires)}})
		require.NoError(t, err)
		return string(encoded)
	}
	objects := map[string]string{
		secretPath: secret("it's $(x)", ""),
		joinPath:   `{"spec": {"type": "LoadBalancer", "ports": [{"port": 7444}]}, "status": {"loadBalancer": {"ingress": [{"hostname": "lb.test"}, {"ip": "fd00::1"}]}}}`,
	}
	stdout, _ := run(t, objects, "join-command")
	assert.Equal(t, `printf '%s\n' 'it'\''s $(x)' | vmpool-join blue 'lb.test:7444,[fd00::1]:7444' ab`+"\n", stdout)

	objects[joinPath] = `{"spec": {"type": "LoadBalancer", "ports": [{"port": 7444}]}}`
	for want, content := range map[string]string{
		"has no address outside the cluster yet": secret("token", ""),
		"is no line of text":                     secret("two\nlines", ""),
		"expired at 2001":                        secret("token", "2001-01-01T00:00:00Z"),
	} {
		objects[secretPath] = content
		_, stderr := run(t, objects, "join-command")
		assert.Contains(t, stderr, want)
	}
}

func TestAnErrorFromTheClusterIsOnlyText(t *testing.T) {
	ended := `{"metadata": {"name": "web"}, "spec": {"nodeName": "vmpool-blue", "nodeSelector": {"vmpool.io/pool": "blue"}},
		"status": {"phase": "Failed", "message": "\u001b]0;title\u0007\nerror: forged"}}`
	_, stderr := run(t, map[string]string{"/api/v1/namespaces/default/pods/web": ended}, "wake", "web")
	assert.Equal(t, "error: pod web cannot be woken: its state is Failed: \\x1b]0;title\\a\n  error: forged\n", stderr)
}

func TestEveryCommandAndFlagIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/plugin.md")
	require.NoError(t, err)
	commands := newApp(genericiooptions.NewTestIOStreamsDiscard()).root().Commands()
	require.NotEmpty(t, commands)
	for _, command := range commands {
		assert.Contains(t, command.Example, "kubectl vmpool "+command.Name())
		assert.True(t, strings.Contains(string(manual), "| `"+command.Use+"`"), "docs/plugin.md lacks %s", command.Use)
		command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			assert.True(t, strings.Contains(string(manual), "`--"+flag.Name), "docs/plugin.md lacks --%s", flag.Name)
		})
	}
}
