package podstatus

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"sigs.k8s.io/yaml"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const mainRunning = `phase: PHASE_RUNNING initialized: true containers {name: "main" ready: true started: true
	running {started_at {seconds: 100 nanos: 5}} image: "r.test/app:1" image_id: "r.test/app@sha256:1" user {uid: 1 gid: 2 groups: 2}}`

// stored is a pod as the API server would keep it.
type stored struct {
	t   *testing.T
	pod *corev1.Pod
	now time.Time
}

func store(t *testing.T, spec string) *stored {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: "uid-1", ResourceVersion: "7", Generation: 1}}
	pod.Status = corev1.PodStatus{Phase: corev1.PodPending, QOSClass: corev1.PodQOSBurstable}
	require.NoError(t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec))
	return &stored{t, pod, time.Unix(1000, 1)}
}

func (s *stored) apply(patch []byte) {
	before, err := json.Marshal(s.pod)
	require.NoError(s.t, err)
	after, err := strategicpatch.StrategicMergePatch(before, patch, corev1.Pod{})
	require.NoError(s.t, err)
	s.pod = &corev1.Pod{}
	require.NoError(s.t, json.Unmarshal(after, s.pod))
}

// observe writes the status, and checks that seeing the same again writes nothing.
func (s *stored) observe(seen Observation) corev1.PodStatus {
	s.t.Helper()
	for round := range 2 {
		s.now = s.now.Add(time.Minute)
		untouched := s.pod.DeepCopy()
		patch, err := Patch(s.pod, Compute(s.pod, seen, s.now), PatchOptions{})
		require.NoError(s.t, err)
		require.Equal(s.t, untouched, s.pod)
		if patch != nil {
			require.Zero(s.t, round, "a second patch: %s", patch)
			s.apply(patch)
		}
	}
	return s.pod.Status
}

func (s *stored) report(text string) corev1.PodStatus {
	s.t.Helper()
	status := &podv1.Status{}
	require.NoError(s.t, prototext.Unmarshal([]byte(text), status))
	return s.observe(Observation{Status: status, VMRunning: true, PodIP: "10.208.0.5", HostIP: "192.0.2.1"})
}

func (s *stored) condition(kind corev1.PodConditionType) string {
	condition := find(&s.pod.Status, kind)
	if condition == nil {
		return "absent"
	}
	return strings.TrimSpace(fmt.Sprint(condition.Status, " ", condition.Reason, " ", condition.Message))
}

func TestAPodsLife(t *testing.T) {
	s := store(t, `initContainers: [{name: setup}], containers: [{name: main, image: app, resources: {requests: {cpu: 0.5}},
		volumeMounts: [{name: v, mountPath: /v, readOnly: true}]}]`)

	status := s.observe(Observation{Reason: "Unschedulable", Message: "0/3 hosts"})
	started := status.StartTime
	assert.Equal(t, "0/3 hosts", status.Message)
	assert.Equal(t, "PodInitializing", status.ContainerStatuses[0].State.Waiting.Reason)
	assert.Equal(t, "False", s.condition(corev1.PodReadyToStartContainers))
	assert.Equal(t, "False ContainersNotInitialized containers with incomplete status: [setup]", s.condition(corev1.PodInitialized))
	assert.Equal(t, "False ContainersNotReady containers with unready status: [main]", s.condition(corev1.PodReady))

	status = s.report(mainRunning + `containers {name: "setup" terminated {reason: "Completed"}} containers {name: "invented" running {}}`)
	assert.Equal(t, corev1.PodRunning, status.Phase)
	assert.Empty(t, status.Reason+status.Message)
	assert.Equal(t, []corev1.HostIP{{IP: "192.0.2.1"}}, status.HostIPs)
	assert.True(t, status.InitContainerStatuses[0].Ready)
	encoded, err := json.Marshal(status.ContainerStatuses)
	require.NoError(t, err)
	assert.JSONEq(t, `[{"name": "main", "ready": true, "started": true, "restartCount": 0, "lastState": {},
		"state": {"running": {"startedAt": "1970-01-01T00:01:40Z"}}, "containerID": "`+ContainerID(s.pod, "main", 0)+`",
		"image": "r.test/app:1", "imageID": "r.test/app@sha256:1", "user": {"linux": {"uid": 1, "gid": 2, "supplementalGroups": [2]}},
		"resources": {"requests": {"cpu": "500m"}}, "allocatedResources": {"cpu": "500m"},
		"volumeMounts": [{"name": "v", "mountPath": "/v", "readOnly": true, "recursiveReadOnly": "Disabled"}]}]`, string(encoded))
	for _, condition := range status.Conditions {
		assert.Equal(t, "True", s.condition(condition.Type), condition.Type)
		assert.EqualValues(t, 1, condition.ObservedGeneration)
	}
	initializedAt := find(&status, corev1.PodInitialized).LastTransitionTime

	status = s.report(`phase: PHASE_RUNNING containers {name: "main" waiting {reason: "CrashLoopBackOff"} last_termination {exit_code: 3}}`)
	assert.Equal(t, ContainerID(s.pod, "main", 0), status.ContainerStatuses[0].ContainerID)
	assert.EqualValues(t, 3, status.ContainerStatuses[0].LastTerminationState.Terminated.ExitCode)

	status = s.report(`phase: PHASE_SUCCEEDED containers {name: "main" restart_count: 1 ready: true terminated {run: 1}}`)
	assert.False(t, status.ContainerStatuses[0].Ready)
	assert.NotEqual(t, ContainerID(s.pod, "main", 0), status.ContainerStatuses[0].ContainerID)
	assert.Equal(t, "False PodCompleted", s.condition(corev1.PodReady))
	assert.Equal(t, "True PodCompleted", s.condition(corev1.PodInitialized))
	assert.Equal(t, "False", s.condition(corev1.PodReadyToStartContainers))
	assert.Equal(t, initializedAt, find(&status, corev1.PodInitialized).LastTransitionTime)
	assert.Equal(t, started, status.StartTime)
	assert.Equal(t, corev1.PodQOSBurstable, status.QOSClass)

	assert.Equal(t, status, s.report(mainRunning), "an ended pod stays as it ended")
}

