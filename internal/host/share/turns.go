package share

import (
	"context"
	"fmt"
	"sync"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot/peer"
)

// turns keeps hosts from waiting for each other in a circle: while a host asks its peers for a
// subject, it lets none of them wait for it. So a caller only ever waits for a registry or a boot.
type turns struct {
	mu      sync.Mutex
	asking  map[subjectKey]int
	serving map[*served]subjectKey
}

type served struct{ cancel context.CancelCauseFunc }

type subjectKey struct {
	image       string
	vcpus       uint32
	memoryBytes int64
}

func keyOf(subject *snapshotv1.Subject) subjectKey {
	return subjectKey{subject.GetImage(), subject.GetTemplate().GetVcpus(), subject.GetTemplate().GetMemoryBytes()}
}

var errAsking = fmt.Errorf("%w: this host is asking its own peers for it", peer.ErrNotFound)

func newTurns() *turns {
	return &turns{asking: map[subjectKey]int{}, serving: map[*served]subjectKey{}}
}

// ask turns away all callers for a subject until done is called.
func (t *turns) ask(subject *snapshotv1.Subject) (done func()) {
	key := keyOf(subject)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.asking[key]++
	for call, wanted := range t.serving {
		if wanted == key {
			call.cancel(errAsking)
		}
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.asking[key]--; t.asking[key] == 0 {
			delete(t.asking, key)
		}
	}
}

// serve returns a context that ends, with the cause errAsking, when this host asks for the subject.
func (t *turns) serve(ctx context.Context, subject *snapshotv1.Subject) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	key, call := keyOf(subject), &served{cancel}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.serving[call] = key
	if t.asking[key] > 0 {
		cancel(errAsking)
	}
	return ctx, func() {
		cancel(nil)
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.serving, call)
	}
}
