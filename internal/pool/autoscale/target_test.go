package autoscale

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

// serve answers with the objects by their URLs, and returns the target and the patches that it has sent.
func serve(t *testing.T, target string, settings Settings, objects map[string]string) (Scalable, func() []string) {
	var mu sync.Mutex
	var patches []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if body, _ := io.ReadAll(request.Body); request.Method == http.MethodPatch {
			mu.Lock()
			defer mu.Unlock()
			patches = append(patches, request.URL.Path+" "+string(body))
			_, _ = io.WriteString(w, `{"apiVersion":"v1","kind":"Any"}`)
		} else if object, found := objects[strings.TrimSuffix(request.URL.RequestURI(), "?timeout=32s")]; found {
			_, _ = io.WriteString(w, object)
		} else {
			http.NotFound(w, request)
		}
	}))
	t.Cleanup(server.Close)
	var err error
	settings.Target, err = ParseTarget(target)
	require.NoError(t, err)
	config := &rest.Config{Host: server.URL, QPS: -1}
	return NewScalable(settings, dynamic.NewForConfigOrDie(config), discovery.NewDiscoveryClientForConfigOrDie(config).RESTClient()), func() []string {
		mu.Lock()
		defer mu.Unlock()
		return patches
	}
}

func vmHost(name, address string) *v1alpha1.VMHost {
	return &v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VMHostSpec{Enrolment: v1alpha1.Enrolment{Address: address}}}
}

func hostsOf(g group) (hosts []string) {
	for _, m := range g.machines {
		hosts = append(hosts, m.host)
	}
	return hosts
}

func TestAMachineDeployment(t *testing.T) {
	const base = "/apis/cluster.x-k8s.io/v1beta2/namespaces/infra/"
	target, patches := serve(t, "machinedeployments.cluster.x-k8s.io/infra/vms", Settings{}, map[string]string{
		"/apis/cluster.x-k8s.io": `{"preferredVersion": {"version": "v1beta2"}}`,
		base + "machinedeployments/vms/scale": `{"apiVersion": "autoscaling/v1", "kind": "Scale", "metadata": {"resourceVersion": "7"},
			"spec": {"replicas": 4}, "status": {"selector": "set=vms"}}`,
		base + "machines?labelSelector=set%3Dvms": `{"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineList", "items": [
			{"metadata": {"name": "m1", "annotations": {"cluster.x-k8s.io/delete-machine": ""}}, "status": {"nodeRef": {"name": "by-node"}}},
			{"metadata": {"name": "by-name", "deletionTimestamp": "2026-01-01T00:00:00Z"}},
			{"metadata": {"name": "m3"}, "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.3"}]}},
			{"metadata": {"name": "m4"}, "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.4"}]}}]}`,
	})
	read, err := target.read(t.Context(), []*v1alpha1.VMHost{
		vmHost("by-node", "192.0.2.1"), vmHost("by-name", "192.0.2.2"), vmHost("by-address", "192.0.2.3"), vmHost("dead", "192.0.2.4"), vmHost("heir", "192.0.2.4"),
	})
	require.NoError(t, err)
	assert.Equal(t, 4, read.replicas)
	assert.Equal(t, []string{"by-node", "by-name", "by-address", ""}, hostsOf(read))
	assert.Equal(t, machine{name: "m1", host: "by-node", marked: true}, read.machines[0])
	assert.True(t, read.machines[1].deleting)

	require.NoError(t, target.mark(t.Context(), "m3", true))
	require.NoError(t, target.mark(t.Context(), "m3", false))
	require.NoError(t, target.resize(t.Context(), read, 0))
	assert.Equal(t, []string{
		base + `machines/m3 {"metadata":{"annotations":{"cluster.x-k8s.io/delete-machine":"vmpool"}}}`,
		base + `machines/m3 {"metadata":{"annotations":{"cluster.x-k8s.io/delete-machine":null}}}`,
		base + `machinedeployments/vms/scale {"metadata":{"resourceVersion":"7"},"spec":{"replicas":0}}`,
	}, patches())
}

