package keeper

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

const (
	vouchTimeout = 4 * time.Second
	// Witnesses are tried this often while they are not needed, so that a firewall shows before they are.
	probeInterval = 10 * time.Second
)

// askWitness returns nil if the witness vouches, and errDenied if it says that it never will.
type askWitness func(ctx context.Context, w witness, serial uint64) error

// keepVouched turns to the witnesses while the leader is silent. Rounds overlap, so that a call
// which hangs holds up no other.
func (k *keeper) keepVouched(ctx context.Context, ask askWitness) {
	var calls sync.WaitGroup
	defer calls.Wait()
	for {
		k.mu.Lock()
		held, granted, news := k.record.Terms, k.granted, k.news
		k.mu.Unlock()
		asked := k.now()
		var again <-chan time.Time
		if wait := granted + held.patience() - asked; len(held.Witnesses) > 0 && wait > 0 {
			again = time.After(wait)
		} else if len(held.Witnesses) > 0 {
			again = time.After(held.askInterval())
		}
		if asked >= granted+held.patience() {
			var vouches atomic.Int32
			for _, w := range held.Witnesses {
				calls.Go(func() {
					if ask.within(ctx, w, held.Serial) == nil && int(vouches.Add(1)) == held.quorum() {
						k.vouchedFor(asked, held)
					}
				})
			}
			// A slow round of a short lease pauses and resumes, which must not start another.
			if len(held.Witnesses) > 0 {
				news = nil
			}
		}
		select {
		case <-ctx.Done():
			return
		case <-news:
		case <-again:
		}
	}
}

func (ask askWitness) within(ctx context.Context, w witness, serial uint64) error {
	ctx, cancel := context.WithTimeout(ctx, vouchTimeout)
	defer cancel()
	return ask(ctx, w, serial)
}

// keepProbing notes the witnesses that have failed to answer twice in a row.
func (k *keeper) keepProbing(ctx context.Context, ask askWitness) {
	var missed map[witness]bool
	for ticks := time.Tick(probeInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		r, _ := k.snapshot()
		silent := make([]bool, len(r.Terms.Witnesses))
		var calls sync.WaitGroup
		for i, w := range r.Terms.Witnesses {
			calls.Go(func() { silent[i] = !errors.Is(ask.within(ctx, w, 0), errDenied) })
		}
		calls.Wait()
		var unreachable []string
		before := missed
		missed = map[witness]bool{}
		for i, w := range r.Terms.Witnesses {
			if missed[w] = silent[i]; silent[i] && before[w] {
				unreachable = append(unreachable, w.Name)
			}
		}
		k.mu.Lock()
		if k.record.Terms.Serial == r.Terms.Serial {
			k.unreachable = unreachable
		}
		k.mu.Unlock()
	}
}
