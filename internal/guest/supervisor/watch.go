package supervisor

import (
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// maxEventMessage is the API server's limit.
const maxEventMessage = 1024

// notify needs s.mu.
func (s *Supervisor) notify() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// publish sends the status with the events that have gathered, in one update.
func (s *Supervisor) publish(status *podv1.Status) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !proto.Equal(s.status, status) {
		for _, event := range lifecycle.Events(s.current.Pod, s.status, status) {
			s.queue(event)
		}
		s.status = status
	} else if len(s.events) == 0 {
		return
	}
	s.notify()
}

// emit adds an event from the loop, which publishes before it rests.
func (s *Supervisor) emit(event *podv1.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue(event)
}

// warn adds an event from any goroutine.
func (s *Supervisor) warn(spec *podv1.Container, reason, message string) {
	s.emit(&podv1.Event{Warning: true, Container: spec.GetName(), Reason: reason, Message: message})
	s.Wake()
}

// Warn adds an event about the whole pod, from any goroutine.
func (s *Supervisor) Warn(reason, message string) { s.warn(nil, reason, message) }

// queue needs s.mu. With nobody watching, the oldest events make way.
func (s *Supervisor) queue(event *podv1.Event) {
	event.Message = lifecycle.Clip(event.Message, maxEventMessage)
	if len(s.events) == guestlink.MaxEvents {
		s.events = slices.Delete(s.events, 0, 1)
	}
	s.events = append(s.events, event)
}

// Watch sends the status at once and after every change. A slow watcher skips to the newest.
func (s *Supervisor) Watch(ctx context.Context, send func(*guestv1.Update) error) error {
	var sent *podv1.Status
	for ctx.Err() == nil {
		s.mu.Lock()
		update, changed := &guestv1.Update{Status: s.status}, s.changed
		// Until the Thaw it is not known whose events these are: the watcher may be a fork's.
		if s.frozen == nil {
			update.Events, s.events = s.events, nil
		}
		s.mu.Unlock()
		if update.Status != sent || len(update.Events) > 0 {
			if err := send(update); err != nil {
				return err
			}
			sent = update.Status
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
