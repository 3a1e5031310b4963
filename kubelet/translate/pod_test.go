package translate

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

type fakeSources struct {
	configMaps map[string]*corev1.ConfigMap
	secrets    map[string]*corev1.Secret
	services   []*corev1.Service
}

func find[T any](objects map[string]*T, kind, name string) (*T, error) {
	if name == "unreadable" {
		return nil, errors.New("no answer")
	}
	if object := objects[name]; object != nil {
		return object, nil
	}
	return nil, apierrors.NewNotFound(corev1.Resource(kind), name)
}

func (f fakeSources) ConfigMap(name string) (*corev1.ConfigMap, error) {
	return find(f.configMaps, "configmap", name)
}

func (f fakeSources) Secret(name string) (*corev1.Secret, error) {
	return find(f.secrets, "secret", name)
}

func (f fakeSources) Services(links bool) ([]*corev1.Service, error) {
	if !links {
		return nil, nil
	}
	return f.services, nil
}

func (fakeSources) Token(audience string, lifetime time.Duration) (string, error) {
	return fmt.Sprint(audience, "/", lifetime), nil
}

var (
	placement = Placement{Machine: &podv1.Machine{Vcpus: 2, MemoryBytes: 512 << 20, DiskBytes: 1 << 30}, PodIP: "10.208.0.5", HostIP: "192.0.2.1"}
	cluster   = Cluster{DNS: []netip.Addr{netip.MustParseAddr("10.96.0.10")}, Domain: "cluster.local"}
	sources   = fakeSources{
		configMaps: map[string]*corev1.ConfigMap{
			"settings": {Data: map[string]string{"COLOUR": "red", "SIZE": "9"}, BinaryData: map[string][]byte{"blob": {0xff}}},
			"large":    {Data: map[string]string{"LARGE": strings.Repeat("x", 1<<20)}},
		},
		secrets: map[string]*corev1.Secret{"keys": {Data: map[string][]byte{"PASSWORD": []byte("pw"), "RAW": {0xff}}}},
	}
)

func podWith(t *testing.T, spec string) *corev1.Pod {
	t.Helper()
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
		Namespace: "shop", Name: "web", UID: "uid-1",
		Labels: map[string]string{"tier": "front", "app": "web"}, Annotations: map[string]string{"note": "a \"b\"\n"},
	}}
	require.NoError(t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec))
	return pod
}

// describe also checks what must hold of every description.
func describe(t *testing.T, spec string) Result {
	t.Helper()
	pod := podWith(t, spec)
	result := Pod(pod, placement, cluster, sources)
	_, err := proto.Marshal(result.Pod)
	require.NoError(t, err)
	require.True(t, proto.Equal(result.Pod, Pod(pod, placement, cluster, sources).Pod), "not deterministic")
	require.Equal(t, podWith(t, spec), pod, "the pod was changed")
	return result
}

func assertProto(t *testing.T, want string, got proto.Message) {
	t.Helper()
	wanted := got.ProtoReflect().New().Interface()
	require.NoError(t, prototext.Unmarshal([]byte(want), wanted))
	assert.Equal(t, prototext.Format(wanted), prototext.Format(got))
}

func TestContainersComeInStartOrder(t *testing.T) {
	out := describe(t, `restartPolicy: OnFailure,
		ephemeralContainers: [{name: debug, targetContainerName: main}, {name: bad, securityContext: {seccompProfile: {type: Localhost}}}],
		containers: [{name: main}], initContainers: [{name: proxy, restartPolicy: Always}, {name: setup}]`).Pod
	var order []string
	for _, container := range out.Containers {
		order = append(order, container.Name+" "+strings.TrimPrefix(container.Kind.String(), "CONTAINER_KIND_"))
	}
	assert.Equal(t, []string{"proxy SIDECAR", "setup INIT", "main REGULAR", "debug EPHEMERAL", "bad EPHEMERAL"}, order)
	assert.Equal(t, podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE, out.RestartPolicy)
	assert.Equal(t, "main", out.Containers[3].TargetContainer)
	assert.Contains(t, out.Containers[4].ConfigError, "spec.ephemeralContainers[1].securityContext.seccompProfile")
}

