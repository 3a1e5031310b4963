package qemu

import (
	"context"
	"sync"
)

// holds keeps bundles, templates and bases from the collector while no VM's record names them.
type holds struct {
	// mu is held for all of a collection, so that no hold can turn into a record unseen.
	mu     sync.Mutex
	counts map[string]int
}

// take holds the directories of these names, whether or not they exist yet.
func (h *holds) take(names ...string) (release func()) {
	h.add(names, 1)
	return sync.OnceFunc(func() { h.add(names, -1) })
}

func (h *holds) add(names []string, n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.counts == nil {
		h.counts = map[string]int{}
	}
	for _, name := range names {
		if h.counts[name] += n; h.counts[name] == 0 {
			delete(h.counts, name)
		}
	}
}

// turns lets one caller at a time make a thing, so that those who waited find it made.
type turns struct{ busy sync.Map }

func (t *turns) take(ctx context.Context, name string) (done func(), err error) {
	mine := make(chan struct{})
	for {
		theirs, taken := t.busy.LoadOrStore(name, mine)
		if !taken {
			return func() {
				t.busy.Delete(name)
				close(mine)
			}, nil
		}
		select {
		case <-theirs.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
