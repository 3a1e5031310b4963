// Package keeper is the process that holds a host's lease, pauses its VMs when that runs out, and
// is a witness to other hosts. It outlives hostd, whose side of it is the Supervisor.
package keeper

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host/keeper/tether"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/process"
	"github.com/vmpool/vmpool/internal/version"
)

const (
	// Command is the first argument of a keeper's process. The second is the state directory.
	Command     = "keeper"
	processName = "vmpool-keeper"
	// retireSignal tells a keeper that its successor has tied the VMs.
	retireSignal = unix.SIGUSR1
	// retireTimeout is how long it has to go, and killTimeout how long SIGKILL may take.
	retireTimeout, killTimeout = 500 * time.Millisecond, 2 * time.Second
	maxLogBytes                = 1 << 20
)

// orders are what hostd starts a keeper with. A keeper that has others is replaced.
type orders struct {
	Address netip.AddrPort `json:"address"`
	// Build is the digest of the program.
	Build string `json:"build"`
}

// briefing is what a keeper reads from its standard input.
type briefing struct {
	Orders orders `json:"orders"`
	// Cgroups are the directories that hostd has put it in.
	Cgroups []string `json:"cgroups"`
}

// Main is the whole of a keeper's process, which must exit when it returns. Its briefing comes
// once it has left hostd's cgroups.
func Main(stateDir string) error {
	_ = os.WriteFile("/proc/self/comm", []byte(processName), 0)
	retire := make(chan os.Signal, 1)
	signal.Notify(retire, retireSignal)
	var given briefing
	if err := json.NewDecoder(os.Stdin).Decode(&given); err != nil {
		return fmt.Errorf("only hostd starts a keeper: read its orders: %w", err)
	}
	self, selfErr := process.Identify(os.Getpid())
	mark, markErr := confine.Mark(stateDir)
	vms, tetherErr := tether.New(mark)
	if err := errors.Join(selfErr, markErr, tetherErr); err != nil {
		return err
	}
	dir, logger := layoutOf(stateDir), slog.New(slog.NewTextHandler(os.Stderr, nil))
	if err := takeOver(dir, self, mark, vms); err != nil {
		return err
	}
	s, r, err := load(dir, self.BootID)
	if err != nil {
		return err
	}
	listener, err := dir.listen()
	if err != nil {
		return err
	}
	ctx, id := context.Background(), identity(enrol.Follow(stateDir))
	k := newKeeper(s, r, vms, tether.Now, logger)
	go k.keepTime(ctx)
	go k.keepSaving(ctx)
	go k.keepVouched(ctx, id.askWitness)
	go k.keepProbing(ctx, id.askWitness)
	go k.keepServing(ctx, newServer(k, id), given.Orders.Address)
	go k.serveControl(ctx, listener, self, given.Orders)
	logger.Info("started", "version", version.Version, "address", given.Orders.Address, "serial", r.Terms.Serial)
	if s.damage != nil {
		logger.Error("the record is damaged", "lost", r.Lost, "error", s.damage)
	}
	abandoned := k.watch(retire)
	if k.retire(); abandoned {
		logger.Info("ending, since there is no VM, and nobody has called", "for", abandonedAfter)
		return errors.Join(dir.clear(), confine.LeaveCgroups(given.Cgroups))
	}
	return nil
}

// takeOver returns once this is the only keeper. The VMs are tied to it before the last one lets go.
func takeOver(dir layout, self process.ID, mark uint32, vms *tether.Tether) error {
	_, r, err := load(dir, self.BootID)
	if err != nil {
		return err
	}
	_, keepers, err := tether.Marked(mark)
	if err != nil {
		return err
	}
	if until := r.Deadline.SinceBoot; r.fenced() {
		if now := tether.Now(); r.out(now) {
			// The VMs are stopped, or will have had their lease renewed just now.
			until = now + retireTimeout + killTimeout
		}
		if err := errors.Join(vms.Limit(until), vms.Search()); err != nil {
			return err
		}
	}
	for _, other := range keepers {
		if cmp.Or(cmp.Compare(other.StartTicks, self.StartTicks), cmp.Compare(other.PID, self.PID)) < 0 {
			if err := end(other, retireSignal); err != nil {
				return err
			}
		}
	}
	// It is never closed.
	lock, err := unix.Open(dir.lock(), unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err == nil {
		err = unix.Flock(lock, unix.LOCK_EX|unix.LOCK_NB)
	}
	if err != nil {
		return fmt.Errorf("lock %s: %w", dir.lock(), err)
	}
	return nil
}

// end signals a keeper, kills it if that is not enough, and returns once it is gone.
func end(id process.ID, first unix.Signal) error {
	p, err := process.Find(id)
	if errors.Is(err, process.ErrGone) {
		return nil
	}
	if err != nil {
		return err
	}
	defer p.Release()
	_ = p.Signal(first)
	select {
	case <-p.Done():
		return nil
	case <-time.After(retireTimeout):
	}
	ctx, cancel := context.WithTimeout(context.Background(), killTimeout)
	defer cancel()
	return p.Kill(ctx)
}

// watch logs each change. It returns when there is a successor, or nothing left to do.
func (k *keeper) watch(retire <-chan os.Signal) (abandoned bool) {
	for last := (answer{}); ; {
		k.mu.Lock()
		news := k.news
		k.mu.Unlock()
		now, _ := k.answer(question{})
		if now.Paused && !last.Paused {
			k.logger.Warn("the lease has run out: the VMs are paused", "vms", now.VMs)
		} else if last.Paused && !now.Paused {
			k.logger.Info("the lease is renewed: the VMs run", "vms", now.VMs)
		}
		if now.Problem != last.Problem && now.Problem != "" {
			k.logger.Error(now.Problem)
		}
		last = now
		if now.VMs == 0 && k.abandoned() {
			return true
		}
		if log, err := os.Stderr.Stat(); err == nil && log.Size() > maxLogBytes {
			_ = os.Stderr.Truncate(0)
		}
		select {
		case <-retire:
			return false
		case <-news:
		case <-time.After(5 * time.Second):
		}
	}
}
