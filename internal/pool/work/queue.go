// Package work runs the leader's reconcile loops.
package work

import (
	"context"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/workqueue"
)

// Queue hands each key to one worker at a time, and retries failures for as long as it runs.
type Queue[Key comparable] struct {
	workqueue.TypedRateLimitingInterface[Key]
}

// NewQueue returns a queue that must be run, or shut down.
func NewQueue[Key comparable]() Queue[Key] { return newQueue(workqueue.DefaultQueue[Key]()) }

func newQueue[Key comparable](order workqueue.Queue[Key]) Queue[Key] {
	// Only per key: client-go's default also caps all keys together at ten a second.
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[Key](10*time.Millisecond, 10*time.Second)
	ordered := workqueue.NewTypedWithConfig(workqueue.TypedQueueConfig[Key]{Queue: order})
	delaying := workqueue.NewTypedDelayingQueueWithConfig(workqueue.TypedDelayingQueueConfig[Key]{Queue: ordered})
	return Queue[Key]{workqueue.NewTypedRateLimitingQueueWithConfig(backoff, workqueue.TypedRateLimitingQueueConfig[Key]{DelayingQueue: delaying})}
}

// AddAfter adds the key after the delay, or after ten minutes if that is sooner: a timer cannot be
// cancelled, and would outlast its object. Whoever is woken early sets it again.
func (q Queue[Key]) AddAfter(key Key, delay time.Duration) {
	q.TypedRateLimitingInterface.AddAfter(key, min(delay, 10*time.Minute))
}

// Run calls reconcile from that many workers until ctx ends, and returns once all have stopped.
func (q Queue[Key]) Run(ctx context.Context, workers int, log *slog.Logger, reconcile func(context.Context, Key) error) {
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for {
				key, closed := q.Get()
				if closed || ctx.Err() != nil {
					return
				}
				q.finish(ctx, key, reconcile(ctx, key), log)
			}
		})
	}
	<-ctx.Done()
	q.ShutDown()
	running.Wait()
}

func (q Queue[Key]) finish(ctx context.Context, key Key, err error, log *slog.Logger) {
	defer q.Done(key)
	if err == nil || ctx.Err() != nil {
		q.Forget(key)
		return
	}
	// These only mean that a cache was behind, unless they go on.
	level := slog.LevelWarn
	if (apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err)) && q.NumRequeues(key) < 8 {
		level = slog.LevelDebug
	}
	log.Log(ctx, level, "Will try again", "key", key, "err", err)
	q.AddRateLimited(key)
}

// Signal wakes a loop. Wakes that come while it is busy merge into one.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
