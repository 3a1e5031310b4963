package pods

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/retry"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/internal/pool/sessions"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
	"github.com/vmpool/vmpool/internal/tracing/tracingtest"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/resolver"
	"github.com/vmpool/vmpool/scheduler"
)

// fixture is a reconciler with the real ledger and sessions, between fake hosts and a fake API server.
type fixture struct {
	*testing.T
	waiting atomic.Pointer[podv1.Resources]

	kube     *fake.Clientset
	hosts    map[string]*pooltest.Host
	clients  map[string]*hostclient.Client
	recorder *record.FakeRecorder
	events   []string
	podRange string
	orphans  OrphanPolicy
	store    *fakeStore
	spans    tracingtest.Recorder
	asleep   atomic.Pointer[podv1.Resources]

	epoch      uint64
	reconciler *Reconciler
	resign     func()
}

func newFixture(t *testing.T, room map[string]int64) *fixture {
	t.Parallel()
	f := &fixture{
		T: t, kube: pooltest.NewKube(), hosts: map[string]*pooltest.Host{}, clients: map[string]*hostclient.Client{},
		recorder: record.NewFakeRecorder(10_000), podRange: "10.0.0.0/16", orphans: AlertOnOrphans, store: newFakeStore(),
		spans: tracingtest.NewRecorder(),
	}
	for name, pods := range room {
		f.hosts[name] = pooltest.NewHost(pods)
		client, err := hostclient.Dial(pooltest.ServeHost(t, movingHost{savingHost{f.hosts[name], name, f.store}}))
		require.NoError(t, err)
		t.Cleanup(func() { _ = client.Close() })
		f.clients[name] = client
	}
	return f
}

// lead starts a term on a replica that remembers nothing, and waits for the hosts that are up.
func (f *fixture) lead() *fixture {
	ctx, cancel := context.WithCancel(f.Context())
	var running sync.WaitGroup
	f.resign = func() { cancel(); running.Wait() }
	f.Cleanup(f.resign)
	f.epoch++
	log := slog.New(slog.DiscardHandler)

	pods, err := podcache.New(f.kube, api.NodeName("test"))
	require.NoError(f, err)
	running.Go(func() { pods.RunWithContext(ctx) })
	f.eventually("the cache", pods.HasSynced)
	require.NoError(f, pods.CatchUp(ctx))

	span, err := addresses.NewRange(netip.MustParsePrefix(f.podRange), 24)
	require.NoError(f, err)
	books := ledger.New(ledger.Config{Range: span, Policy: scheduler.Spread, Now: time.Now})
	orders := sessions.Start(ctx, sessions.Config{
		Epoch: f.epoch, Ledger: books, Connect: func(host string) (*hostclient.Client, error) { return f.clients[host], nil },
		Cluster: pooltest.EmptyNetwork{}, Resign: func(err error) { assert.NoError(f, err) }, Logger: log,
	})
	f.reconciler = New(Config{
		Pool: "test", Client: f.kube, Hosts: vmhoststest.NewClient(), Pods: pods, Ledger: books, Orders: orders,
		NewResolver: func(changed func(types.UID)) Resolver {
			return resolver.Start(ctx, resolver.Config{Client: f.kube, OnChange: changed, Logger: log})
		},
		Policies: pooltest.EmptyNetwork{}, Copies: f.store, Snapshots: fakeSnapshots{f.store}, SetAsleep: f.asleep.Store,
		Moves: moves.NewBoard(moves.Limits{PerHost: 2, PerPool: 4}),
		Grant: func(*snapshotv1.Subject, string) (*snapshotv1.Grant, error) { return &snapshotv1.Grant{}, nil },
		Shared: func(string, *podv1.Pod) []*snapshotv1.Source {
			return []*snapshotv1.Source{{Grant: &snapshotv1.Grant{Signature: []byte(uuid.NewUUID())}}}
		},
		Requester: fit.Requester{Sizing: podspec.DefaultSizing()}, SetWaiting: f.waiting.Store,
		Sizing: podspec.DefaultSizing(), OrphanPolicy: f.orphans, Recorder: f.recorder, Logger: log, Registerer: prometheus.NewRegistry(),
		Tracer: f.spans.Tracer,
	})
	specs := map[string]ledger.HostSpec{}
	for name := range f.hosts {
		specs[name] = ledger.HostSpec{Address: netip.MustParseAddr("192.0.2.1")}
	}
	books.SetHosts(specs)
	running.Go(orders.Wait)
	reconciler := f.reconciler
	running.Go(func() { assert.NoError(f, reconciler.Run(ctx)) })
	for name, host := range f.hosts {
		orders.Follow(name)
		f.eventually("host "+name, func() bool { return host.State().Down || books.Host(name).Obstacle == "" })
	}
	return f
}

