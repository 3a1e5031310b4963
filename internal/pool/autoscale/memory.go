package autoscale

import (
	"maps"
	"slices"
	"time"
)

// clocks time states that last. A new leader starts them all again, which only ever delays a step.
type clocks struct {
	began map[string]time.Time
	seen  map[string]bool
}

// lasted returns how long a state has held in every round.
func (c *clocks) lasted(state string, now time.Time) time.Duration {
	if c.began == nil {
		c.began, c.seen = map[string]time.Time{}, map[string]bool{}
	}
	if _, known := c.began[state]; !known {
		c.began[state] = now
	}
	c.seen[state] = true
	return now.Sub(c.began[state])
}

// endRound forgets the states that this round has not asked about.
func (c *clocks) endRound() {
	maps.DeleteFunc(c.began, func(state string, _ time.Time) bool { return !c.seen[state] })
	clear(c.seen)
}

// peaks are the needs that no later one has matched, so the first is the highest.
type peaks []peak

type peak struct {
	hosts int
	at    time.Time
}

// note returns the highest need within the window.
func (p *peaks) note(hosts int, now time.Time, window time.Duration) int {
	*p = append(slices.DeleteFunc(*p, func(old peak) bool { return old.hosts <= hosts || now.Sub(old.at) >= window }), peak{hosts, now})
	return (*p)[0].hosts
}
