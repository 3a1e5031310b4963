package leases

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
)

var errCut = errors.New("cut off")

// apiServer checks the version of each write, and can lose writes or their replies.
type apiServer struct {
	*vmhoststest.Client
	mu                      sync.Mutex
	version                 int
	loseWrites, loseReplies bool
}

func (a *apiServer) UpdateStatus(ctx context.Context, host *v1alpha1.VMHost, _ metav1.UpdateOptions) (*v1alpha1.VMHost, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	stored, err := a.Get(ctx, host.Name, metav1.GetOptions{})
	switch {
	case err != nil || a.loseWrites:
		return nil, errors.Join(err, errCut)
	case stored.ResourceVersion != host.ResourceVersion:
		return nil, apierrors.NewConflict(vmhosts.Resource.GroupResource(), host.Name, errors.New("the object has changed"))
	}
	if stored, err = a.store(ctx, host.DeepCopy()); a.loseReplies {
		return nil, errCut
	}
	return stored, err
}

func (a *apiServer) store(ctx context.Context, host *v1alpha1.VMHost) (*v1alpha1.VMHost, error) {
	a.version++
	host.ResourceVersion = strconv.Itoa(a.version)
	return a.Update(ctx, host, metav1.UpdateOptions{})
}

func (a *apiServer) lose(writes, replies bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.loseWrites, a.loseReplies = writes, replies
}

// keeperState is what a test sets and sees of a keeper.
type keeperState struct {
	cut, wantsDenials bool
	serial            uint64
	grant             *keeperv1.Grant
	terms             *keeperv1.Terms
	grants, redials   int
	denied            map[string]uint64
}

// fakeKeeper asks each second. As a witness it has never heard from any host.
type fakeKeeper struct {
	keeperv1.KeeperClient
	mu sync.Mutex
	keeperState
}

func (k *fakeKeeper) with(change func(*keeperState)) keeperState {
	k.mu.Lock()
	defer k.mu.Unlock()
	change(&k.keeperState)
	state := k.keeperState
	state.denied = maps.Clone(state.denied)
	return state
}

func (k *fakeKeeper) state() keeperState { return k.with(func(*keeperState) {}) }

func (k *fakeKeeper) Renew(ctx context.Context, _ ...grpc.CallOption) (keeperv1.Keeper_RenewClient, error) {
	return &fakeStream{ctx: ctx, keeper: k}, nil
}

func (k *fakeKeeper) Deny(_ context.Context, request *keeperv1.DenyRequest, _ ...grpc.CallOption) (*keeperv1.DenyResponse, error) {
	if k.state().cut {
		return nil, errCut
	}
	k.with(func(s *keeperState) { maps.Copy(s.denied, request.GetSerials()) })
	return &keeperv1.DenyResponse{}, nil
}

func (k *fakeKeeper) Recall(_ context.Context, request *keeperv1.RecallRequest, _ ...grpc.CallOption) (*keeperv1.RecallResponse, error) {
	if k.state().cut {
		return nil, errCut
	}
	reply := &keeperv1.RecallResponse{Quiet: map[string]*durationpb.Duration{}}
	for _, host := range request.GetHosts() {
		reply.Quiet[host] = durationpb.New(time.Hour)
	}
	return reply, nil
}

type fakeStream struct {
	grpc.ClientStream
	ctx    context.Context
	keeper *fakeKeeper
	asks   uint64
}

func (s *fakeStream) Recv() (*keeperv1.Ask, error) {
	for {
		select {
		case <-s.ctx.Done():
			return nil, s.ctx.Err()
		case <-time.After(time.Second):
		}
		if state := s.keeper.state(); !state.cut {
			s.asks++
			return &keeperv1.Ask{Number: s.asks, Serial: state.serial, WantsDenials: state.wantsDenials}, nil
		}
	}
}

func (s *fakeStream) Send(grant *keeperv1.Grant) error {
	s.keeper.with(func(state *keeperState) {
		state.grant, state.grants = grant, state.grants+1
		if grant.GetTerms() != nil {
			state.terms, state.serial = grant.GetTerms(), grant.GetSerial()
		}
	})
	return nil
}