func (f *fixture) eventually(what string, condition func() bool) {
	f.Helper()
	pooltest.Eventually(f.T, what, condition)
}

func (f *fixture) create(name string, edits ...func(*corev1.Pod)) string {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: uuid.NewUUID(), CreationTimestamp: metav1.Now()},
		Spec:       corev1.PodSpec{NodeName: api.NodeName("test"), Containers: []corev1.Container{{Name: "main", Image: "busybox"}}},
		Status:     corev1.PodStatus{Phase: corev1.PodPending},
	}
	for _, edit := range edits {
		edit(pod)
	}
	_, err := f.kube.CoreV1().Pods("ns").Create(f.Context(), pod, metav1.CreateOptions{})
	require.NoError(f, err)
	return string(pod.UID)
}

func (f *fixture) edit(name string, change func(*corev1.Pod)) {
	require.NoError(f, retry.RetryOnConflict(retry.DefaultRetry, func() error {
		pod := f.get(name)
		change(pod)
		_, err := f.kube.CoreV1().Pods("ns").Update(f.Context(), pod, metav1.UpdateOptions{})
		return err
	}))
}

// terminate does what the API server does for a graceful deletion.
func (f *fixture) terminate(name string) {
	f.edit(name, func(pod *corev1.Pod) {
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = new(metav1.Now()), new(int64(30))
	})
}

func (f *fixture) forceDelete(name string) {
	require.NoError(f, f.kube.CoreV1().Pods("ns").Delete(f.Context(), name, metav1.DeleteOptions{}))
}

// get returns nil for a pod that is gone.
func (f *fixture) get(name string) *corev1.Pod {
	pod, err := f.kube.CoreV1().Pods("ns").Get(f.Context(), name, metav1.GetOptions{})
	if err != nil {
		return nil
	}
	return pod
}

func (f *fixture) awaitPhase(name string, phase corev1.PodPhase) *corev1.Pod {
	f.Helper()
	f.eventually(name+" to be "+string(phase), func() bool { return f.get(name).Status.Phase == phase })
	return f.get(name)
}

func (f *fixture) awaitReason(name, reason string) *corev1.Pod {
	f.Helper()
	f.eventually(name+" to have the reason "+reason, func() bool { return f.get(name).Status.Reason == reason })
	return f.get(name)
}

func (f *fixture) awaitRunning(name string) placement.Placement {
	f.Helper()
	placed, err := placement.Of(f.awaitPhase(name, corev1.PodRunning))
	require.NoError(f, err)
	return placed
}

func (f *fixture) awaitEvent(text string) (event string) {
	f.Helper()
	f.eventually("an event with "+text, func() bool {
		for len(f.recorder.Events) > 0 {
			f.events = append(f.events, <-f.recorder.Events)
		}
		at := slices.IndexFunc(f.events, func(event string) bool { return strings.Contains(event, text) })
		if at >= 0 {
			event = f.events[at]
		}
		return at >= 0
	})
	return event
}

func (f *fixture) awaitNothingHeld() {
	f.Helper()
	f.eventually("every address and memo to be dropped", func() bool {
		held, _, _ := f.reconciler.Ledger.Addresses()
		f.reconciler.mu.Lock()
		defer f.reconciler.mu.Unlock()
		return held == 0 && len(f.reconciler.memos) == 0
	})
}

func (f *fixture) setDown(host string, down bool) {
	f.hosts[host].Change(func(s *pooltest.HostState) { s.Down = down })
	f.eventually("the ledger to notice", func() bool { return (f.reconciler.Ledger.Host(host).Link == ledger.Known) != down })
}

func (f *fixture) statusWrites() (count int) {
	for _, action := range f.kube.Actions() {
		if action.Matches("patch", "pods") {
			count++
		}
	}
	return count
}
