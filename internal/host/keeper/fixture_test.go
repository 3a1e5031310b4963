package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

const lease = 20 * time.Second

// fakeVMs is what a tether would have done.
type fakeVMs struct {
	stopped, tied, none bool
	limit               time.Duration
	// pauses counts the times that running VMs were stopped.
	pauses int
}

func (*fakeVMs) Search() error { return nil }
func (*fakeVMs) Add(int) error { return nil }

func (v *fakeVMs) Count() int {
	if v.none {
		return 0
	}
	return 1
}

func (v *fakeVMs) Limit(deadline time.Duration) error {
	v.tied, v.limit = true, deadline
	return nil
}

func (v *fakeVMs) Free() error {
	v.tied, v.limit = false, 0
	return nil
}

func (v *fakeVMs) Stop() error {
	if !v.stopped {
		v.pauses++
	}
	v.stopped, v.limit = true, 0
	return nil
}

func (v *fakeVMs) Continue() error {
	v.stopped = false
	return nil
}

// fixture is a keeper on a fake clock, with real files.
type fixture struct {
	*keeper
	t      *testing.T
	dir    layout
	bootID string
	booted time.Time
	fake   fakeVMs
	stop   func()

	witnessMu sync.Mutex
	// delays has the witnesses that vouch, and how long each takes.
	delays map[string]time.Duration
	calls  int
}

func withKeeper(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, dir: layout(t.TempDir()), bootID: "first", booted: time.Now().Add(-time.Hour)}
		f.start()
		defer func() { f.stop() }()
		test(t, f)
	})
}

func (f *fixture) start() {
	s, r, err := load(f.dir, f.bootID)
	require.NoError(f.t, err)
	booted := f.booted
	k := newKeeper(s, r, &f.fake, func() time.Duration { return time.Since(booted) }, slog.New(slog.DiscardHandler))
	ctx, cancel := context.WithCancel(f.t.Context())
	var running sync.WaitGroup
	running.Go(func() { k.keepTime(ctx) })
	running.Go(func() { k.keepSaving(ctx) })
	running.Go(func() { k.keepVouched(ctx, f.askWitness) })
	running.Go(func() { k.keepProbing(ctx, f.askWitness) })
	f.keeper, f.stop = k, func() { cancel(); running.Wait() }
	synctest.Wait()
}

func (f *fixture) restart() {
	synctest.Wait()
	f.stop()
	f.start()
}

func (f *fixture) pass(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

func (f *fixture) vmsNow() fakeVMs {
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.fake
}

func (f *fixture) setWitnesses(delays map[string]time.Duration) (calls int) {
	f.witnessMu.Lock()
	defer f.witnessMu.Unlock()
	f.delays = delays
	return f.calls
}

func (f *fixture) askWitness(ctx context.Context, w witness, serial uint64) error {
	f.witnessMu.Lock()
	delay, answers := f.delays[w.Name]
	if serial != 0 {
		f.calls++
	}
	f.witnessMu.Unlock()
	if !answers {
		delay = time.Hour
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(delay):
	}
	if serial == 0 {
		return errDenied
	}
	return nil
}

func (f *fixture) as(caller pki.Identity) *service {
	return &service{keeper: f.keeper, caller: func(context.Context) (pki.Identity, error) { return caller, nil }}
}

func (f *fixture) vouchFor(host string, serial uint64) error {
	_, err := f.as(pki.Host(poolName, host)).Vouch(f.t.Context(), &keeperv1.VouchRequest{Serial: serial})
	return err
}

func (f *fixture) denyAll(serials map[string]uint64) error {
	_, err := f.as(pki.Controller(poolName)).Deny(f.t.Context(), &keeperv1.DenyRequest{Serials: serials})
	return err
}

func offer(serial uint64, duration time.Duration, witnesses ...witness) *keeperv1.Terms {
	sent := &keeperv1.Terms{Serial: serial, Duration: durationpb.New(duration)}
	for _, w := range witnesses {
		sent.Witnesses = append(sent.Witnesses, &keeperv1.Witness{Name: w.Name, Address: w.Address.String(), KeyFingerprint: w.KeyFingerprint})
	}
	return sent
}

// witnesses are named w1, w2 and so on.
func witnesses(count int) (all []witness) {
	for i := range count {
		all = append(all, witness{fmt.Sprint("w", i+1), netip.MustParseAddrPort("192.0.2.1:7446"), "sha256:" + strings.Repeat("0", 64)})
	}
	return all
}

// session is a leader's Renew.
type session struct {
	grpc.ServerStream
	ctx    context.Context
	grants chan *keeperv1.Grant
	ended  chan error
	// end returns what Renew did.
	end func() error

	mu     sync.Mutex
	newest *keeperv1.Ask
}

func (f *fixture) renew() *session {
	ctx, cancel := context.WithCancel(f.t.Context())
	s := &session{ctx: ctx, grants: make(chan *keeperv1.Grant), ended: make(chan error, 1)}
	s.end = func() error {
		cancel()
		if err := <-s.ended; !errors.Is(err, context.Canceled) {
			return err
		}
		return nil
	}
	leader := f.as(pki.Controller(poolName))
	go func() { s.ended <- leader.Renew(s) }()
	return s
}

func (s *session) Context() context.Context { return s.ctx }

func (s *session) Send(ask *keeperv1.Ask) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newest = ask
	return nil
}

func (s *session) Recv() (*keeperv1.Grant, error) {
	select {
	case grant := <-s.grants:
		return grant, nil
	case <-s.ctx.Done():
		return nil, s.ctx.Err()
	}
}

func (s *session) ask() *keeperv1.Ask {
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest
}

func (s *session) send(grant *keeperv1.Grant) {
	s.grants <- grant
	synctest.Wait()
}

// grantOnce answers the first ask of a new session.
func (f *fixture) grantOnce(grant *keeperv1.Grant) error {
	s := f.renew()
	grant.Ask = s.ask().Number
	s.send(grant)
	return s.end()
}

func (f *fixture) give(sent *keeperv1.Terms) {
	require.NoError(f.t, f.grantOnce(&keeperv1.Grant{Epoch: 1, Serial: sent.Serial, Terms: sent, Denials: &keeperv1.DenyRequest{}}))
}

func (f *fixture) nextAsk() *keeperv1.Ask {
	s := f.renew()
	defer func() { require.NoError(f.t, s.end()) }()
	return s.ask()
}
