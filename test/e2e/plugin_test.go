//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/plugin/act"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/show"
	"github.com/vmpool/vmpool/scheduler"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// remembering keeps a number in its shell's memory, and logs it on SIGUSR1.
const remembering = `n=$RANDOM$RANDOM; trap 'echo still $n' USR1; trap 'exit 0' TERM; echo drew $n; while :; do sleep inf & wait; done`

// drawnBy returns the number of a pod that runs the script remembering.
func drawnBy(e *harness.Env, pod string) string { return strings.Fields(e.WaitLog(pod, "\n"))[1] }

func assertRemembers(e *harness.Env, pod, drawn string) {
	e.T.Helper()
	e.WaitExec(pod, "kill -USR1 1")
	assert.Equal(e.T, "drew "+drawn+"\nstill "+drawn+"\n", e.WaitLog(pod, "still "+drawn+"\n"))
}

func withLimit(pod *corev1.Pod, name corev1.ResourceName, amount string) *corev1.Pod {
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{name: resource.MustParse(amount)}
	return pod
}

// The steps share one pod, two open hosts at most, and two users who have only the chart's roles.
func TestPluginOperatesAPool(t *testing.T) {
	s, other := isolatePair(t)
	e, host := s.Env, s.host
	viewer, operator := poolUser(e, harness.DefaultPool, "viewer"), poolUser(e, harness.DefaultPool, "operator")
	t.Cleanup(func() {
		administrator(e).run("uncordon", host)
		administrator(e).run("uncordon", other)
	})
	started := e.Start(harness.Pod("mover", remembering))
	drawn := drawnBy(e, "mover")
	step := func(name string, test func(t *testing.T, e *harness.Env, viewer, operator pluginUser)) {
		require.True(t, t.Run(name, func(t *testing.T) {
			viewer.e, operator.e = e.For(t), e.For(t)
			test(t, e.For(t), viewer, operator)
		}))
	}

	step("a viewer sees who runs where", func(t *testing.T, e *harness.Env, viewer, _ pluginUser) {
		assert.Regexp(t, `(?m)^`+host+` +default +Ready +1/\d+ +█░+ 0.25/4 +█+░+ \d+Mi/4Gi$`, viewer.awaitText(" 0.25/4 ", "hosts", "--pool=default"))
		assert.Contains(t, viewer.run("hosts", "--output=wide"), " "+s.vmHost().Spec.Enrolment.Address+" ")
		assert.Regexp(t, `(?m)^mover +`+host+` +Running +`+started.Status.PodIP+` `, viewer.run("pods"))
		assert.Empty(t, reportOf[show.PodList](viewer, "pods", "--all-namespaces", "--host="+other).Items)
		var pods show.PodList
		require.NoError(t, yaml.UnmarshalStrict([]byte(administrator(e).awaitText("used:", "pods", "--output=yaml")), &pods))
		assert.Less(t, *pods.Items[0].MemoryBytes.Used, pods.Items[0].MemoryBytes.Total)
		assert.Equal(t, 2, strings.Count(viewer.run("top", "--iterations=2", "--interval=100ms"), "\nmover "))

		status := reportOf[show.PoolList](viewer, "status", "--pool=default").Items[0]
		assert.Regexp(t, "^"+status.Leader+"_", e.Kubectl("get", "lease", "vmpool-default", "--namespace=vmpool-system", "--output=jsonpath={.spec.holderIdentity}"))
		assert.Equal(t, 1, status.Hosts["Ready"])
		assert.Equal(t, map[cluster.State]int{cluster.Running: 1}, status.Pods)
		viewer.awaitText("Largest pod:   cpu: 3750m, memory: ", "status", "--pool=default")
		assert.Contains(t, viewer.run("status"), "Pool:          second\nLeader:        unknown: ", "the role is for one pool")
	})

	step("each role has only its own rights", func(t *testing.T, _ *harness.Env, viewer, operator pluginUser) {
		for _, args := range [][]string{{"cordon", host}, {"uncordon", other}, {"drain", host}, {"move", "mover"}, {"remove", host}, {"join-command", "--pool=default"}} {
			assert.Contains(t, viewer.refused(args...), "is forbidden", args)
		}
		for _, command := range []string{"hibernate", "wake", "snapshot", "fork"} {
			assert.Contains(t, viewer.refused(command, "mover"), "is forbidden", command)
			assert.Contains(t, operator.refused(command, "mover"), "is forbidden", command)
		}
		assert.Contains(t, operator.refused("join-command", "--pool=second"), "is forbidden")
		assert.Contains(t, operator.refused("join-command", "--pool=default"), "set the chart's joinService.type, or give --address")
	})

	step("why names each host's reason, and its remedy works", func(t *testing.T, e *harness.Env, viewer, operator pluginUser) {
		picky := harness.Pod("picky", "true")
		picky.Annotations = map[string]string{api.AnnotationHostSelector: "rack=nowhere"}
		e.Create(withLimit(harness.Pod("large", harness.Idle), corev1.ResourceCPU, "3800m"), withLimit(harness.Pod("huge", "true"), corev1.ResourceCPU, "60"), picky)

		why := viewer.awaitText(host+" has too little free CPU: 3.75 of 4.\n  Free 0.05 more there, or keep the pod's limits within cpu: 3750m, ", "why", "large")
		assert.Contains(t, why, other+" is cordoned or being drained.\n  Open it: kubectl vmpool uncordon "+other+"\n")
		assert.Contains(t, viewer.awaitText("Insufficient cpu", "why", "huge"), host+" is too small: all its CPU is 4.")
		viewer.awaitText(host+` does not match the pod's host selector "rack=nowhere"`, "why", "pod/picky")
		assert.Contains(t, viewer.run("status", "--pool=default"), "Waiting:       3 pods\n")
		assert.Equal(t, "Pod "+e.Namespace+"/mover: Running on "+host, viewer.run("why", "mover"))
		assert.True(t, slices.ContainsFunc(reportOf[show.Explanation](namespaceEditor(e), "why", "large").Items, func(v show.Verdict) bool {
			return v.Host == host && v.Reason == scheduler.NoCPU
		}), "the pod's owner needs no right to hosts")

		assert.Equal(t, other+" is uncordoned", operator.run("uncordon", other))
		large := e.WaitReady("large")
		assert.Equal(t, other, harness.HostOf(large))
		assert.Zero(t, harness.Condition(large, api.ConditionHostFits))
	})

	step("a move and a drain that lack room say so", func(t *testing.T, e *harness.Env, viewer, operator pluginUser) {
		assert.Contains(t, operator.refused("move", "mover", other, "--patience=0"), "Host "+other+" cannot take the pod: 0/1 hosts: 1 lacks CPU")
		assert.Empty(t, s.vmHost().Spec.Moves)
		assert.Contains(t, operator.refused("move", "mover", e.Hosts(harness.SecondPool, 1)[0]), "is in pool second, not default")

		viewer.awaitText("1 lacks CPU", "drain", host, "--dry-run")
		assert.Equal(t, show.Evict, reportOf[show.DrainPlan](viewer, "drain", host, "--dry-run", "--force").Items[0].Fate)
		assert.False(t, s.vmHost().Spec.Drain)
		assert.Regexp(t, `(?s)error: `+host+` is not drained: .*kubectl vmpool uncordon `+host, operator.interruptAt("/mover has no host to move to", "drain", host))
		viewer.awaitText("/mover has no host to move to", "hosts", "--output=wide")
		operator.run("uncordon", host)
		e.Kubectl("delete", "pods", "large", "huge", "picky")
	})

	step("an operator moves a pod, and drains it back", func(t *testing.T, e *harness.Env, viewer, operator pluginUser) {
		assert.Contains(t, operator.run("move", "mover", other, patient), "mover: Moved from "+host+" to "+other)
		assert.Equal(t, other, harness.HostOf(e.GetPod("mover")))
		assert.Equal(t, host, reportOf[act.Outcome](operator, "move", "mover", patient).Host)
		assert.Empty(t, s.vmHost().Spec.Moves)
		assert.NotContains(t, e.GetPod("mover").Annotations, api.AnnotationHostSelector)

		assert.Regexp(t, `mover +Move +`+other, viewer.awaitText(" Move ", "drain", host, "--dry-run"))
		result := harness.Try(operator.command("drain", host))
		require.NoError(t, result.Err)
		assert.Equal(t, "Ready,Drained", s.vmHost().Status.Summary.State)
		assert.Contains(t, result.Stderr, fmt.Sprintf("[1/1] %s/mover: Moved from %s to %s", e.Namespace, host, other))
		assert.Contains(t, result.Stdout, host+" is drained")
		assertRemembers(e, "mover", drawn)

		operator.run("uncordon", host)
		assert.Equal(t, "Ready", s.vmHost().Status.Summary.State)
		operator.run("cordon", host)
		assert.Equal(t, "Ready,Cordoned", s.vmHost().Status.Summary.State)
	})

	step("a wake without room fails with the cause, and stands", func(t *testing.T, e *harness.Env, _, operator pluginUser) {
		administrator(e).run("hibernate", "mover", patient)
		assert.Contains(t, operator.refused("move", "mover"), "its state is Hibernated")
		operator.run("cordon", other)
		assert.Regexp(t, `(?s)are cordoned.*kubectl vmpool hibernate mover`, administrator(e).refused("wake", "mover", "--patience=0"))
		operator.run("uncordon", host)
		assert.Equal(t, host, harness.HostOf(e.WaitReady("mover")))
	})
}

