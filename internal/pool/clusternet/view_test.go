package clusternet

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"sigs.k8s.io/yaml"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
)

var settings = Settings{Pool: "a", PodRange: netip.MustParsePrefix("10.208.0.0/14"), VNI: 7, Gateways: true}

func parse[T any](t *testing.T, text string) *T {
	t.Helper()
	object := new(T)
	require.NoError(t, yaml.UnmarshalStrict([]byte(text), object))
	return object
}

func describe(endpoints []*hostv1.Endpoint) (all []string) {
	for _, e := range endpoints {
		all = append(all, fmt.Sprintf("%s:%d", e.GetAddress(), e.GetPort()))
	}
	return all
}

func TestServiceBackends(t *testing.T) {
	service := parse[corev1.Service](t, `
spec: {clusterIPs: [10.96.0.5, "fd00::5"], externalIPs: [192.0.2.5], ports: [{name: web, port: 80}, {name: dns, port: 53, protocol: UDP}]}
status: {loadBalancer: {ingress: [{ip: 192.0.2.6}, {ip: 192.0.2.7, ipMode: Proxy}, {hostname: lb.example}]}}`)
	endpoints := []*discoveryv1.EndpointSlice{parse[discoveryv1.EndpointSlice](t, `
ports: [{name: web, port: 8080}]
endpoints:
- {addresses: [10.0.0.2], nodeName: vmpool-a}
- {addresses: [10.0.0.1], conditions: {ready: true}}
- {addresses: [10.0.0.3], conditions: {ready: false}}
- {addresses: [10.0.0.4], conditions: {ready: false, serving: true, terminating: true}}
- {addresses: ["fd00::1"]}`), parse[discoveryv1.EndpointSlice](t, `
ports: [{name: dns, port: 5353, protocol: UDP}]
endpoints: [{addresses: [10.0.0.4], conditions: {ready: false, serving: true, terminating: true}}]`)}

	described := describeService(service, endpoints, "vmpool-a")
	require.Equal(t, []string{"10.96.0.5", "192.0.2.5", "192.0.2.6"}, described.Addresses)
	require.Equal(t, []string{"10.0.0.1:8080", "10.0.0.2:8080"}, describe(described.Ports[0].Backends))
	require.Equal(t, []string{"10.0.0.4:5353"}, describe(described.Ports[1].Backends))

	service.Spec.InternalTrafficPolicy = new(corev1.ServiceInternalTrafficPolicyLocal)
	require.Equal(t, []string{"10.0.0.2:8080"}, describe(describeService(service, endpoints, "vmpool-a").Ports[0].Backends))
	require.Nil(t, describeService(parse[corev1.Service](t, `spec: {clusterIPs: [None], ports: [{port: 80}]}`), endpoints, "vmpool-a"))
}

func TestRoutesGainNodesAndOtherPools(t *testing.T) {
	var nodes []*corev1.Node
	for _, text := range []string{
		`{metadata: {name: gateway, labels: {gateway.vmpool.io/a: "true", gateway.vmpool.io/b: "true"}}, spec: {podCIDRs: [10.244.1.0/24]}, status: {addresses: [{type: InternalIP, address: 192.0.2.1}]}}`,
		`{metadata: {name: own-plan, labels: {vmpool.io/hostd-of: a}}, spec: {podCIDRs: [10.244.2.0/24]}, status: {addresses: [{type: InternalIP, address: 192.0.2.2}]}}`,
		`{metadata: {name: plain}, status: {addresses: [{type: InternalIP, address: 192.0.2.3}]}}`,
		`{metadata: {name: vmpool-b, labels: {vmpool.io/pool: b}, annotations: {vmpool.io/pod-range: 10.212.0.0/14}}}`,
	} {
		nodes = append(nodes, parse[corev1.Node](t, text))
	}
	host := func(name, pool, address, node string) *v1alpha1.VMHost {
		return &v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VMHostSpec{Pool: pool, Enrolment: v1alpha1.Enrolment{Address: address, NodeName: node}}}
	}
	hosts := []*v1alpha1.VMHost{host("inside", "a", "198.51.100.2", "own-plan"), host("liar", "a", "198.51.100.3", "plain"), host("foreign", "b", "198.51.100.4", "")}
	pods := map[string]string{"gateway": "10.244.1.9", "own-plan": "172.20.0.9"}

	routes := &hostv1.Routes{Peers: []*hostv1.Routes_Peer{{Name: "inside", Address: "198.51.100.2"}, {Name: "liar", Address: "198.51.100.3"}}}
	survey(settings, nodes, hosts, func(node string) []*corev1.Pod {
		return []*corev1.Pod{{Status: corev1.PodStatus{PodIP: pods[node]}}}
	}).Complete(routes)
	want := &hostv1.Routes{
		OtherRanges: []string{"10.212.0.0/14"}, OtherHosts: []string{"198.51.100.4"},
		Peers: []*hostv1.Routes_Peer{
			{Name: "inside", Address: "198.51.100.2", ClusterPrefixes: []string{"172.20.0.9/32", "192.0.2.2/32"}},
			{Name: "liar", Address: "198.51.100.3"},
			{Name: "gateway", Address: "192.0.2.1", Relays: true, GatewayOnly: true, ClusterPrefixes: []string{"10.244.1.0/24", "192.0.2.1/32"}},
		},
	}
	require.True(t, proto.Equal(want, routes), "%v", routes)
}

