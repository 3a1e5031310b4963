//go:build integration

package deploy

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/devcluster/programs"
)

var findHelm = sync.OnceValues(func() (string, error) {
	cache, err := debs.CacheDir()
	if err != nil {
		return "", err
	}
	paths, err := programs.Finder{CacheDir: cache, Progress: os.Stderr}.Find(context.Background(), programs.Helm)
	return paths[programs.Helm.Name], err
})

// manifests are a release's objects, by "Kind/name".
type manifests map[string][]byte

func tryRender(t *testing.T, values string, arguments ...string) (manifests, error) {
	helm, err := findHelm()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), helm, append([]string{"template", "release", chartDir, "--namespace=pools", "--kube-version=1.34.0", "--values=-"}, arguments...)...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(values), &stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%w: %s", err, &stderr)
	}
	rendered := manifests{}
	for document := range bytes.SplitSeq(output, []byte("\n---\n")) {
		var object metav1.PartialObjectMetadata
		require.NoError(t, yaml.Unmarshal(document, &object))
		name := object.Kind + "/" + object.Name
		if object.Namespace != "" && object.Namespace != "pools" {
			name += "@" + object.Namespace
		}
		if object.Kind != "" {
			require.NotContains(t, rendered, name)
			rendered[name] = document
		}
	}
	return rendered, nil
}

func render(t *testing.T, values string) manifests {
	t.Helper()
	rendered, err := tryRender(t, values, "--set=image.registry=registry.test/vmpool")
	require.NoError(t, err)
	return rendered
}

// object decodes strictly, so that a misspelt or misplaced field fails.
func object[Kind any](t *testing.T, rendered manifests, name string) (decoded Kind) {
	t.Helper()
	require.NotEmpty(t, rendered[name], "there is no %s", name)
	require.NoError(t, yaml.UnmarshalStrict(rendered[name], &decoded))
	return decoded
}

func requireOffPools(t *testing.T, pod corev1.PodSpec) {
	t.Helper()
	terms := pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	require.NotEmpty(t, terms)
	for _, term := range terms {
		require.Contains(t, term.MatchExpressions, corev1.NodeSelectorRequirement{Key: api.LabelPool, Operator: corev1.NodeSelectorOpDoesNotExist})
	}
}

func TestDefaults(t *testing.T) {
	rendered := render(t, "")
	controller := object[appsv1.Deployment](t, rendered, "Deployment/vmpool-default").Spec
	assert.EqualValues(t, 2, *controller.Replicas)
	assert.Equal(t, controller.Selector, object[policyv1.PodDisruptionBudget](t, rendered, "PodDisruptionBudget/vmpool-default").Spec.Selector)
	for _, pod := range []corev1.PodSpec{controller.Template.Spec, object[batchv1.Job](t, rendered, "Job/vmpool-default-uninstall").Spec.Template.Spec} {
		requireOffPools(t, pod)
		security := pod.Containers[0].SecurityContext
		assert.True(t, *security.RunAsNonRoot && *security.ReadOnlyRootFilesystem && !*security.AllowPrivilegeEscalation)
	}

	hostd := object[appsv1.DaemonSet](t, rendered, "DaemonSet/vmpool-default-hostd").Spec.Template.Spec
	assert.Equal(t, map[string]string{api.LabelHostdOf: "default"}, hostd.NodeSelector)
	assert.False(t, *hostd.AutomountServiceAccountToken)
	assert.Contains(t, hostd.Containers[0].Args, "--allow-emulation=false")

	scheduling := object[nodev1.RuntimeClass](t, rendered, "RuntimeClass/vmpool-default").Scheduling
	assert.Equal(t, []corev1.Toleration{
		{Key: api.TaintKey, Operator: corev1.TolerationOpEqual, Value: api.TaintValue, Effect: corev1.TaintEffectNoSchedule},
		{Key: corev1.TaintNodeNotReady, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute},
		{Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute},
	}, scheduling.Tolerations)
	assert.Equal(t, "vmpool-default", *object[corev1.Pod](t, rendered, "Pod/vmpool-default-test").Spec.RuntimeClassName)
	for name := range rendered {
		assert.NotRegexp(t, "^(Secret|ServiceMonitor)/|-join$", name)
	}
}

func TestTheStorageClassIsThePoolsOwn(t *testing.T) {
	class := object[storagev1.StorageClass](t, render(t, `{pool: "123", storageClass: {reclaimPolicy: Retain}}`), "StorageClass/vmpool-123")
	assert.Equal(t, api.Provisioner("123"), class.Provisioner)
	assert.Equal(t, corev1.PersistentVolumeReclaimRetain, *class.ReclaimPolicy)
	assert.Equal(t, storagev1.VolumeBindingWaitForFirstConsumer, *class.VolumeBindingMode)
	assert.Equal(t, []corev1.TopologySelectorLabelRequirement{{Key: api.LabelPool, Values: []string{"123"}}}, class.AllowedTopologies[0].MatchLabelExpressions)
	assert.NotContains(t, render(t, "storageClass: {create: false}"), "StorageClass/vmpool-default")
}

func TestOnlyLabelledNamespacesFailClosed(t *testing.T) {
	webhooks := object[admissionv1.MutatingWebhookConfiguration](t, render(t, "pool: blue"), "MutatingWebhookConfiguration/vmpool-blue").Webhooks
	require.Len(t, webhooks, 2)
	assert.Equal(t, admissionv1.Fail, *webhooks[0].FailurePolicy)
	assert.Equal(t, "kubernetes.io/metadata.name notin (kube-system,pools),vmpool.io/pool=blue", metav1.FormatLabelSelector(webhooks[0].NamespaceSelector))
	assert.Equal(t, admissionv1.Ignore, *webhooks[1].FailurePolicy)
}

