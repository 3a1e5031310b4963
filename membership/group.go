// Package membership tells who is in a pool and what each host has free, over encrypted gossip.
// Its view lags and can be wrong, so use it as advice only.
package membership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/hashicorp/memberlist"
)

const (
	// broadcastTimeout bounds the wait for a record to be sent often enough.
	broadcastTimeout = 2 * time.Second
	// publishInterval merges quick changes, since a large pool carries only a few a second.
	publishInterval = 500 * time.Millisecond
)

// Config sets up one member.
type Config struct {
	// Pool labels every packet. Members of other pools are not heard.
	Pool string
	// Name is unique in the pool.
	Name string
	// Bind is where to listen, on TCP and UDP. Port zero picks a free one.
	Bind netip.AddrPort
	// Advertise is where others reach this member. It defaults to Bind.
	Advertise netip.AddrPort
	// Key is the pool's AES key, of 16, 24 or 32 bytes.
	Key []byte
	// Seeds returns addresses, as "ip:port", that should be members. It is asked again and again.
	Seeds func() []string
	// OnChange is called, from one goroutine, after a member has joined, changed or gone.
	OnChange func(name string)
	Logger   *slog.Logger

	tune func(*memberlist.Config)
}

// Group is this process's membership of a pool.
type Group struct {
	list    *memberlist.Memberlist
	roster  *roster
	own     *ownRecord
	log     *slog.Logger
	publish chan struct{}
	stop    context.CancelFunc
	workers sync.WaitGroup

	// closing orders Leave and Close: memberlist panics on a leave after its shutdown.
	closing sync.Mutex
	closed  bool
}

// Start begins to gossip. It does not wait for other members: they are joined in the background.
func Start(config Config, record Record) (*Group, error) {
	if len(config.Key) == 0 {
		return nil, errors.New("gossip needs the pool's key")
	}
	log := cmp.Or(config.Logger, slog.Default())
	group := &Group{roster: newRoster(log), own: &ownRecord{}, log: log, publish: make(chan struct{}, 1)}
	if err := ValidateRecord(record); err != nil {
		return nil, err
	}
	if _, err := group.own.set(record); err != nil {
		return nil, err
	}

	settings := memberlist.DefaultLANConfig()
	settings.Name = config.Name
	settings.Label = config.Pool
	settings.SecretKey = config.Key
	settings.BindAddr, settings.BindPort = config.Bind.Addr().String(), int(config.Bind.Port())
	settings.AdvertisePort = settings.BindPort
	if config.Advertise.IsValid() {
		settings.AdvertiseAddr, settings.AdvertisePort = config.Advertise.Addr().String(), int(config.Advertise.Port())
	}
	// Without this a host that comes back under a new address is refused until it has been reaped.
	settings.DeadNodeReclaimTime = time.Second
	settings.Delegate, settings.Events = group.own, group.roster
	settings.Logger = slog.NewLogLogger(log.With("component", "memberlist").Handler(), slog.LevelDebug)
	if config.tune != nil {
		config.tune(settings)
	}
	list, err := memberlist.Create(settings)
	if err != nil {
		return nil, fmt.Errorf("start gossip on %s: %w", config.Bind, err)
	}
	group.list = list

	ctx, stop := context.WithCancel(context.Background())
	group.stop = stop
	group.workers.Go(func() { group.deliverChanges(ctx, config.OnChange) })
	// These two are not waited for: each can sit in a memberlist call that takes no context.
	go group.publishChanges(ctx)
	go group.rejoin(ctx, config.Seeds, settings.ProbeInterval)
	return group, nil
}

// Update replaces this member's record. It does not block.
func (g *Group) Update(record Record) error {
	changed, err := g.own.set(record)
	if changed {
		signal(g.publish)
	}
	return err
}

// Members lists, by name, this member, the others, and those that have gone lately.
func (g *Group) Members() []Member { return g.roster.members() }

// Member looks one member up.
func (g *Group) Member(name string) (Member, bool) { return g.roster.member(name) }

// Leave tells the pool that this member goes on purpose. Call Close afterwards.
func (g *Group) Leave(ctx context.Context) error {
	g.closing.Lock()
	defer g.closing.Unlock()
	if g.closed {
		return errors.New("leave the pool: gossip is already closed")
	}
	timeout := broadcastTimeout
	if deadline, ok := ctx.Deadline(); ok {
		// A zero timeout would wait for ever.
		timeout = max(min(timeout, time.Until(deadline)/2), time.Millisecond)
	}
	if err := g.own.leave(); err != nil {
		return err
	}
	if err := errors.Join(g.list.UpdateNode(timeout), g.list.Leave(timeout)); err != nil {
		return fmt.Errorf("leave the pool: %w", err)
	}
	return nil
}

// Close stops gossiping. Without a Leave before it, the others see a death.
func (g *Group) Close() error {
	g.closing.Lock()
	defer g.closing.Unlock()
	g.closed = true
	g.stop()
	g.workers.Wait()
	return g.list.Shutdown()
}

func (g *Group) deliverChanges(ctx context.Context, onChange func(string)) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-g.roster.wake:
		}
		for _, name := range g.roster.takeChanged() {
			if onChange != nil {
				onChange(name)
			}
		}
	}
}

func (g *Group) publishChanges(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-g.publish:
		}
		if err := g.own.whileStaying(func() error { return g.list.UpdateNode(broadcastTimeout) }); err != nil {
			g.log.Debug("The record is still being gossiped", "err", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(publishInterval):
		}
	}
}
