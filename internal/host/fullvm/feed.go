package fullvm

import (
	"context"
	"sync"

	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// feed holds a pod's newest status, and the events that no watcher has had yet.
type feed struct {
	mu      sync.Mutex
	status  *podv1.Status
	events  []*podv1.Event
	changed chan struct{}
}

func newFeed() *feed { return &feed{changed: make(chan struct{})} }

// current returns nil until there is a status.
func (f *feed) current() *podv1.Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.status
}

func (f *feed) publish(pod *podv1.Pod, status *podv1.Status) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !proto.Equal(f.status, status) {
		events := lifecycle.Events(pod, f.status, status)
		f.status = status
		f.add(events...)
	}
}

func (f *feed) emit(event *podv1.Event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.add(event)
}

func (f *feed) add(events ...*podv1.Event) {
	f.events = append(f.events, events...)
	f.events = f.events[max(len(f.events)-guestlink.MaxEvents, 0):]
	close(f.changed)
	f.changed = make(chan struct{})
}

func (f *feed) watch(ctx context.Context, send func(*guestv1.Update) error) error {
	for {
		f.mu.Lock()
		update, changed := &guestv1.Update{Status: f.status, Events: f.events}, f.changed
		f.events = nil
		f.mu.Unlock()
		if err := send(update); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
