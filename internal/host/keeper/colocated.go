package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host/keeper/tether"
)

// Colocated runs the keepers of many simulated hosts in one process. Each serves the leader as any
// keeper does, but has no VMs to pause, and asks its witnesses by a function call.
type Colocated struct {
	mu      sync.Mutex
	keepers map[string]*keeper
}

// Start runs the keeper of a host that has joined its pool, until ctx ends.
func (c *Colocated) Start(ctx context.Context, host, stateDir string, address netip.AddrPort, logger *slog.Logger) error {
	dir := layoutOf(stateDir)
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return err
	}
	s, r, err := load(dir, "colocated")
	if err != nil {
		return err
	}
	k := newKeeper(s, r, noMachines{}, tether.Now, logger)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.keepers == nil {
		c.keepers = map[string]*keeper{}
	}
	c.keepers[host] = k
	go k.keepTime(ctx)
	go k.keepSaving(ctx)
	go k.keepVouched(ctx, c.askFor(host))
	go k.keepProbing(ctx, c.askFor(host))
	go k.keepServing(ctx, newServer(k, enrol.Follow(stateDir)), address)
	return nil
}

func (c *Colocated) askFor(host string) askWitness {
	return func(_ context.Context, w witness, serial uint64) error {
		c.mu.Lock()
		other := c.keepers[w.Name]
		c.mu.Unlock()
		if other == nil {
			return fmt.Errorf("witness %s is not in this process", w.Name)
		}
		return other.vouch(host, serial)
	}
}

type noMachines struct{}

func (noMachines) Search() error             { return nil }
func (noMachines) Add(int) error             { return errors.ErrUnsupported }
func (noMachines) Count() int                { return 0 }
func (noMachines) Limit(time.Duration) error { return nil }
func (noMachines) Free() error               { return nil }
func (noMachines) Stop() error               { return nil }
func (noMachines) Continue() error           { return nil }
