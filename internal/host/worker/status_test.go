package worker

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestACrashUnderOnFailureRerunsOnlyUnfinishedWork(t *testing.T) {
	pod := podOf(podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE, "a", "b")
	unfinished := crashedStatus(&podv1.Status{Containers: []*podv1.ContainerStatus{exited("a", 0), runningAs("b", 0)}}, time.Now())
	assert.True(t, needsAnotherVM(pod, unfinished))

	finished := crashedStatus(&podv1.Status{Containers: []*podv1.ContainerStatus{exited("a", 0), exited("b", 0), runningAs("sidecar", 0)}}, time.Now())
	assert.False(t, needsAnotherVM(pod, finished))
	assert.Equal(t, podv1.Phase_PHASE_SUCCEEDED, finalStatus(pod, finished, time.Now()).Phase)
}

func TestFinalStatus(t *testing.T) {
	pod := podOf(podv1.RestartPolicy_RESTART_POLICY_ALWAYS, "done", "looping", "unseen")
	pod.Stop = &podv1.Stop{Reason: "Evicted", Message: "why"}
	status := finalStatus(pod, &podv1.Status{Containers: []*podv1.ContainerStatus{
		exited("done", 0), {Name: "looping", LastTermination: &podv1.Terminated{ExitCode: 2}},
	}}, time.Now())
	assert.Equal(t, podv1.Phase_PHASE_FAILED, status.Phase)
	assert.Equal(t, "Evicted", status.Reason)
	var codes []int32
	for _, container := range status.Containers {
		codes = append(codes, container.GetTerminated().ExitCode)
	}
	assert.Equal(t, []int32{0, 2, 137}, codes)

	premature := &podv1.Status{Phase: podv1.Phase_PHASE_SUCCEEDED, Containers: []*podv1.ContainerStatus{runningAs("done", 0)}}
	assert.NotNil(t, finalStatus(pod, premature, time.Now()).Containers[0].GetTerminated(), "nothing runs in a pod that has ended")
}
