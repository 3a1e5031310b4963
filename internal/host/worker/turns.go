package worker

import (
	"fmt"
	"sync"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
)

// maxHeldEvents is enough for one failed pull and one that succeeds.
const maxHeldEvents = 8

// turns holds back the events of a pull until its container's turn has come. All of a pod's images
// are pulled at once, but its events should not say that a container was reached when it was not.
type turns struct {
	emit func(*podv1.Event)

	mu      sync.Mutex
	reached map[string]bool
	held    map[string][]*podv1.Event
}

func newTurns(emit func(*podv1.Event)) *turns {
	return &turns{emit: emit, reached: map[string]bool{}, held: map[string][]*podv1.Event{}}
}

func (t *turns) inform(reason, container, format string, args ...any) {
	t.send(&podv1.Event{Reason: reason, Container: container, Message: fmt.Sprintf(format, args...)})
}

func (t *turns) warn(reason, container, format string, args ...any) {
	t.send(&podv1.Event{Warning: true, Reason: reason, Container: container, Message: fmt.Sprintf(format, args...)})
}

func (t *turns) send(event *podv1.Event) {
	event.Message = clip.Text(event.Message, maxEventBytes)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.reached[event.Container] {
		t.emit(event)
		return
	}
	held := append(t.held[event.Container], event)
	t.held[event.Container] = held[max(0, len(held)-maxHeldEvents):]
}

// advance sends the events of the containers that a status shows to have been reached.
func (t *turns) advance(pod *podv1.Pod, status *podv1.Status) {
	t.mu.Lock()
	defer t.mu.Unlock()
	blocked := false
	for _, container := range pod.GetContainers() {
		own := containerStatus(status, container.Name)
		if !blocked || status.GetInitialized() || container.Kind == podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL || own.GetImageId() != "" {
			t.reached[container.Name] = true
			for _, event := range t.held[container.Name] {
				t.emit(event)
			}
			delete(t.held, container.Name)
		}
		switch container.Kind {
		case podv1.ContainerKind_CONTAINER_KIND_INIT:
			blocked = blocked || own.GetTerminated() == nil || own.GetTerminated().ExitCode != 0
		case podv1.ContainerKind_CONTAINER_KIND_SIDECAR:
			blocked = blocked || !own.GetStarted()
		}
	}
}
