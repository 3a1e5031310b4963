package image

import (
	"context"
	"errors"
	"sync"
)

var errClosed = errors.New("the image store is closed")

// flights runs one piece of work for all the callers that ask for it at the same time, and
// cancels it when the last of them has left.
type flights[T any] struct {
	mu      sync.Mutex
	byKey   map[string]*flight[T]
	closed  bool
	running sync.WaitGroup
}

type flight[T any] struct {
	waiters int
	cancel  context.CancelFunc
	done    chan struct{}
	result  T
	err     error
}

// do returns the outcome of the work under key, and whether it was another caller's work.
func (g *flights[T]) do(ctx context.Context, key string, work func(context.Context) (T, error)) (result T, joined bool, err error) {
	g.mu.Lock()
	if g.closed {
		g.mu.Unlock()
		return result, false, errClosed
	}
	f, joined := g.byKey[key]
	if !joined {
		f = g.start(context.WithoutCancel(ctx), key, work)
	}
	f.waiters++
	g.mu.Unlock()

	select {
	case <-f.done:
		return f.result, joined, f.err
	case <-ctx.Done():
		g.mu.Lock()
		defer g.mu.Unlock()
		if f.waiters--; f.waiters == 0 {
			g.end(key, f)
		}
		return result, joined, ctx.Err()
	}
}

func (g *flights[T]) start(ctx context.Context, key string, work func(context.Context) (T, error)) *flight[T] {
	ctx, cancel := context.WithCancel(ctx)
	f := &flight[T]{cancel: cancel, done: make(chan struct{})}
	if g.byKey == nil {
		g.byKey = map[string]*flight[T]{}
	}
	g.byKey[key] = f
	g.running.Go(func() {
		f.result, f.err = work(ctx)
		g.mu.Lock()
		defer g.mu.Unlock()
		g.end(key, f)
		close(f.done)
	})
	return f
}

func (g *flights[T]) end(key string, f *flight[T]) {
	f.cancel()
	if g.byKey[key] == f {
		delete(g.byKey, key)
	}
}

// close cancels all work and waits for it to end.
func (g *flights[T]) close() {
	g.mu.Lock()
	g.closed = true
	for key, f := range g.byKey {
		g.end(key, f)
	}
	g.mu.Unlock()
	g.running.Wait()
}
