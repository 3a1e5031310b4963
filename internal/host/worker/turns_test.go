package worker

import (
	"testing"

	"github.com/stretchr/testify/assert"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestPullEventsWaitForTheirContainersTurn(t *testing.T) {
	pod := &podv1.Pod{Containers: []*podv1.Container{
		{Name: "init", Kind: podv1.ContainerKind_CONTAINER_KIND_INIT},
		{Name: "main", Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR},
	}}
	initEnded := func(code int32) *podv1.Status {
		ended := &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{ExitCode: code}}
		return &podv1.Status{Containers: []*podv1.ContainerStatus{{Name: "init", State: ended}}}
	}
	var sent []string
	turns := newTurns(func(event *podv1.Event) { sent = append(sent, event.Container) })
	turns.advance(pod, nil)
	turns.inform("Pulled", "main", "done")
	turns.inform("Pulled", "init", "done")
	turns.advance(pod, initEnded(1))
	assert.Equal(t, []string{"init"}, sent)
	turns.advance(pod, initEnded(0))
	turns.advance(pod, initEnded(0))
	assert.Equal(t, []string{"init", "main"}, sent)
}
