//go:build chaos

package chaos

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

var outageLength = flag.Duration("outage", 10*time.Minute, "how long the outages of TestOutage last; at least a minute")

const (
	// defaultToleration is how long Kubernetes leaves a pod on a silent Node, unless the pod says otherwise.
	defaultToleration = 300 * time.Second
	hostdLifetime     = 15 * time.Second
	// skipWebhook labels a pod that the API server does not show to the webhook.
	skipWebhook = "skip-webhook"
)

// TestOutage has the chart install two pools, and gives each an outage at the same time. The Nodes
// that stay ready matter: Kubernetes evicts nothing while it has lost them all.
func TestOutage(t *testing.T) {
	require.GreaterOrEqual(t, *outageLength, time.Minute, "-outage must outlast a host's lease and a Node's grace period")
	e := harness.Private(t, "--helm", "--hosts=0", "--controllers=1", "--pools="+harness.DefaultPool+","+harness.SecondPool)
	var outages sync.WaitGroup
	defer outages.Wait()
	run := func(name, pool string, outage func(*stricken)) {
		t.Run(name, func(t *testing.T) {
			s := &stricken{Env: e.For(t).In(e.NewNamespace(nil)), pool: pool}
			s.addHosts(3, leases.ReasonWitnessed)
			outage(s)
		})
	}
	outages.Go(func() { run("of every controller", harness.DefaultPool, loseEveryController) })
	outages.Go(func() { run("of hostd", harness.SecondPool, crashHostd) })
}

func loseEveryController(s *stricken) {
	node := api.NodeName(s.pool)
	startEveryWay(s)
	s.Kubectl("create", "service", "clusterip", "echo", fmt.Sprint("--tcp=", echoPort))
	service := s.Kubectl("get", "service", "echo", "--output=jsonpath={.spec.clusterIP}")
	endpoints := len(slices.DeleteFunc(slices.Clone(s.pods), func(pod *corev1.Pod) bool { return pod.Namespace != s.Namespace }))
	awaitEndpoints(s, endpoints)
	caller, traffic := startCaller(s.Env, s.pool, append([]string{service}, addressesOf(s.pods)...))
	s.pods = append(s.pods, caller)
	awaitServiceOnNode(s, service, true)

	// This one shows that Kubernetes does evict from the Node. It needs no VM for that.
	impatient := harness.Pod("impatient", harness.Idle)
	impatient.Annotations = map[string]string{api.AnnotationHostSelector: "rack=nowhere"}
	impatient.Spec.NodeName = node
	impatient.Spec.Tolerations = []corev1.Toleration{{
		Key: corev1.TaintNodeUnreachable, Operator: corev1.TolerationOpExists, Effect: corev1.TaintEffectNoExecute, TolerationSeconds: new(int64(1)),
	}}
	s.Create(impatient)

	system := s.In(devcluster.Namespace)
	system.Kubectl("scale", "deployment", node, "--replicas=0")
	s.Eventually("the controllers to go", func() error {
		if left := system.Kubectl("get", "pods", "--output=name", "--selector=app.kubernetes.io/component=controller,"+api.LabelPool+"="+s.pool); left != "" {
			return errors.New(left + " is left")
		}
		return nil
	})
	// No controller has seen these two, so only the first is rid of the default limit.
	lateByClass, lateByName := harness.Untargeted(harness.Pod("late-by-class", "true")), harness.Untargeted(harness.Pod("late-by-name", "true"))
	lateByClass.Spec.RuntimeClassName, lateByName.Spec.NodeName = &node, node
	s.Create(lateByClass, lateByName)
	s.endure(*outageLength, func() {})

	s.WaitPod(impatient.Name, "to be evicted", func(pod *corev1.Pod) bool { return pod.DeletionTimestamp != nil })
	if *outageLength > defaultToleration+2*time.Minute {
		assert.NotNil(s.T, s.GetPod(lateByName.Name).DeletionTimestamp, "the default limit has run out")
	}
	for _, pod := range s.pods {
		s.In(pod.Namespace).WaitPod(pod.Name, "to be marked not ready", func(pod *corev1.Pod) bool {
			return harness.Condition(pod, corev1.PodReady).Status == corev1.ConditionFalse
		})
	}
	awaitEndpoints(s, 0)
	awaitServiceOnNode(s, service, false)
	traffic.awaitRound(s.Env)

	system.Kubectl("scale", "deployment", node, "--replicas=1")
	scaled := time.Now()
	s.awaitRestored()
	awaitEndpoints(s, endpoints)
	s.T.Log("readiness and endpoints were back", time.Since(scaled).Round(100*time.Millisecond), "after the Deployment was scaled up")
	awaitServiceOnNode(s, service, true)
	s.WaitPhase(lateByClass.Name, corev1.PodSucceeded)
	s.WaitGone(impatient.Name)
	traffic.assertUnbroken(s.Env)
	s.assertNeverPaused()
}

