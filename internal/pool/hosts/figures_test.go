package hosts

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/vmpool/vmpool/internal/pool/work"
)

func TestFiguresGiveWayToPodsAndThenCatchUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var inBurst atomic.Bool
		k := &Keeper{
			Config:   Config{InBurst: inBurst.Load},
			statuses: work.NewQueue[string](), figures: work.NewQueue[string](), figuresPace: newFiguresPace(), notes: map[string]notes{},
		}
		defer k.statuses.ShutDown()
		inBurst.Store(true)
		for i := range 1000 {
			k.figures.Add(fmt.Sprint("host-", i))
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go k.figures.Run(ctx, 1, slog.New(slog.DiscardHandler), k.allowFigures)

		time.Sleep(20 * time.Second)
		assert.InDelta(t, 4+20*2, k.statuses.Len(), 1)
		inBurst.Store(false)
		time.Sleep(20 * time.Second)
		assert.Equal(t, 1000, k.statuses.Len())
		assert.True(t, k.note("host-999", func(*notes) {}).figuresAllowed)
	})
}
