package image

import "sync"

// activity counts the work in progress on each image name, for those who wait for it to end.
type activity struct {
	mu     sync.Mutex
	byName map[string]int
	// next is closed at the next change.
	next chan struct{}
}

func (a *activity) begin(name string) (end func()) {
	a.add(name, 1)
	return func() { a.add(name, -1) }
}

func (a *activity) add(name string, delta int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.byName == nil {
		a.byName = map[string]int{}
	}
	if a.byName[name] += delta; a.byName[name] == 0 {
		delete(a.byName, name)
	}
	if a.next != nil {
		close(a.next)
		a.next = nil
	}
}

// watch says whether there is work on a name, and returns a channel that is closed when that may have changed.
func (a *activity) watch(name string) (busy bool, changed <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.next == nil {
		a.next = make(chan struct{})
	}
	return a.byName[name] > 0, a.next
}
