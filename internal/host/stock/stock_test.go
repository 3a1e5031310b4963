package stock

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	makeTime = 700 * time.Millisecond
	perSize  = 3
)

// size is charged twice its memory.
func size(memory int64) *podv1.Machine {
	return &podv1.Machine{Vcpus: 1, MemoryBytes: memory, DiskBytes: 1, Charge: &podv1.Resources{MemoryBytes: 2 * memory}}
}

type fakeVM struct {
	host *fakeHost
	size *podv1.Machine
	done chan struct{}
}

func (vm *fakeVM) Done() <-chan struct{} { return vm.done }

func (vm *fakeVM) Discard() error {
	vm.host.release(vm)
	return nil
}

// fakeHost knows what the stock's VMs really hold, from their start to their end.
type fakeHost struct {
	*Stock[*fakeVM]
	t *testing.T

	mu        sync.Mutex
	unclaimed int64
	holding   map[*fakeVM]bool
	attempts  int
	failure   error
}

func withStock(t *testing.T, perSize int, test func(*testing.T, *fakeHost)) {
	synctest.Test(t, func(t *testing.T) {
		h := &fakeHost{t: t, unclaimed: 1000, holding: map[*fakeVM]bool{}}
		h.Stock = New(Config[*fakeVM]{
			PerSize: perSize, Make: h.make, Logger: slog.New(slog.DiscardHandler), Registerer: prometheus.NewRegistry(),
			Unclaimed: func() (bytes int64) { h.with(func() { bytes = h.unclaimed }); return bytes },
		})
		ctx, cancel := context.WithCancel(t.Context())
		var running sync.WaitGroup
		running.Go(func() { h.Run(ctx) })
		test(t, h)
		cancel()
		running.Wait()
		assert.Empty(t, h.holding, "no warm VM outlives the stock")
	})
}

func (h *fakeHost) with(use func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	use()
}

func (h *fakeHost) make(ctx context.Context, size *podv1.Machine) (_ *fakeVM, err error) {
	vm := &fakeVM{h, size, make(chan struct{})}
	h.with(func() { h.attempts, h.holding[vm], err = h.attempts+1, true, h.failure })
	select {
	case <-time.After(makeTime):
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		h.release(vm)
		return nil, err
	}
	return vm, nil
}

func (h *fakeHost) release(vm *fakeVM) {
	h.with(func() {
		assert.True(h.t, h.holding[vm], "a VM leaves the stock once")
		delete(h.holding, vm)
	})
}

func (h *fakeHost) take(size *podv1.Machine) bool {
	vm, found := h.Take(size)
	if found {
		assert.True(h.t, sameSize(size, vm.size))
		h.release(vm)
	} else {
		h.Grow(size)
	}
	return found
}

func (h *fakeHost) bytes() (bytes int64) {
	h.with(func() {
		for vm := range h.holding {
			bytes += vm.size.Charge.MemoryBytes
		}
	})
	return bytes
}

func (h *fakeHost) offer(bytes int64) {
	h.with(func() { h.unclaimed = bytes })
	h.MakeRoom()
}

func (h *fakeHost) discarded(why cause) float64 {
	return testutil.ToFloat64(h.metrics.discards.WithLabelValues(string(why)))
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func TestTheStockFollowsTheBurstsUpToItsLimit(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		pass(time.Minute)
		assert.Zero(t, h.bytes(), "nothing has been asked for")
		burst := func(pods int) (hits int) {
			for range pods {
				if h.take(size(10)) {
					hits++
				}
			}
			pass(time.Minute)
			return hits
		}
		for _, step := range []struct{ pods, hits, stock int }{{1, 0, 1}, {1, 1, 1}, {2, 1, 2}, {2, 2, 2}, {9, 2, 3}, {9, 3, 3}} {
			assert.Equal(t, step.hits, burst(step.pods))
			assert.Equal(t, level{ready: step.stock, wanted: step.stock, bytes: int64(20 * step.stock)}, h.level())
		}
		for range 2 * keepFor / time.Minute {
			assert.Equal(t, 1, burst(1))
		}
		assert.Equal(t, level{ready: 1, wanted: 1, bytes: 20}, h.level(), "single pods need no more")

		other := size(10)
		other.DiskBytes++
		assert.False(t, h.take(other))
	})
}

