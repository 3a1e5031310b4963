//go:build chaos

// Package chaos runs a workload on real VMs under faults, and holds the pool's promises against what
// happened. docs/chaos.md explains it.
package chaos

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

var (
	seeds    = flag.String("seeds", "", "the seeds of the runs, separated by commas; by default a fixed one for TestShort and three new ones for TestLong")
	duration = flag.Duration("duration", 10*time.Minute, "how long each run of TestLong injects faults")
	results  = flag.String("results", ".chaos", "where each run leaves its history, and a failed one its logs; relative to the checkout")
)

func TestMain(m *testing.M) { harness.Main(m) }

// A plan is what the seed leaves fixed of a run.
type plan struct {
	deck                   []schedule.Card
	length                 time.Duration
	faultEvery, orderEvery time.Duration
	slack                  time.Duration
	least                  map[history.Feat]int
}

// TestShort is part of `make test`, so its seed is fixed and its time limits are generous.
func TestShort(t *testing.T) {
	const faultEvery = 3 * time.Second
	deck := schedule.ShortDeck()
	eachSeed(t, []uint64{1}, plan{
		deck: deck, length: time.Duration(len(deck)) * faultEvery, faultEvery: faultEvery, orderEvery: 1500 * time.Millisecond, slack: 30 * time.Second,
		least: map[history.Feat]int{
			history.FeatFault: len(deck) - 3, history.FeatStart: 8, history.FeatDelivery: 200,
			history.FeatFinish: 1, history.FeatMove: 1, history.FeatWake: 1, history.FeatFork: 1, history.FeatReplacement: 1,
		},
	})
}

func TestLong(t *testing.T) {
	// With these rates half an hour has over 200 faults.
	inTenMinutes := map[history.Feat]int{
		history.FeatFault: 70, history.FeatStart: 40, history.FeatDelivery: 4000, history.FeatFinish: 5, history.FeatDelete: 10,
		history.FeatMove: 10, history.FeatWake: 4, history.FeatFork: 4, history.FeatDrain: 1, history.FeatReplacement: 3, history.FeatGiveUp: 3,
	}
	least := map[history.Feat]int{}
	for feat, count := range inTenMinutes {
		least[feat] = int(float64(count) * duration.Minutes() / 10)
	}
	eachSeed(t, []uint64{uint64(rand.Uint32()), uint64(rand.Uint32()), uint64(rand.Uint32())}, plan{
		deck: schedule.FullDeck(), length: *duration, faultEvery: 6500 * time.Millisecond, orderEvery: 2 * time.Second, slack: 15 * time.Second, least: least,
	})
}

func eachSeed(t *testing.T, chosen []uint64, p plan) {
	if *seeds != "" {
		chosen = nil
		for text := range strings.SplitSeq(*seeds, ",") {
			seed, err := strconv.ParseUint(text, 10, 64)
			require.NoError(t, err, "-seeds takes whole numbers, separated by commas")
			chosen = append(chosen, seed)
		}
	}
	require.GreaterOrEqual(t, p.length, p.faultEvery, "-duration leaves no time for a fault")
	t.Logf("seeds %v, with %s of faults each", chosen, p.length)
	for _, seed := range chosen {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { run(t, seed, p) })
	}
}