func TestDeadlineAndStop(t *testing.T) {
	pod := podWith(t, `activeDeadlineSeconds: 60, terminationGracePeriodSeconds: 9223372036854775807`)
	out := Pod(pod, placement, cluster, sources).Pod
	assert.Nil(t, out.Deadline)
	assert.Nil(t, out.Stop)
	assert.NoError(t, out.GracePeriod.CheckValid())

	pod.Status.StartTime = new(metav1.Unix(1000, 0))
	pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), new(int64(5))
	out = Pod(pod, placement, cluster, sources).Pod
	assert.EqualValues(t, 1060, out.Deadline.Seconds)
	assertProto(t, `grace_period {seconds: 5}`, out.Stop)
}

func TestAContainersSecurityContextOverridesThePods(t *testing.T) {
	out := describe(t, `
		securityContext: {runAsUser: 1, runAsGroup: 2, runAsNonRoot: true, fsGroup: 3, supplementalGroups: [4], supplementalGroupsPolicy: Strict,
			seccompProfile: {type: RuntimeDefault}, sysctls: [{name: net/ipv4/conf/eth0.1/rp_filter, value: "1"}, {name: net.core.somaxconn, value: "9"}]},
		containers: [{}, {securityContext: {runAsUser: 0, runAsNonRoot: false, seccompProfile: {type: Unconfined}, allowPrivilegeEscalation: false,
			readOnlyRootFilesystem: true, procMount: Unmasked, capabilities: {add: [NET_ADMIN], drop: [ALL]}}}]`).Pod
	assertProto(t, `user: 1 group: 2 supplemental_groups: 4 strict_groups: true run_as_non_root: true default_seccomp: true`, out.Containers[0].Security)
	assertProto(t, `user: 0 group: 2 supplemental_groups: 4 strict_groups: true no_new_privileges: true read_only_root: true
		unmasked_proc: true add_capabilities: "NET_ADMIN" drop_capabilities: "ALL"`, out.Containers[1].Security)
	assert.EqualValues(t, 3, out.GetFsGroup())
	assert.Equal(t, map[string]string{"net.ipv4.conf.eth0/1.rp_filter": "1", "net.core.somaxconn": "9"}, out.Sysctls)
}

func TestLimits(t *testing.T) {
	out := describe(t, `resources: {limits: {memory: 1Gi}}, containers: [
		{resources: {requests: {cpu: 100m}, limits: {cpu: 1500m, memory: 1Mi, ephemeral-storage: 2Mi}}}, {resources: {limits: {ephemeral-storage: 1Mi}}}]`).Pod
	assertProto(t, `milli_cpu_request: 100 milli_cpu: 1500 memory_bytes: 1048576 ephemeral_storage_bytes: 2097152`, out.Containers[0].Limits)
	assert.EqualValues(t, 1<<30, out.Containers[1].Limits.MemoryBytes)
	assert.EqualValues(t, 3<<20, out.EphemeralStorageLimitBytes)
}

func TestProbesAndHooks(t *testing.T) {
	out := describe(t, `containers: [{name: main, ports: [{name: http, containerPort: 8080}], env: [{name: FILE, value: /ok}],
		startupProbe: {exec: {command: [cat, $(FILE)]}, initialDelaySeconds: 1, timeoutSeconds: 2, periodSeconds: 3,
			successThreshold: 1, failureThreshold: 5, terminationGracePeriodSeconds: 6},
		livenessProbe: {httpGet: {port: http, path: /up, scheme: HTTPS, httpHeaders: [{name: A, value: b}]}},
		readinessProbe: {tcpSocket: {port: missing}},
		lifecycle: {postStart: {exec: {command: [echo, $(FILE)]}}, preStop: {sleep: {seconds: 2}}, stopSignal: SIGQUIT}},
		{livenessProbe: {grpc: {port: 9, service: s}}, readinessProbe: {tcpSocket: {port: 80}}, lifecycle: {preStop: {tcpSocket: {port: 1}}}}]`).Pod
	first, second := out.Containers[0], out.Containers[1]
	assertProto(t, `action {exec {command: ["cat", "/ok"]}} initial_delay {seconds: 1} timeout {seconds: 2} period {seconds: 3}
		success_threshold: 1 failure_threshold: 5 grace_period {seconds: 6}`, first.StartupProbe)
	assertProto(t, `http {tls: true port: 8080 path: "/up" headers {name: "A" value: "b"}}`, first.LivenessProbe.Action)
	assert.Equal(t, `container main has no port named "missing"`, first.ReadinessProbe.Action.GetInvalid())
	assertProto(t, `exec {command: ["echo", "$(FILE)"]}`, first.PostStart)
	assertProto(t, `sleep {seconds: 2}`, first.PreStop)
	assert.Equal(t, "SIGQUIT", first.StopSignal)
	assertProto(t, `grpc {port: 9 service: "s"}`, second.LivenessProbe.Action)
	assertProto(t, `tcp {port: 80}`, second.ReadinessProbe.Action)
	assert.NotEmpty(t, second.PreStop.GetInvalid())
}