func TestNoStockIsKeptAtZero(t *testing.T) {
	withStock(t, 0, func(t *testing.T, h *fakeHost) {
		h.take(size(10))
		pass(time.Minute)
		assert.False(t, h.take(size(10)))
		assert.Zero(t, h.bytes())
	})
}

func TestRestockingWaitsForThePodButNotForAStreamOfThem(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		h.take(size(10))
		pass(restockDelay - time.Millisecond)
		assert.Zero(t, h.bytes())
		hits := 0
		for range 100 {
			pass(130 * time.Millisecond)
			if h.take(size(10)) {
				hits++
			}
		}
		assert.Greater(t, hits, 5)
	})
}

func TestPodsTakeTheMemoryOfTheLeastRecentSizeFirst(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		h.take(size(100))
		h.take(size(10))
		pass(10 * time.Second)
		require.EqualValues(t, 220, h.bytes())

		h.offer(219)
		assert.EqualValues(t, 20, h.bytes())
		assert.EqualValues(t, 1, h.discarded(causeRoom))
		pass(time.Minute)
		assert.EqualValues(t, 20, h.bytes())

		h.offer(220)
		pass(lookEvery + makeTime)
		assert.True(t, h.take(size(100)), "freed memory is stocked again")
	})
}

func TestAVMInTheMakingIsGivenUpToo(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		h.take(size(10))
		pass(restockDelay + makeTime/2)
		require.EqualValues(t, 20, h.bytes())
		h.offer(-5)
		assert.Zero(t, h.bytes())
		h.offer(20)
		pass(lookEvery + makeTime)
		assert.True(t, h.take(size(10)), "that was no failure to back off from")
	})
}

func TestOnlyRecentSizesAreKept(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		for memory := range int64(maxSizes + 1) {
			h.take(size(memory + 1))
			pass(10 * time.Second)
		}
		assert.Equal(t, maxSizes, h.level().ready)
		assert.EqualValues(t, 1, h.discarded(causeUnwanted))
		pass(keepFor)
		assert.Equal(t, level{}, h.level())
		assert.Zero(t, h.bytes())
	})
}

func TestNoPodGetsADeadVM(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		h.take(size(10))
		pass(10 * time.Second)
		h.with(func() {
			for vm := range h.holding {
				close(vm.done)
			}
		})
		assert.False(t, h.take(size(10)))
		pass(retryAfter + 10*time.Second)
		assert.EqualValues(t, 1, h.discarded(causeDied))
		assert.True(t, h.take(size(10)))
	})
}

func TestAFailingSizeIsTriedOnceAMinute(t *testing.T) {
	withStock(t, perSize, func(t *testing.T, h *fakeHost) {
		h.with(func() { h.failure = errors.New("no space left on device") })
		h.take(size(10))
		pass(3 * retryAfter)
		h.with(func() { assert.Equal(t, 3, h.attempts) })
	})
}

func TestAfterMakeRoomTheStockHoldsNoPodsMemory(t *testing.T) {
	for seed := range uint64(20) {
		withStock(t, perSize, func(t *testing.T, h *fakeHost) {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 200 {
				h.take(size(10 * (1 + random.Int64N(maxSizes+2))))
				unclaimed := random.Int64N(600)
				h.offer(unclaimed)
				require.LessOrEqual(t, h.bytes(), unclaimed, "seed %d", seed)
				time.Sleep(time.Duration(random.IntN(30)) * makeTime / 7)
				require.LessOrEqual(t, h.bytes(), unclaimed, "seed %d", seed)
			}
		})
	}
}