func TestAStatefulSet(t *testing.T) {
	const set = "/apis/apps/v1/namespaces/infra/statefulsets/vm"
	target, patches := serve(t, "statefulsets.apps/infra/vm", Settings{}, map[string]string{
		"/apis/apps":   `{"preferredVersion": {"version": "v1"}}`,
		set + "/scale": `{"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {"replicas": 3}}`,
		set:            `{"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": {"ordinals": {"start": 9}}}`,
	})
	read, err := target.read(t.Context(), []*v1alpha1.VMHost{vmHost("vm-11.hosts.infra", ""), vmHost("vm-9", ""), vmHost("vm-12", ""), vmHost("other-10", "")})
	require.NoError(t, err)
	assert.Equal(t, []string{"vm-9", "", "vm-11.hosts.infra"}, hostsOf(read))
	require.NoError(t, target.mark(t.Context(), "vm-11", true))
	assert.Empty(t, patches())
}

func TestAnyOtherObject(t *testing.T) {
	objects := map[string]string{
		"/apis/example.test":                     `{"preferredVersion": {"version": "v2"}}`,
		"/apis/example.test/v2/fleets/vms/scale": `{"apiVersion": "autoscaling/v1", "kind": "Scale", "spec": {"replicas": 2}}`,
	}
	target, _ := serve(t, "fleets.example.test/vms", Settings{Members: labels.SelectorFromSet(labels.Set{"fleet": "vms"})}, objects)
	member := vmHost("member", "")
	member.Status.Labels = map[string]string{"fleet": "vms"}
	read, err := target.read(t.Context(), []*v1alpha1.VMHost{vmHost("fixed", ""), member})
	require.NoError(t, err)
	assert.Equal(t, []string{"member", ""}, hostsOf(read))

	target, _ = serve(t, "fleets.example.test/vms", Settings{Removal: ByMachine}, objects)
	_, err = target.read(t.Context(), nil)
	assert.ErrorContains(t, err, "no status.selector")
	target, _ = serve(t, "fleets.absent.test/vms", Settings{}, objects)
	_, err = target.read(t.Context(), nil)
	assert.ErrorContains(t, err, "look up the API group absent.test")
}

func TestEveryStageIsReadAsItWasWritten(t *testing.T) {
	for _, stage := range []leaving{{}, {stage: draining}, {removing, 12}, {stage: removed}} {
		var host v1alpha1.VMHost
		require.NoError(t, json.Unmarshal(stage.patch(&v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{ResourceVersion: "3"}}), &host))
		assert.Equal(t, stage, leavingOf(&host))
		assert.Equal(t, "3", host.ResourceVersion)
	}
}

func TestBadSettings(t *testing.T) {
	for _, text := range []string{"vms", "machinedeployments/infra/vms", "a.b/", "a.b//c", "a.b/c/d/e", "MachineDeployment.cluster.x-k8s.io/infra/vms"} {
		_, err := ParseTarget(text)
		assert.ErrorContains(t, err, "is not RESOURCE.GROUP/NAMESPACE/NAME", text)
	}
	_, err := ParseRemoval("random")
	assert.ErrorContains(t, err, "use auto")
	for want, spoil := range map[string]func(*Settings){
		"needs a limit":           func(s *Settings) { s.Max = 0 },
		"are more than the most":  func(s *Settings) { s.Min = 4 },
		"must not be negative":    func(s *Settings) { s.Min = -1 },
		"from 0 to 90 percent":    func(s *Settings) { s.Headroom = 100 },
		"hold before":             func(s *Settings) { s.Hold = -1 },
		"join timeout":            func(s *Settings) { s.JoinTimeout = 0 },
		"a target in a namespace": func(s *Settings) { s.Removal = ByMachine },
	} {
		settings := Settings{Target: Target{Name: "vms"}, Max: 3, JoinTimeout: time.Minute}
		require.NoError(t, settings.Check())
		spoil(&settings)
		assert.ErrorContains(t, settings.Check(), want)
	}
}