func TestPluginRemovesADeadHost(t *testing.T) {
	e := harness.Plain(t)
	operator := poolUser(e, harness.SecondPool, "operator")
	host := e.TemporaryHost(harness.SecondPool)
	assert.Contains(t, operator.refused("remove", host, "--dead"), "is Ready, so it is not dead")

	e.Devcluster("host", "kill", host)
	scaleIn{Env: e}.awaitState(host, "NotReady")
	assert.Equal(t, host+" is removed from pool second", operator.run("remove", host, "--dead"))
	assert.ErrorContains(t, e.TryKubectl("get", "vmhost", host).Err, "NotFound")
}

func TestPluginSavesAndForksForANamespacesEditor(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	deleteSnapshotsAfter(e)
	editor := namespaceEditor(e)
	original := withLimit(harness.Pod("original", remembering), corev1.ResourceMemory, "64Mi")
	original.Labels = map[string]string{"policy": "strict"}
	held := harness.Pod("held", "true")
	held.Spec.HostPID = true
	e.Create(original, held)
	e.WaitReady("original")
	drawn := drawnBy(e, "original")

	assert.Regexp(t, `^VMSnapshot warm is ready: \d+[KM]i on \d hosts?$`, editor.run("snapshot", "original", "warm", "--ttl=1h", patient))
	expectKubectl(e, "True 1h", "get", "vmsnapshot", "warm", `--output=jsonpath={.status.conditions[?(@.type=="Ready")].status} {.spec.ttl}`)
	assert.Contains(t, editor.refused("snapshot", "original", "warm"), "already exists")
	assert.Contains(t, editor.refused("snapshot", "original", "--ttl=3days"), "ttl is a positive duration")
	awaitHeld(e, "held", "UnsupportedPodSpec", "")
	assert.Contains(t, editor.refused("snapshot", "held", "--patience=0"), "is not running yet")
	assert.Contains(t, editor.refused("hibernate", "held", "--patience=0"), "spec.hostPID")
	assert.Contains(t, editor.refused("move", "original"), "is forbidden")

	forks := reportOf[act.Outcomes](editor, "fork", "original", "--count=2", patient).Items
	require.Len(t, forks, 2)
	for _, fork := range forks {
		assert.Equal(t, corev1.PodRunning, e.GetPod(fork.Name).Status.Phase)
		assert.Equal(t, "strict", e.GetPod(fork.Name).Labels["policy"])
		assertRemembers(e, fork.Name, drawn)
	}
	expectKubectl(e, "warm", "get", "vmsnapshots", "--output=jsonpath={.items[*].metadata.name}")

	assert.Contains(t, editor.run("hibernate", "original", patient), "original is hibernated")
	assert.Equal(t, corev1.ConditionTrue, harness.Condition(e.GetPod("original"), api.ConditionHibernated).Status)
	assert.Regexp(t, `(?m)^original +- +Hibernated `, editor.run("pods"))
	checkUninstall(e)
	assert.Contains(t, editor.run("wake", "original", patient), "original is awake on host-")
	assertRemembers(e, "original", drawn)
}

