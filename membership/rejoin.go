package membership

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	// joinsPerRound bounds the full state exchanges that one round starts.
	joinsPerRound = 3
	// settledRounds is how many intervals a member that has company waits between rounds.
	settledRounds = 5
)

// rejoin keeps contacting the seeds and the dead, since memberlist never heals a partition itself.
func (g *Group) rejoin(ctx context.Context, seeds func() []string, interval time.Duration) {
	for {
		g.roster.forgetOld(time.Now())
		var wanted []string
		if seeds != nil {
			wanted = seeds()
		}
		// Join takes its addresses in turn, and a dead one takes ten seconds.
		var joins sync.WaitGroup
		for _, address := range missing(wanted, g.Members()) {
			joins.Go(func() {
				if _, err := g.list.Join([]string{address}); err != nil {
					g.log.Debug("Could not join a member", "address", address, "err", err)
				}
			})
		}
		joins.Wait()

		wait := interval
		if g.list.NumMembers() > 1 {
			wait *= settledRounds
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}

// missing picks a few addresses of seeds and dead members at which no live member is known.
func missing(seeds []string, members []Member) []string {
	absent := map[string]bool{}
	for _, seed := range seeds {
		absent[seed] = true
	}
	for _, member := range members {
		if member.State == Dead {
			absent[member.Address.String()] = true
		}
	}
	for _, member := range members {
		if member.State == Alive {
			delete(absent, member.Address.String())
		}
	}
	addresses := make([]string, 0, len(absent))
	for address := range absent {
		addresses = append(addresses, address)
	}
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	return addresses[:min(len(addresses), joinsPerRound)]
}
