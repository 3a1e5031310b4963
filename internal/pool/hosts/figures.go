package hosts

import (
	"context"
	"time"

	"golang.org/x/time/rate"
)

const (
	// figuresInterval is the least time between two writes of one host's figures.
	figuresInterval = time.Second
	// figuresPerSecond is for all hosts together.
	figuresPerSecond = 50
	// In a burst of pods, a write counts this many times. It costs the API server as much as
	// one of theirs, and is soon out of date.
	figuresCostInBurst = 25
)

func newFiguresPace() *rate.Limiter { return rate.NewLimiter(figuresPerSecond, 2*figuresPerSecond) }

// allowFigures waits for the pool's next turn to write figures, and gives it to a host.
func (k *Keeper) allowFigures(ctx context.Context, name string) error {
	cost := 1
	if k.InBurst() {
		cost = figuresCostInBurst
	}
	if err := k.figuresPace.WaitN(ctx, cost); err != nil {
		return err
	}
	k.note(name, func(n *notes) { n.figuresAllowed = true })
	k.statuses.Add(name)
	return nil
}