func TestOnlyTheLaterOfTwoClashingPoolsIsRefused(t *testing.T) {
	poolNode := func(pool, podRange string, vni uint32, born int64) *corev1.Node {
		return &corev1.Node{ObjectMeta: metav1.ObjectMeta{
			Name: "vmpool-" + pool, Labels: map[string]string{"vmpool.io/pool": pool}, CreationTimestamp: metav1.Unix(born, 0),
			Annotations: Settings{PodRange: netip.MustParsePrefix(podRange), VNI: vni}.NodeAnnotations(),
		}}
	}
	overlapping := poolNode("b", "10.209.0.0/16", 8, 2)
	require.ErrorContains(t, conflict(settings, []*corev1.Node{overlapping}), `10.208.0.0/14 overlaps 10.209.0.0/16 of pool "b"`)
	require.ErrorContains(t, conflict(settings, []*corev1.Node{poolNode("b", "10.212.0.0/14", 7, 2)}), "already uses VNI 7")
	require.NoError(t, conflict(settings, []*corev1.Node{overlapping, poolNode("a", "10.208.0.0/14", 7, 1)}))
	require.Error(t, conflict(settings, []*corev1.Node{overlapping, poolNode("a", "10.208.0.0/14", 7, 3)}))
	require.Error(t, conflict(settings, []*corev1.Node{overlapping, poolNode("a", "10.100.0.0/14", 7, 1)}), "the range was changed to one in use")
	require.NotEqual(t, DefaultVNI(settings.PodRange), DefaultVNI(netip.MustParsePrefix("10.212.0.0/14")))
}

func TestParseEndpoint(t *testing.T) {
	endpoint, err := ParseEndpoint(" 192.0.2.1:53/UDP")
	require.NoError(t, err)
	require.EqualValues(t, 17, endpoint.Protocol)
	for _, bad := range []string{"192.0.2.1", "dns.example:53", "192.0.2.1:53/icmp", "[::1]:53"} {
		_, err := ParseEndpoint(bad)
		require.ErrorContains(t, err, "is not an endpoint", bad)
	}
}

func TestSnapshotsAreSentAsPagedDifferences(t *testing.T) {
	updates := map[string]*hostv1.Service{}
	for i := range 40_000 {
		updates[fmt.Sprintf("some-namespace/service-%d", i)] = &hostv1.Service{Addresses: []string{"10.96.0.1"}}
	}
	first, second := &Snapshot{}, &Snapshot{}
	first.services, _ = updated(nil, updates)
	whole, pages := &hostv1.Cluster{}, first.Since(nil)
	for _, page := range pages {
		require.Less(t, proto.Size(page), 2*pageBytes)
		proto.Merge(whole, page)
	}
	require.Greater(t, len(pages), 1)
	require.Len(t, whole.Services, len(updates))

	second.services, _ = updated(first.services, map[string]*hostv1.Service{
		"some-namespace/service-1": nil, "some-namespace/service-2": {Addresses: []string{"10.96.0.1"}}, "never/there": nil,
	})
	require.True(t, proto.Equal(&hostv1.Cluster{Services: map[string]*hostv1.Service{"some-namespace/service-1": {}}}, second.Since(first)[0]))
}

func runPodCache(t *testing.T, kube *fake.Clientset) *podcache.Cache {
	pods, err := podcache.New(kube, "vmpool-a")
	require.NoError(t, err)
	go pods.RunWithContext(t.Context())
	return pods
}

func TestViewFollowsTheCluster(t *testing.T) {
	client := parse[corev1.Pod](t, `{metadata: {namespace: shop, name: client, labels: {role: client}}, status: {podIP: 10.244.0.5}}`)
	own := parse[corev1.Pod](t, `{metadata: {namespace: shop, name: own, labels: {role: client}}, spec: {nodeName: vmpool-a}, status: {podIP: 10.208.0.5}}`)
	kube := fake.NewClientset(client,
		parse[corev1.Service](t, `{metadata: {namespace: default, name: kubernetes}, spec: {clusterIPs: [10.96.0.1], ports: [{port: 443}]}}`),
		parse[discoveryv1.EndpointSlice](t, `{metadata: {namespace: default, name: k, labels: {kubernetes.io/service-name: kubernetes}}, ports: [{port: 6443}], endpoints: [{addresses: [192.0.2.9]}]}`),
		parse[networkingv1.NetworkPolicy](t, `{metadata: {namespace: shop, name: p}, spec: {policyTypes: [Ingress], ingress: [{from: [{podSelector: {matchLabels: {role: client}}}]}]}}`))
	hosts := vmhosts.NewInformer(vmhoststest.NewClient(), "a")
	view, err := New(kube, hosts, runPodCache(t, fake.NewClientset(own)), settings)
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	go hosts.RunWithContext(ctx)
	ended := make(chan error)
	go func() { ended <- view.Run(ctx) }()
	<-view.Ready()

	routes := &hostv1.Routes{}
	surroundings, _ := view.Surroundings()
	surroundings.Complete(routes)
	require.Equal(t, []string{"192.0.2.9:6443"}, describe(routes.AllowedEndpoints))
	set := view.PolicyOf(client).GetIngress().GetRules()[0].GetAddressSet()
	require.Equal(t, []string{"10.208.0.5:0", "10.244.0.5:0"}, describe(view.Snapshot().sets[set].GetMembers()))

	// The fake API server misses a change that comes before its watch has begun.
	client.Labels = nil
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		_, err = kube.CoreV1().Pods("shop").Update(ctx, client, metav1.UpdateOptions{})
		require.NoError(t, err)
		require.Equal(t, []string{"10.208.0.5:0"}, describe(view.Snapshot().sets[set].GetMembers()))
	}, time.Minute, 20*time.Millisecond)
	stop()
	require.NoError(t, <-ended)
}