// checkUninstall expects the sleeping pod "original" and the VMSnapshot "warm".
func checkUninstall(e *harness.Env) {
	viewer := poolUser(e, harness.DefaultPool, "viewer")
	// Its claim does not exist, so nothing ever binds or uses it.
	e.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: %[1]s}, spec: {storageClassName: vmpool-default, capacity: {storage: 1Gi},
accessModes: [ReadWriteOnce], hostPath: {path: /nonexistent}, claimRef: {namespace: %[1]s, name: data}}}`, e.Namespace))
	defer e.Kubectl("delete", "persistentvolume", e.Namespace, "--wait=false")
	labelled := e.NewNamespace(map[string]string{api.LabelPool: harness.DefaultPool})

	assert.Contains(e.T, viewer.refused("uninstall-check"), "--pool: default, second")
	report := viewer.run("uninstall-check", "--pool=default")
	for _, row := range []string{
		`Pod +%s +original +- +- +Deleted in its sleep`, `VMSnapshot +%s +warm +- +\S+i +Kept`, `PersistentVolume +- +%[1]s +%[1]s/data +1Gi `,
	} {
		assert.Regexp(e.T, "(?m)^"+fmt.Sprintf(row, e.Namespace), report)
	}
	assert.Regexp(e.T, `(?m)^Namespace +- +`+labelled+` .*without a VM`, report)
	assert.NotContains(e.T, viewer.run("uninstall-check", "--pool=second"), e.Namespace)
}
