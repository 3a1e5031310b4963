package pods

import (
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The simulation runs the real reconciler, ledger, scheduler, move board and book of leases against
// models of hostd, the keepers, the API server and the network. One goroutine runs at a time and the
// clock is fake, so a seed always gives the same history.

var (
	simSeeds = flag.Int("sim.seeds", defaultSeeds(), "how many seeds the simulation runs")
	simFirst = flag.Int("sim.first", 0, "the first of them")
)

// defaultSeeds is few under the race detector, which is ten times slower and has nothing to find.
func defaultSeeds() int {
	build, _ := debug.ReadBuildInfo()
	if build != nil && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 50
	}
	return 2000
}

// A bug is planted in the models, or in the wiring between them and the real code.
type bug string

const (
	noDenialQuorum   bug = "one denial counts for all"
	lateOrders       bug = "a watch voids no order"
	noHold           bug = "a host thaws without a release"
	targetKept       bug = "a broken move keeps its target"
	unconditional    bug = "writes have no precondition"
	noReservations   bug = "the leader overrates a host"
	noWitnesses      bug = "a keeper asks no witness"
	forgetfulRemoval bug = "a host keeps ended pods"
)

func simulate(t *testing.T, seed int, planted bug, trace bool) (w *world) {
	synctest.Test(t, func(*testing.T) {
		w = newWorld(seed, planted, trace)
		w.run()
	})
	return w
}

// search returns the lowest of the seeds that breaks a promise, or -1, and counts what happened in all.
func search(t *testing.T, first, count int, planted bug) (failed int, seen map[string]int) {
	var (
		next    atomic.Int64
		mu      sync.Mutex
		workers sync.WaitGroup
	)
	failed, seen = -1, map[string]int{}
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for done := false; !done; {
				seed := first + int(next.Add(1)) - 1
				if seed >= first+count {
					return
				}
				w := simulate(t, seed, planted, false)
				mu.Lock()
				for what, times := range w.seen {
					seen[what] += times
				}
				if w.violation != "" && (failed < 0 || seed < failed) {
					failed = seed
				}
				done = failed >= 0
				mu.Unlock()
			}
		})
	}
	workers.Wait()
	return failed, seen
}

func TestSimulationKeepsThePromises(t *testing.T) {
	failed, seen := search(t, *simFirst, *simSeeds, "")
	if failed >= 0 {
		w := simulate(t, failed, "", true)
		t.Fatalf("%s\nSeed %d: %s\nRepeat it with -run SimulationKeeps -sim.first %[2]d -sim.seeds 1", strings.Join(w.trace, "\n"), failed, w.violation)
	}
	t.Logf("%d seeds: %v", *simSeeds, seen)
	if *simSeeds >= defaultSeeds() {
		for _, event := range []string{"Moved", "MoveFailed", "Hibernated", "Woken", reasonHostLost, "Revoked", "term"} {
			assert.Positive(t, seen[event], "no seed got as far as %s", event)
		}
	}
}

func TestSimulationRepeatsItself(t *testing.T) {
	for seed := range *simSeeds/100 + 3 {
		require.Equal(t, simulate(t, seed, "", true).trace, simulate(t, seed, "", true).trace, "seed %d", seed)
	}
}

func TestSimulationCatchesPlantedBugs(t *testing.T) {
	// Each search begins at a seed that was found to work, and goes on from there after a change.
	for _, test := range []struct {
		bug
		seed int
		want string
	}{
		{noDenialQuorum, 181, runsAfterEnd},
		{lateOrders, 751, runsAfterEnd},
		{noHold, 734, ""},
		{targetKept, 25, notConverged},
		{unconditional, 255, ""},
		{noReservations, 0, overcommitted},
		{noWitnesses, 52, needlessHarm},
		{forgetfulRemoval, 1, notConverged},
	} {
		t.Run(string(test.bug), func(t *testing.T) {
			seed, violation := test.seed, simulate(t, test.seed, test.bug, false).violation
			if violation == "" {
				seed, _ = search(t, test.seed, 20_000, test.bug)
				require.GreaterOrEqual(t, seed, 0, "no seed catches it")
				violation = simulate(t, seed, test.bug, false).violation
			}
			t.Logf("seed %d: %s", seed, violation)
			assert.Contains(t, violation, test.want)
		})
	}
}

// The promises.
const (
	twoCopies     = "two copies run"
	runsAfterEnd  = "runs although it has ended or is gone"
	lostWrites    = "runs on from an outdated state"
	sharedAddress = "has another running pod's address"
	revived       = "has left a final phase"
	overcommitted = "is given more than it offers"
	lostSnapshot  = "is failed although its snapshot is all of it"
	needlessHarm  = "is harmed although its host runs and reaches its witnesses"
	notConverged  = "has not converged"
)

func (w *world) violate(format string, args ...any) {
	if w.violation == "" {
		w.violation = fmt.Sprintf("at %v, ", w.now) + fmt.Sprintf(format, args...)
	}
}
