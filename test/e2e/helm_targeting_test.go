//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// expectKubectl waits until kubectl prints exactly the wanted text.
func expectKubectl(e *harness.Env, want string, args ...string) {
	e.T.Helper()
	e.Eventually("kubectl "+strings.Join(args, " "), func() error {
		result := e.TryKubectl(args...)
		if got := strings.TrimSpace(result.Stdout); result.Err == nil && got != want {
			return fmt.Errorf("it printed %q, not %q", got, want)
		}
		return result.Err
	})
}

func awaitWebhook(e *harness.Env) {
	e.T.Helper()
	e.Eventually("the webhook to answer", func() error {
		return e.TryKubectl("run", "probe", "--image="+devcluster.BusyboxImage, "--dry-run=server").Err
	})
}

func TestHelmTargeting(t *testing.T) {
	e := harness.Helm(t)
	labelled := e.In(e.NewNamespace(map[string]string{api.LabelPool: harness.SecondPool}))
	awaitWebhook(labelled)
	const script = "uname -r; " + harness.Idle
	pod := func(name string, change func(*corev1.PodSpec)) *corev1.Pod {
		pod := harness.Untargeted(harness.Pod(name, script))
		change(&pod.Spec)
		return pod
	}
	ways := []struct {
		env  *harness.Env
		pool string
		pod  *corev1.Pod
	}{
		{e, harness.DefaultPool, harness.Pod("label-and-toleration", script)},
		{e, harness.DefaultPool, pod("label-alone", func(spec *corev1.PodSpec) {
			spec.NodeSelector = map[string]string{api.LabelPool: harness.DefaultPool}
		})},
		{e, harness.DefaultPool, pod("node-name", func(spec *corev1.PodSpec) { spec.NodeName = api.NodeName(harness.DefaultPool) })},
		{e, harness.SecondPool, pod("runtime-class", func(spec *corev1.PodSpec) { spec.RuntimeClassName = new(api.NodeName(harness.SecondPool)) })},
		{labelled, harness.SecondPool, pod("namespace", func(*corev1.PodSpec) {})},
	}
	e.Create(pod("untargeted", func(*corev1.PodSpec) {}))
	for _, way := range ways {
		way.env.Create(way.pod)
	}

	for _, way := range ways {
		ran := way.env.WaitReady(way.pod.Name)
		assert.Equal(t, api.NodeName(way.pool), ran.Spec.NodeName, ran.Name)
		assert.Equal(t, way.pool+" "+strings.TrimSpace(way.env.WaitLog(ran.Name, "\n")),
			e.Kubectl("get", "vmhost", harness.HostOf(ran), "--output=jsonpath={.spec.pool} {.status.guestKernel}"), ran.Name)
		// A toleration with a time limit would evict the pod while the controllers are away.
		ran = way.env.WaitPod(ran.Name, "to lose its time limits", func(pod *corev1.Pod) bool {
			return !slices.ContainsFunc(pod.Spec.Tolerations, func(t corev1.Toleration) bool { return t.TolerationSeconds != nil })
		})
		for _, taint := range []string{corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable} {
			assert.Contains(t, ran.Spec.Tolerations, corev1.Toleration{Key: taint, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute}, ran.Name)
		}
	}
	assert.NotContains(t, e.WaitReady("untargeted").Spec.NodeName, "vmpool-")
}

func TestHelmTest(t *testing.T) {
	e := harness.Helm(t)
	release := api.NodeName(harness.SecondPool)
	assert.Contains(t, e.Helm("test", release), "Succeeded")
	assert.Equal(t, release, e.In(devcluster.Namespace).GetPod(release+"-test").Spec.NodeName)
	e.In(devcluster.Namespace).Kubectl("delete", "pod", release+"-test")
}

func TestHelmWebhookOutage(t *testing.T) {
	e := harness.Helm(t)
	system := e.In(devcluster.Namespace)
	labelled := e.In(e.NewNamespace(map[string]string{api.LabelPool: harness.SecondPool}))
	deployment := "deployment/" + api.NodeName(harness.SecondPool)
	replicas := system.Kubectl("get", deployment, "--output=jsonpath={.spec.replicas}")
	restore := func() {
		system.Kubectl("scale", deployment, "--replicas="+replicas)
		system.Kubectl("rollout", "status", deployment)
		awaitWebhook(labelled)
	}
	t.Cleanup(restore)
	system.Kubectl("scale", deployment, "--replicas=0")
	expectKubectl(system, "", "get", "pods", "--output=name", "--selector=app.kubernetes.io/component=controller,"+api.LabelPool+"="+harness.SecondPool)

	refused := labelled.TryKubectl("run", "inside", "--image="+devcluster.BusyboxImage)
	assert.ErrorContains(t, refused.Err, "namespace.vmpool.io")
	e.Create(harness.Untargeted(harness.Pod("outside", "true")), harness.OnPool(harness.Pod("targeted", "true"), harness.SecondPool))
	e.WaitPhase("outside", corev1.PodSucceeded)

	restore()
	e.WaitPhase("targeted", corev1.PodSucceeded)
}

func TestHelmDaemonSetThatToleratesEverything(t *testing.T) {
	e := harness.Helm(t)
	e.Apply(`
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 1
      containers: [{name: main, image: ` + devcluster.BusyboxImage + `, command: [sleep, inf]}]
`)
	onPool := []string{"get", "pods", "--field-selector=spec.nodeName=" + api.NodeName(harness.DefaultPool), "--output=jsonpath={.items[*].metadata.name}"}
	var held string
	e.Eventually("an event that names the DaemonSet and gives the patch", func() error {
		held = e.Kubectl(onPool...)
		events := e.Kubectl("get", "events", "--field-selector=involvedObject.name="+held, "--output=jsonpath={.items[*].message}")
		if held == "" || !strings.Contains(events, "agent") || !strings.Contains(events, "DoesNotExist") {
			return errors.New("the events are: " + events)
		}
		return nil
	})
	e.Kubectl("wait", "pods", "--for=condition=Ready", "--field-selector=spec.nodeName="+devcluster.RealNode, "--timeout="+harness.Patience.String())
	assert.Equal(t, held, e.Kubectl(onPool...), "the pod was replaced")
	pod := e.GetPod(held)
	assert.Equal(t, corev1.PodPending, pod.Status.Phase)
	assert.Empty(t, harness.HostOf(pod))

	patch := regexp.MustCompile(`patch daemonset NAME -p '(.*)'`).FindStringSubmatch(e.Helm("get", "notes", api.NodeName(harness.DefaultPool)))
	require.NotNil(t, patch)
	e.Kubectl("patch", "daemonset", "agent", "-p", patch[1])
	e.Kubectl("rollout", "status", "daemonset/agent")
	expectKubectl(e, "", onPool...)
}

func TestHelmWebhookLetsRulesAboutHostsPastTheScheduler(t *testing.T) {
	e := harness.Helm(t)
	awaitWebhook(e)
	hosts := e.Hosts(harness.DefaultPool, 2)[:2]
	const spread = `topologySpreadConstraints: [{topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, ` + ofReplicas + `}]`
	first, second := withSpec(t, replicaOn("first", hosts...), spread), withSpec(t, replicaOn("second", hosts...), spread)
	second.Labels["role"] = "leader"
	follower := withSpec(t, harness.Pod("follower", harness.Idle), `affinity: {podAffinity: {
  requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {role: leader}}}]}}`)
	e.Create(follower, first, second)
	assert.NotEqual(t, awaitPlaced(e, "first"), awaitPlaced(e, "second"))
	assert.Equal(t, awaitPlaced(e, "second"), awaitPlaced(e, "follower"))
}