type fakeKeepers map[string]*fakeKeeper

func (f fakeKeepers) Keeper(host string) (keeperv1.KeeperClient, string, error) {
	return f[host], "key of " + host, nil
}

func (f fakeKeepers) RedialKeeper(host string) { f[host].with(func(s *keeperState) { s.redials++ }) }

// pool is three hosts and a leader, inside a synctest bubble.
type pool struct {
	*testing.T
	api      *apiServer
	keepers  fakeKeepers
	informer *vmhosts.Informer
	events   *record.FakeRecorder

	controller *Controller
	ledger     *ledger.Ledger
	hostds     map[string]*ledger.Session
	resign     func()
}

func newPool(t *testing.T) *pool {
	foreign := vmHost("foreign")
	foreign.Spec.Pool = "theirs"
	p := &pool{T: t, api: &apiServer{Client: vmhoststest.NewClient(vmHost("h1"), vmHost("h2"), vmHost("h3"), foreign)}, keepers: fakeKeepers{}}
	for _, name := range []string{"h1", "h2", "h3"} {
		p.keepers[name] = &fakeKeeper{keeperState: keeperState{denied: map[string]uint64{}}}
	}
	p.informer = vmhosts.NewInformer(p.api, "ours")
	go p.informer.RunWithContext(t.Context())
	p.elect()
	for name := range p.keepers {
		p.await(name, ReasonWitnessed)
	}
	return p
}

func (p *pool) elect() {
	podRange, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(p, err)
	p.ledger, p.events = ledger.New(ledger.Config{Range: podRange, Now: time.Now, Leased: true}), record.NewFakeRecorder(10)
	ctx, cancel := context.WithCancel(p.Context())
	controller, err := New(ctx, Config{
		Settings: settings, Pool: "ours", Epoch: 7, Hosts: p.api, Informer: p.informer, Keepers: p.keepers, Ledger: p.ledger,
		Recorder: p.events, Logger: slog.New(slog.DiscardHandler), Registerer: prometheus.NewRegistry(),
	})
	require.NoError(p, err)
	p.controller, p.hostds = controller, map[string]*ledger.Session{}
	for name := range p.keepers {
		p.ledger.SetHosts(map[string]ledger.HostSpec{name: {}})
		p.startHostd(name)
	}
	var running sync.WaitGroup
	running.Go(func() { assert.NoError(p, controller.Run(ctx)) })
	p.resign = func() { cancel(); running.Wait() }
	p.Cleanup(p.resign)
}

func (p *pool) startHostd(name string, pods ...*hostv1.PodReport) {
	p.hostds[name] = p.ledger.Begin(name)
	p.hostds[name].Observe(&hostv1.WatchResponse{Pods: pods, InventoryComplete: true})
	p.hostds[name].Routed(nil)
}

func (p *pool) cut(name string) {
	p.keepers[name].with(func(s *keeperState) { s.cut = true })
	p.hostds[name].End(errCut)
}

func (p *pool) heal(name string, pods ...*hostv1.PodReport) {
	p.keepers[name].with(func(s *keeperState) { s.cut = false })
	p.startHostd(name, pods...)
}

func (p *pool) edit(name string, change func(*v1alpha1.VMHost)) {
	p.api.mu.Lock()
	defer p.api.mu.Unlock()
	host := p.vmHost(name)
	change(host)
	_, err := p.api.store(p.Context(), host)
	require.NoError(p, err)
}

func (p *pool) vmHost(name string) *v1alpha1.VMHost {
	host, err := p.api.Get(p.Context(), name, metav1.GetOptions{})
	require.NoError(p, err)
	return host
}

func (p *pool) lease(name string) ledger.Lease { return p.ledger.Host(name).Lease }

// await returns how long it takes for the ledger to have a reason.
func (p *pool) await(name, reason string) time.Duration {
	p.Helper()
	start := time.Now()
	for p.lease(name).Reason != reason {
		require.Less(p, time.Since(start), 2*time.Minute, "%s is %+v, not %s", name, p.lease(name), reason)
		time.Sleep(100 * time.Millisecond)
	}
	return time.Since(start)
}