func TestReadinessCountsSidecarsAndGates(t *testing.T) {
	s := store(t, `readinessGates: [{conditionType: example.com/gate}], initContainers: [{name: proxy, restartPolicy: Always}], containers: [{name: main}]`)
	s.report(mainRunning + `containers {name: "proxy" running {} started: true}`)
	assert.Equal(t, "False ContainersNotReady containers with unready status: [proxy]", s.condition(corev1.PodReady))

	const allReady = mainRunning + `containers {name: "proxy" running {} started: true ready: true}`
	s.report(allReady)
	assert.Equal(t, "True", s.condition(corev1.ContainersReady))
	assert.Contains(t, s.condition(corev1.PodReady), `ReadinessGatesNotReady corresponding condition of pod readiness gate "example.com/gate" does not exist.`)

	s.apply([]byte(`{"status": {"conditions": [{"type": "example.com/gate", "status": "False"}]}}`))
	s.report(allReady)
	assert.Contains(t, s.condition(corev1.PodReady), `is not "True", but False`)

	s.apply([]byte(`{"status": {"conditions": [{"type": "example.com/gate", "status": "True"}]}}`))
	s.report(allReady)
	assert.Equal(t, "True", s.condition(corev1.PodReady))
}

func TestAnUnreachablePodKeepsItsContainers(t *testing.T) {
	s := store(t, `containers: [{name: main}]`)
	before := s.report(mainRunning)
	after := s.observe(Observation{Unreachable: true})
	assert.Equal(t, corev1.PodRunning, after.Phase)
	assert.Equal(t, before.ContainerStatuses, after.ContainerStatuses)
	assert.Contains(t, s.condition(corev1.PodReady), "False HostUnreachable")
	s.report(mainRunning)
	assert.Equal(t, "True", s.condition(corev1.PodReady))
}

func TestAPodThatEndsWithoutAVM(t *testing.T) {
	status := store(t, `containers: [{name: main}]`).observe(Observation{Status: DeadlineExceeded()})
	assert.Equal(t, corev1.PodFailed, status.Phase)
	assert.Equal(t, "DeadlineExceeded", status.Reason)
	assert.EqualValues(t, 137, status.ContainerStatuses[0].State.Terminated.ExitCode)

	s := store(t, `initContainers: [{name: setup}], containers: [{name: main}]`)
	status = s.report(`phase: PHASE_FAILED containers {name: "setup" terminated {exit_code: 1}}`)
	assert.Equal(t, "PodInitializing", status.ContainerStatuses[0].State.Waiting.Reason)
	assert.Equal(t, "False PodFailed", s.condition(corev1.PodReady))
}

func TestAResizeIsInfeasibleUntilTakenBack(t *testing.T) {
	s := store(t, `containers: [{name: main, resources: {requests: {cpu: 1}}}]`)
	s.report(mainRunning)
	s.pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse("2")
	assert.Equal(t, "1", s.report(mainRunning).ContainerStatuses[0].Resources.Requests.Cpu().String())
	assert.Contains(t, s.condition(corev1.PodResizePending), "True Infeasible")
	s.pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse("1000m")
	s.report(mainRunning)
	assert.Equal(t, "absent", s.condition(corev1.PodResizePending))
}

func TestOutOfRangeReportsStayStorable(t *testing.T) {
	status := store(t, `containers: [{name: main}]`).report(`phase: 99 containers {name: "main" restart_count: 4294967295
		running {started_at {seconds: 999999999999999}} last_termination {finished_at {seconds: -62135596800}}}`)
	assert.Equal(t, corev1.PodPending, status.Phase)
	assert.Positive(t, status.ContainerStatuses[0].RestartCount)
}

func TestAPatchLeavesWhatOthersWroteMeanwhile(t *testing.T) {
	s := store(t, `containers: [{name: main}]`)
	s.report(mainRunning)
	placed := corev1.PodCondition{Type: "vmpool.io/Placed", Status: corev1.ConditionTrue}
	options := PatchOptions{Annotations: map[string]string{"vmpool.io/host": "host-1"}, MatchResourceVersion: true}
	patch, err := Patch(s.pod, Compute(s.pod, Observation{Unreachable: true, Conditions: []corev1.PodCondition{placed}}, s.now), options)
	require.NoError(t, err)
	assert.Contains(t, string(patch), `"metadata":{"annotations":{"vmpool.io/host":"host-1"},"resourceVersion":"7","uid":"uid-1"}`)
	assert.NotContains(t, string(patch), "containerStatuses")

	s.apply([]byte(`{"metadata": {"annotations": {"theirs": "1"}}, "status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}}`))
	s.apply(patch)
	assert.Equal(t, "True", s.condition(corev1.DisruptionTarget))
	assert.Equal(t, "True", s.condition(placed.Type))
	assert.Len(t, s.pod.Annotations, 2)
}