// startEveryWay starts an echo server by each way of sending a pod to a pool.
func startEveryWay(s *stricken) {
	node, selector := api.NodeName(s.pool), map[string]string{api.LabelPool: s.pool}
	labelled := s.In(s.NewNamespace(selector))
	s.Kubectl("patch", "mutatingwebhookconfiguration", node,
		`--patch={"webhooks":[{"name":"selector.vmpool.io","objectSelector":{"matchExpressions":[{"key":"`+skipWebhook+`","operator":"DoesNotExist"}]}}]}`)
	tolerations := echoPod("", s.pool).Spec.Tolerations
	for _, way := range []struct {
		name string
		env  *harness.Env
		// limited is true if admission leaves the default limit for the leader to lift.
		limited bool
		target  func(*corev1.Pod)
	}{
		{"namespace", labelled, false, func(*corev1.Pod) {}},
		{"runtime-class", s.Env, false, func(pod *corev1.Pod) { pod.Labels[skipWebhook], pod.Spec.RuntimeClassName = "", &node }},
		{"selector", s.Env, false, func(pod *corev1.Pod) { pod.Spec.NodeSelector = selector }},
		{"selector-and-toleration", s.Env, false, func(pod *corev1.Pod) { harness.OnPool(pod, s.pool) }},
		{"without-the-webhook", s.Env, true, func(pod *corev1.Pod) { harness.OnPool(pod, s.pool).Labels[skipWebhook] = "" }},
		{"node-name", s.Env, true, func(pod *corev1.Pod) { pod.Spec.NodeName = node }},
		{"affinity", s.Env, true, func(pod *corev1.Pod) {
			pod.Spec.Tolerations = tolerations
			pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{
				NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{
					{Key: api.LabelPool, Operator: corev1.NodeSelectorOpIn, Values: []string{s.pool}},
				}}},
			}}}
		}},
	} {
		pod := harness.Untargeted(echoPod(way.name, s.pool))
		pod.Labels = map[string]string{"app": "echo"}
		way.target(pod)
		s.Eventually("admission to treat pod "+pod.Name+" as intended", func() error {
			admitted, err := s.Kube.CoreV1().Pods(way.env.Namespace).Create(s.T.Context(), pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			if err == nil && way.limited != slices.ContainsFunc(admitted.Spec.Tolerations, func(t corev1.Toleration) bool { return t.TolerationSeconds != nil }) {
				return fmt.Errorf("its tolerations are %v", admitted.Spec.Tolerations)
			}
			return err
		})
		s.pods = append(s.pods, way.env.Start(pod))
	}
}

func addressesOf(pods []*corev1.Pod) (addresses []string) {
	for _, pod := range pods {
		addresses = append(addresses, pod.Status.PodIP)
	}
	return addresses
}

func awaitEndpoints(s *stricken, ready int) {
	s.Eventually(fmt.Sprint(ready, " ready endpoints"), func() error {
		conditions := s.Kubectl("get", "endpointslices", "--output=jsonpath={.items[*].endpoints[*].conditions.ready}")
		if conditions == "" || strings.Count(conditions, "true") != ready {
			return fmt.Errorf("they are %q", conditions)
		}
		return nil
	})
}

// awaitServiceOnNode calls a Service through kube-proxy, which goes by the endpoints' readiness.
func awaitServiceOnNode(s *stricken, address string, answers bool) {
	s.Eventually(fmt.Sprintf("the Service to answer a node (%t)", answers), func() error {
		conn, err := s.Dial(s.T.Context(), devcluster.RealNode, "tcp", address+":"+strconv.Itoa(echoPort))
		if err == nil {
			_ = conn.Close()
		}
		if answers != (err == nil) {
			return errors.Join(errors.New("it does the opposite"), err)
		}
		return nil
	})
}

// crashHostd has hostd crash over and over on one host. On another it never starts, as in a long back-off.
func crashHostd(s *stricken) {
	crashing, down := s.hosts[0], s.hosts[1]
	for _, host := range []string{crashing, down} {
		pod := echoPod("on-"+host, s.pool)
		pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + "=" + host}
		s.pods = append(s.pods, s.Start(pod))
	}
	caller, traffic := startCaller(s.Env, s.pool, addressesOf(s.pods))
	s.pods = append(s.pods, caller)
	for i, pod := range s.pods {
		s.pods[i] = s.now(pod)
	}

	loop, loopErr := s.CrashLoop(s.T.Context(), devcluster.ProgramHostd, hostdLifetime, crashing)
	outage, outageErr := s.KeepDown(s.T.Context(), devcluster.ProgramHostd, down)
	require.NoError(s.T, errors.Join(loopErr, outageErr))
	runs := map[int]bool{}
	s.endure(*outageLength, func() {
		processes, err := s.Cluster.Processes(s.T.Context(), devcluster.ProgramHostd, crashing)
		require.NoError(s.T, err)
		for _, process := range processes {
			runs[process.PID] = true
		}
	})
	s.T.Logf("hostd ran %d times on %s", len(runs), crashing)
	assert.GreaterOrEqual(s.T, len(runs), int(*outageLength/(2*hostdLifetime)))
	assert.Contains(s.T, s.Kubectl("get", "vmhost", down), "NotReady")

	require.NoError(s.T, s.Heal(s.T.Context(), loop, outage))
	for _, pod := range s.pods {
		assert.Equal(s.T, "alive", s.WaitExec(pod.Name, "echo alive"))
		assert.Equal(s.T, pod, s.now(pod), "nothing was written to the pod")
	}
	for _, host := range []string{crashing, down} {
		pod := harness.OnPool(harness.Pod("after-on-"+host, "true"), s.pool)
		pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + "=" + host}
		s.Create(pod)
		s.WaitPhase(pod.Name, corev1.PodSucceeded)
	}
	traffic.assertUnbroken(s.Env)
	s.assertNeverPaused()
}
