package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vmpool/vmpool/internal/host/records"
)

var errStaleEpoch = errors.New("a later leader has taken over")

// fence keeps out the orders of deposed leaders. An order holds it for reading while it writes,
// so the inventory that a new leader takes includes every order that was let in before.
type fence struct {
	store  *records.Store
	logger *slog.Logger
	// highest repeats the epoch for those who hold the fence already, or must not wait for it.
	highest atomic.Uint64

	mu     sync.RWMutex
	stored records.Fence
	// watched is the last order that was given before a watch. No earlier one outlives hostd.
	watched records.Order
	// term ends when a higher epoch arrives.
	term    context.Context
	endTerm context.CancelFunc
}

func openFence(store *records.Store, logger *slog.Logger) (*fence, error) {
	stored, err := store.Fence()
	if errors.Is(err, records.ErrCorrupt) {
		return nil, fmt.Errorf("%w; it holds the highest epoch that this host has seen: make sure that no deposed controller is still running, then move the file away", err)
	}
	if err != nil {
		return nil, err
	}
	// The clock keeps versions rising even if the state directory was wiped or can't be written.
	stored.Incarnation = max(stored.Incarnation+1, uint64(max(time.Now().Unix(), 0)))
	if err := store.PutFence(stored); err != nil {
		logger.Error("cannot record this start of hostd", "error", err)
	}
	f := &fence{store: store, logger: logger, stored: stored}
	f.highest.Store(stored.Epoch)
	f.term, f.endTerm = context.WithCancel(context.Background())
	return f, nil
}

// firstVersion is above every version that an earlier hostd gave out.
func (f *fence) firstVersion() uint64 { return f.stored.Incarnation << 31 }

// enter lets in an order of the highest epoch, and holds off higher ones until release is called.
func (f *fence) enter(epoch uint64) (term context.Context, release func(), err error) {
	if epoch > f.highest.Load() {
		if err := f.advance(epoch); err != nil {
			return nil, nil, err
		}
	}
	f.mu.RLock()
	if epoch < f.stored.Epoch {
		f.mu.RUnlock()
		return nil, nil, errStaleEpoch
	}
	return f.term, f.mu.RUnlock, nil
}

func (f *fence) advance(epoch uint64) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if epoch <= f.stored.Epoch {
		return nil
	}
	next := f.stored
	next.Epoch = epoch
	if err := f.store.PutFence(next); err != nil {
		return err
	}
	f.stored = next
	f.highest.Store(epoch)
	f.endTerm()
	f.term, f.endTerm = context.WithCancel(context.Background())
	f.logger.Info("following a new leader", "epoch", epoch)
	return nil
}

// predatesFloor reports whether an order may be one that a collected tombstone would have turned
// down. The caller has entered the fence.
func (f *fence) predatesFloor(order records.Order) bool {
	return f.stored.Floor != records.Order{} && !f.stored.Floor.Before(order)
}

// predatesWatch reports whether the leader may have taken an inventory since it gave an order, and
// given the pod up for not being there. The caller has entered the fence.
func (f *fence) predatesWatch(order records.Order) bool {
	return f.watched.Sequence > 0 && !f.watched.Before(order)
}

// noteWatch returns once every order that was let in before is done.
func (f *fence) noteWatch(last records.Order) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.watched = f.watched.Later(last)
}

func (f *fence) raiseFloor(order records.Order) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	next := f.stored
	next.Floor = next.Floor.Later(order)
	if err := f.store.PutFence(next); err != nil {
		return err
	}
	f.stored = next
	return nil
}