func TestRightsAreNarrow(t *testing.T) {
	granted := func(values string) (resources []string) {
		for _, rule := range object[rbacv1.ClusterRole](t, render(t, values), "ClusterRole/vmpool-default").Rules {
			assert.NotContains(t, slices.Concat(rule.APIGroups, rule.Resources, rule.Verbs), "*")
			if slices.Contains(rule.Resources, "secrets") {
				assert.Equal(t, []string{"get", "list", "watch"}, rule.Verbs)
			}
			resources = append(resources, rule.Resources...)
		}
		return resources
	}
	assert.NotContains(t, granted(""), "certificatesigningrequests")
	assert.NotContains(t, granted("controller: {settings: {servingCsr: true}}"), "signers")
	assert.Contains(t, granted("controller: {settings: {servingCsr: true, approveServingCsr: true}}"), "signers")
}

func TestAutoscalingMayChangeOnlyItsTarget(t *testing.T) {
	granted := func(settings string) map[string][]string {
		role := object[rbacv1.Role](t, render(t, "controller: {settings: {autoscaleMaxHosts: 3, "+settings+"}}"), "Role/vmpool-default-autoscale@infra")
		assert.Equal(t, "infra", role.Namespace)
		verbs := map[string][]string{}
		for _, rule := range role.Rules {
			verbs[strings.Join(slices.Concat(rule.APIGroups, rule.Resources, rule.ResourceNames), " ")] = rule.Verbs
		}
		return verbs
	}
	assert.Equal(t, map[string][]string{
		"cluster.x-k8s.io machinedeployments vms":       {"get"},
		"cluster.x-k8s.io machinedeployments/scale vms": {"get", "patch"},
		"cluster.x-k8s.io machines":                     {"list", "patch"},
	}, granted("autoscaleTarget: machinedeployments.cluster.x-k8s.io/infra/vms"))
	assert.Equal(t, map[string][]string{"apps statefulsets vms": {"get"}, "apps statefulsets/scale vms": {"get"}},
		granted("autoscaleTarget: statefulsets.apps/infra/vms, observeOnly: true"))
	_, err := tryRender(t, "controller: {settings: {autoscaleTarget: statefulsets.apps/infra/vms}}", "--set=image.registry=registry.test/vmpool")
	assert.ErrorContains(t, err, "needs controller.settings.autoscaleMaxHosts")
}

func TestTwoPoolsShareNoObject(t *testing.T) {
	const optional = ", serviceMonitor: {enabled: true}, joinService: {type: NodePort}, hostd: {registryCA: x}, controller: {clientCA: x}}"
	// The longest name allowed.
	long := strings.Repeat("a", 38)
	green := render(t, "{pool: green"+optional)
	for name := range render(t, "{pool: "+long+optional) {
		assert.NotContains(t, green, name)
		_, short, _ := strings.Cut(strings.TrimSuffix(name, "@kube-node-lease"), "/")
		assert.LessOrEqual(t, len(short), 63, name)
	}
	assert.Contains(t, green, "ServiceMonitor/vmpool-green")
	assert.Equal(t, corev1.ServiceTypeNodePort, object[corev1.Service](t, green, "Service/vmpool-green-join").Spec.Type)
}

func TestValuesArriveUnchanged(t *testing.T) {
	digest := "sha256:" + strings.Repeat("0", 64)
	rendered := render(t, `
pool: "123"
image: {tag: "1", hostdDigest: "`+digest+`"}
hostd:
  podLabels: {app.kubernetes.io/component: mine, team: a}
  settings: {vmDiskIops: 2000000, cpuOvercommit: 1.5, labels: {zone: a, rack: b}}
controller:
  settings:
    nodeAnnotations: {note: "a: \"b\" $(POD_IP)"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: zone, operator: Exists}]
          - matchFields: [{key: metadata.name, operator: In, values: [a]}]
`)
	hostd := object[appsv1.DaemonSet](t, rendered, "DaemonSet/vmpool-123-hostd").Spec.Template
	assert.Equal(t, "registry.test/vmpool/hostd:1@"+digest, hostd.Spec.Containers[0].Image)
	assert.Subset(t, hostd.Spec.Containers[0].Args, []string{"--vm-disk-iops=2000000", "--cpu-overcommit=1.5", "--labels=zone=a", "--labels=rack=b"})
	assert.Subset(t, hostd.Labels, map[string]string{"app.kubernetes.io/component": "hostd", "team": "a", api.LabelPool: "123"})

	controller := object[appsv1.Deployment](t, rendered, "Deployment/vmpool-123").Spec.Template.Spec
	assert.Contains(t, controller.Containers[0].Args, `--node-annotations=note=a: "b" $$(POD_IP)`)
	requireOffPools(t, controller)
	assert.Len(t, controller.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms, 2)
}

func TestBadValuesAreNamed(t *testing.T) {
	for values, want := range map[string]string{
		"replicas: 3": "replicas",
		"hostd: {settings: {allowEmulaton: true}}":        "allowEmulaton",
		"hostd: {settings: {memory: 4GB}}":                "memory",
		"hostd: {settings: {traceEndpoint: 'otel:4317'}}": "traceEndpoint",
		"hostd: {settings: {pprofAddress: ':6060'}}":      "pprofAddress",
		"controller: {settings: {traceSampleRatio: 10}}":  "traceSampleRatio",
		"pool: Blue": "pool",
		"controller: {settings: {approveServingCsr: true}}": "needs controller.settings.servingCsr",
	} {
		_, err := tryRender(t, values, "--set=image.registry=registry.test/vmpool")
		assert.ErrorContains(t, err, want)
	}
	_, err := tryRender(t, "")
	assert.ErrorContains(t, err, "make images")
}
