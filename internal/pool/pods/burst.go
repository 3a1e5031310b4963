package pods

import (
	"sync"
	"time"

	"golang.org/x/time/rate"
)

const (
	// burstPerSecond is the rate of placements above which they are a burst.
	burstPerSecond = 20
	// burstLinger bridges a stall of kube-scheduler or the API server.
	burstLinger = 3 * time.Second
)

// burst tells when pods come so fast that writes which can wait should.
type burst struct {
	mu    sync.Mutex
	usual *rate.Limiter
	until time.Time
}

func newBurst() *burst { return &burst{usual: rate.NewLimiter(burstPerSecond, 2*burstPerSecond)} }

func (b *burst) notePlacement(now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.usual.AllowN(now, 1) {
		b.until = now.Add(burstLinger)
	}
}

func (b *burst) lasts(now time.Time) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return now.Before(b.until)
}

// InBurst reports whether pods are being placed in a burst.
func (r *Reconciler) InBurst() bool { return r.burst.lasts(time.Now()) }
