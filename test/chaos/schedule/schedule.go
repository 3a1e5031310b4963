// Package schedule turns a seed into the faults and the workload of a run.
//
// A step says what to do and when. Whom it meets depends on where pods are by then, so it carries a
// number with which to choose. A seed therefore repeats the steps, and not the run.
package schedule

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/vmpool/vmpool/test/chaos/history"
)

// A Fault is one to inject.
type Fault struct {
	At   history.Time
	Kind history.Kind
	// For is how long it lasts at least.
	For time.Duration
	// UntilGivenUp keeps it in force until the pool has given the host's pods up.
	UntilGivenUp bool
	Choice       Choice
}

// An Order is one of the workload's.
type Order struct {
	At     history.Time
	Action history.Action
	Choice Choice
}

// A Choice decides what a step leaves open.
type Choice uint32

// Pick returns one of the candidates, and false if there is none.
func Pick[T any](choice Choice, candidates []T) (picked T, ok bool) {
	if len(candidates) == 0 {
		return picked, false
	}
	return candidates[int(choice)%len(candidates)], true
}

// Next returns a choice that does not follow from what this one picks.
func (c Choice) Next() Choice { return Choice(rand.New(rand.NewPCG(uint64(c), 0)).Uint32()) }

// A Card is a fault that lasts from Shortest to Longest.
type Card struct {
	Kind              history.Kind
	Shortest, Longest time.Duration
	UntilGivenUp      bool
}

// The lengths on the cards are made for these settings of the cluster.
const (
	HostLease       = 10 * time.Second
	LeaderLease     = 5 * time.Second
	NodeGracePeriod = 20 * time.Second
)

func card(kind history.Kind, shortestSeconds, longestSeconds int) Card {
	return Card{Kind: kind, Shortest: time.Duration(shortestSeconds) * time.Second, Longest: time.Duration(longestSeconds) * time.Second}
}

func instant(kind history.Kind) Card { return Card{Kind: kind} }

func outlasting(kind history.Kind) Card { return Card{Kind: kind, UntilGivenUp: true} }

// FullDeck has every kind. A host's silences end before its lease does, between that and its being
// given up, and after.
func FullDeck() []Card {
	return []Card{
		instant(history.LeaderStop), instant(history.LeaderStop), instant(history.LeaderKill), instant(history.LeaderKill),
		card(history.LeaderFreeze, 1, 5), card(history.LeaderFreeze, 7, 12), card(history.LeaderCut, 3, 12),
		card(history.LeaderBlind, 12, 28), card(history.ControllersDown, 5, 25),
		card(history.APIFreeze, 2, 8), {Kind: history.APIDown, Shortest: NodeGracePeriod + time.Second, Longest: NodeGracePeriod + 6*time.Second},
		instant(history.NodeDelete), instant(history.LeaseDelete),

		instant(history.HostdStop), instant(history.HostdKill), instant(history.HostdKill), instant(history.HostdKill), card(history.HostdKill, 12, 30),
		card(history.HostdFreeze, 2, 8), card(history.HostdFreeze, 10, 25), card(history.HostdCrashLoop, 6, 15),
		instant(history.KeeperKill), instant(history.KeeperFreeze), instant(history.DamagedLease),
		instant(history.QEMUKill), instant(history.QEMUKill), card(history.QEMUFreeze, 2, 15),
		card(history.FullDisk, 8, 20), card(history.DamagedRecord, 3, 6), card(history.DamagedRecord, 3, 6),

		card(history.PowerLoss, 0, 3), card(history.PowerLoss, 5, 20), outlasting(history.PowerLoss),
		card(history.NewAddress, 0, 5), outlasting(history.DeclaredDead), outlasting(history.HostLoss),
		card(history.Cut, 2, 8), card(history.Cut, 11, 22), outlasting(history.Cut), outlasting(history.CutWithoutHostd),
		card(history.CutOutbound, 5, 28), card(history.CutInbound, 5, 28), card(history.CutFromLeader, 15, 32), card(history.PacketLoss, 5, 15),
	}
}

// ShortDeck has a fault of each family, and fits into a minute.
func ShortDeck() []Card {
	return []Card{
		instant(history.LeaderStop), instant(history.LeaderKill), card(history.LeaderFreeze, 7, 8), instant(history.LeaseDelete),
		instant(history.HostdKill), card(history.HostdFreeze, 3, 6), instant(history.QEMUKill), card(history.FullDisk, 3, 6),
		card(history.PowerLoss, 0, 2), outlasting(history.Cut), card(history.CutFromLeader, 12, 14), card(history.PacketLoss, 3, 6),
	}
}

// actions are the workload's deck. It undoes a drain by itself.
var actions = []history.Action{
	history.Create, history.Create, history.RunOnce, history.RunOnce, history.Delete, history.Delete, history.Delete,
	history.Hibernate, history.Hibernate, history.Wake, history.Wake, history.Move, history.Move, history.Move,
	history.TakeSnapshot, history.DeleteSnapshot, history.Fork, history.Fork, history.Drain,
}

// deal returns count cards, shuffling the deck whenever it is used up, so that every card comes as
// often as any other. Each gets a time in a stretch of its own, of length every.
func deal[C, S any](random *rand.Rand, deck []C, count int, every time.Duration, step func(C, history.Time) S) (steps []S) {
	deck = slices.Clone(deck)
	for i := range count {
		if i%len(deck) == 0 {
			random.Shuffle(len(deck), func(a, b int) { deck[a], deck[b] = deck[b], deck[a] })
		}
		steps = append(steps, step(deck[i%len(deck)], time.Duration(i)*every+time.Duration(random.Int64N(int64(every)))))
	}
	return steps
}

// Faults returns the faults of a run, in the order of their times.
func Faults(seed uint64, deck []Card, length, every time.Duration) []Fault {
	random := rand.New(rand.NewPCG(seed, 1))
	return deal(random, deck, int(length/every), every, func(c Card, at history.Time) Fault {
		lasts := c.Shortest + time.Duration(random.Int64N(int64(c.Longest-c.Shortest)+1))
		return Fault{At: at, Kind: c.Kind, For: lasts, UntilGivenUp: c.UntilGivenUp, Choice: Choice(random.Uint32())}
	})
}

// Orders returns the workload of a run, in the order of its times.
func Orders(seed uint64, length, every time.Duration) []Order {
	random := rand.New(rand.NewPCG(seed, 2))
	return deal(random, actions, int(length/every), every, func(action history.Action, at history.Time) Order {
		return Order{At: at, Action: action, Choice: Choice(random.Uint32())}
	})
}
