package snapshots

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots/vmsnapshotstest"
)

const namespace = "team"

// fixture is the pool "blue" with the hosts a, b and c, on a clock that jumps whenever all else waits.
type fixture struct {
	*Catalog
	t      *testing.T
	kube   *fake.Clientset
	client *vmsnapshotstest.Client
	// bound has the pods of the pool's Node, since the fake ignores field selectors.
	bound    *fake.Clientset
	hosts    *pooltest.Stores
	quota    int64
	registry copies.Registry
	resign   func()
	// drops stands for the VMHosts' lists, and outlasts a replica.
	drops sync.Map
}

func withFixture(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{
			t: t, kube: pooltest.NewKube(), bound: pooltest.NewKube(), client: vmsnapshotstest.NewClient(),
			hosts: pooltest.NewStores("a", "b", "c"), resign: func() {},
		}
		f.elect()
		defer func() { f.resign() }()
		test(t, f)
	})
}

// elect starts a replica that knows nothing.
func (f *fixture) elect(silent ...string) {
	f.resign()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	f.resign = func() {
		cancel()
		running.Wait()
	}
	pods, err := podcache.New(f.bound, "vmpool-blue")
	require.NoError(f.t, err)
	informer, err := vmsnapshots.NewInformer(f.client)
	require.NoError(f.t, err)
	running.Go(func() { pods.RunWithContext(ctx) })
	running.Go(func() { informer.RunWithContext(ctx) })
	settle(time.Second)

	podRange, err := addresses.NewRange(netip.MustParsePrefix("10.0.0.0/16"), 24)
	require.NoError(f.t, err)
	books, metrics := ledger.New(ledger.Config{Range: podRange, Now: time.Now}), prometheus.NewRegistry()
	recorder, logger := &record.FakeRecorder{}, slog.New(slog.DiscardHandler)
	owners := Owners{
		Kube: f.kube, Client: f.client, SawDeleted: informer.SawDeleted, ListedDrops: f.listedDrops,
		Orphan: func(*hostv1.SnapshotName, string) bool { return true },
	}
	keeper := copies.New(copies.Config{
		Settings: copies.Settings{Copies: 2, ReplaceAfter: 30 * time.Second, Transfers: 2, NamespaceQuota: f.quota},
		Ledger:   books, Orders: f.hosts, Grant: f.hosts.Grant, Registry: f.registry, Judge: owners.Judge,
		ListedDrops: f.listedDrops, Recorder: recorder, Logger: logger, Registerer: metrics,
	})
	keeper.OnPendingDrop(func(host string) {
		go func() { f.drops.Store(host, keeper.PendingDrops(host, f.listedDrops(host))) }()
	})
	f.Catalog = &Catalog{Pool: "blue", Client: f.client, Informer: informer, Copies: keeper}
	controller := New(Config{Catalog: f.Catalog, Kube: f.kube, Pods: pods, Ledger: books, Orders: f.hosts, Recorder: recorder, Logger: logger, Registerer: metrics})
	f.hosts.Follow(books, silent...)
	running.Go(func() { assert.NoError(f.t, keeper.Run(ctx)) })
	running.Go(func() { assert.NoError(f.t, controller.Run(ctx)) })
	settle(time.Second)
}

func (f *fixture) listedDrops(host string) []string {
	stored, _ := f.drops.Load(host)
	listed, _ := stored.([]string)
	return listed
}

func settle(duration time.Duration) {
	time.Sleep(duration)
	synctest.Wait()
}

func newPod(name, node string, phase corev1.PodPhase, conditions ...corev1.PodCondition) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID("uid-" + name)},
		Spec:       corev1.PodSpec{NodeName: node},
		Status:     corev1.PodStatus{Phase: phase, PodIP: "10.0.0.9", Conditions: conditions},
	}
}

func (f *fixture) addPod(pod *corev1.Pod) *corev1.Pod {
	require.NoError(f.t, f.kube.Tracker().Add(pod))
	if pod.Spec.NodeName == "vmpool-blue" {
		require.NoError(f.t, f.bound.Tracker().Add(pod))
	}
	settle(time.Second)
	return pod
}

func (f *fixture) deletePod(name string) {
	for _, kube := range []*fake.Clientset{f.kube, f.bound} {
		require.NoError(f.t, kube.CoreV1().Pods(namespace).Delete(f.t.Context(), name, metav1.DeleteOptions{}))
	}
}

// runPod starts a pod on host a.
func (f *fixture) runPod(name string) *corev1.Pod {
	f.hosts.Run("a", &hostv1.PodReport{Uid: "uid-" + name, Generation: 1, VmState: hostv1.VMState_VM_STATE_RUNNING})
	return f.addPod(newPod(name, "vmpool-blue", corev1.PodRunning, placement.Placement{Host: "a", Generation: 1}.Condition()))
}

func (f *fixture) create(name string, spec v1alpha1.VMSnapshotSpec) {
	_, err := f.client.In(namespace).Create(f.t.Context(), &v1alpha1.VMSnapshot{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: spec}, metav1.CreateOptions{})
	require.NoError(f.t, err)
	synctest.Wait()
}

func (f *fixture) delete(name string) {
	require.NoError(f.t, f.client.In(namespace).Delete(f.t.Context(), name, metav1.DeleteOptions{}))
	settle(time.Second)
}

func (f *fixture) status(name string) v1alpha1.VMSnapshotStatus {
	snapshot, err := f.client.In(namespace).Get(f.t.Context(), name, metav1.GetOptions{})
	require.NoError(f.t, err)
	return snapshot.Status
}

// ready returns the Ready condition as "True Ready: message", or nothing.
func (f *fixture) ready(name string) string {
	condition := meta.FindStatusCondition(f.status(name).Conditions, v1alpha1.SnapshotReady)
	if condition == nil {
		return ""
	}
	return string(condition.Status) + " " + condition.Reason + ": " + condition.Message
}

func of(pod string) v1alpha1.VMSnapshotSpec { return v1alpha1.VMSnapshotSpec{PodName: pod} }