func TestNamesAndHostsFile(t *testing.T) {
	network := describe(t, `hostname: one, subdomain: set, hostAliases: [{ip: 192.0.2.9, hostnames: [a, b]}]`).Pod.Network
	assert.Equal(t, "one", network.Hostname)
	assert.Equal(t, hostsHeader+"10.208.0.5\tone.set.shop.svc.cluster.local\tone\n\n# Entries added by HostAliases.\n192.0.2.9\ta\tb\n", network.HostsFile)
	assert.Equal(t, "web.set.shop.svc.cluster.local", describe(t, `subdomain: set, setHostnameAsFQDN: true`).Pod.Network.Hostname)
	assert.Equal(t, "a.example", describe(t, `subdomain: set, hostnameOverride: a.example`).Pod.Network.Hostname)
	assert.True(t, describe(t, `setHostnameAsFQDN: true, subdomain: `+strings.Repeat("s", 50)).Held)

	pod := podWith(t, "")
	pod.Name = strings.Repeat("a", 62) + "-tail"
	assert.Equal(t, strings.Repeat("a", 62), Pod(pod, placement, cluster, sources).Pod.Network.Hostname)
}

func TestDNSPolicies(t *testing.T) {
	const clusterFirst = `nameservers: "10.96.0.10" searches: ["shop.svc.cluster.local", "svc.cluster.local", "cluster.local"] host_searches_after: 3 `
	for spec, want := range map[string]string{
		`dnsPolicy: ClusterFirst`:                                clusterFirst + `options: "ndots:5"`,
		`dnsPolicy: ClusterFirstWithHostNet`:                     clusterFirst + `options: "ndots:5"`,
		`dnsPolicy: Default`:                                     `inherit_from_host: true`,
		`dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.1]}`: `nameservers: "192.0.2.1"`,
		`dnsConfig: {nameservers: [192.0.2.1, 192.0.2.2, 192.0.2.3], searches: [cluster.local, example], options: [{name: ndots, value: "2"}, {name: edns0}]}`: clusterFirst +
			`nameservers: ["192.0.2.1", "192.0.2.2"] searches: "example" options: ["ndots:2", "edns0"]`,
	} {
		assertProto(t, want, describe(t, spec).Pod.Network.Resolver)
	}
	result := Pod(podWith(t, `dnsPolicy: ClusterFirst`), placement, Cluster{}, sources)
	assert.True(t, result.Pod.Network.Resolver.InheritFromHost)
	assert.Equal(t, "MissingClusterDNS", result.Warnings[0].Reason)
	assert.False(t, result.Held)
}

func TestAShortSpecCannotGrowWithoutBound(t *testing.T) {
	doubling := `{name: A, value: x}` + strings.Repeat(`, {name: A, value: $(A)$(A)}`, 80)
	for _, spec := range []string{
		`containers: [{env: [` + doubling + `]}]`,
		`containers: [{envFrom: [{configMapRef: {name: large}}], args: ["` + strings.Repeat("$(LARGE)", 5000) + `"]}]`,
		`containers: [` + strings.Repeat(`{envFrom: [{configMapRef: {name: large}}]},`, 20) + `]`,
		`containers: [{volumeMounts: [{name: v}]}], volumes: [{name: v, configMap: {name: large, items: [` + strings.Repeat(`{key: LARGE, path: p},`, 20) + `]}}]`,
	} {
		result := describe(t, spec)
		assert.True(t, result.Held)
		assert.Equal(t, tooLarge, result.Warnings[0].Message)
		assert.Equal(t, tooLarge, result.OverLimit)
		assert.Less(t, proto.Size(result.Pod), 4096)
	}
}
