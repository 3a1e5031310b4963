package node

import (
	"context"
	"log/slog"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/version"
	fakediscovery "k8s.io/client-go/discovery/fake"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vmpool/vmpool/api"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const nodeName = "vmpool-a"

// fixture runs on synctest's simulated clock.
type fixture struct {
	t      *testing.T
	client *fake.Clientset
}

func run(t *testing.T, test func(*testing.T, fixture)) {
	synctest.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		client.Discovery().(*fakediscovery.FakeDiscovery).FakedServerVersion = &version.Info{GitVersion: "v1.34.3-eks-1"}
		test(t, fixture{t, client})
	})
}

func (f fixture) lead(address string) (keeper *Keeper, stop func()) {
	keeper, err := New(Config{
		Client: f.client, Pool: "a", Address: netip.MustParseAddr(address), Port: 10250, Version: "1.2.3", ProviderID: "vmpool://a",
		Labels: map[string]string{"zone": "x"}, Annotations: map[string]string{"note": "y"}, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(f.t, err)
	ctx, cancel := context.WithCancel(f.t.Context())
	go keeper.Run(ctx)
	synctest.Wait()
	return keeper, cancel
}

// node returns the Node after a pause that is far shorter than any periodic write.
func (f fixture) node() *corev1.Node {
	time.Sleep(3 * time.Second)
	node, err := f.client.CoreV1().Nodes().Get(f.t.Context(), nodeName, metav1.GetOptions{})
	require.NoError(f.t, err)
	return node
}

func offer(memory, pods int64) *podv1.Resources {
	return &podv1.Resources{MilliCpu: 4000, MemoryBytes: memory, DiskBytes: 1 << 30, Pods: pods}
}

func TestTheNodeIsPublishedAndItsLeaseRenewed(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		keeper, _ := f.lead("192.0.2.1")
		keeper.SetCapacity(offer(1000, 10))
		node := f.node()
		assert.Subset(t, node.Labels, map[string]string{"vmpool.io/pool": "a", "kubernetes.io/os": "linux", "zone": "x"})
		assert.NotContains(t, node.Labels, corev1.LabelHostname)
		assert.Equal(t, "y", node.Annotations["note"])
		assert.Equal(t, corev1.NodeSpec{ProviderID: "vmpool://a", Taints: []corev1.Taint{taint}}, node.Spec)
		assert.Equal(t, "v1.34.0+vmpool.1.2.3", node.Status.NodeInfo.KubeletVersion)
		assert.Equal(t, "4", node.Status.Allocatable.Cpu().String())
		assert.NotNil(t, sameCondition(node, corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue}))

		time.Sleep(time.Hour)
		lease, err := f.client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(t.Context(), nodeName, metav1.GetOptions{})
		require.NoError(t, err)
		assert.WithinDuration(t, time.Now(), lease.Spec.RenewTime.Time, 15*time.Second)
	})
}

func TestSmallDriftsWriteNothingUntilTheyAddUp(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		keeper, _ := f.lead("192.0.2.1")
		for _, step := range []struct{ memory, pods, published int64 }{
			{1000, 10, 1000}, {1005, 10, 1000}, {1010, 10, 1000}, {1015, 10, 1015}, {1016, 11, 1016}, {0, 0, 0},
		} {
			keeper.SetCapacity(offer(step.memory, step.pods))
			assert.Equal(t, step.published, f.node().Status.Capacity.Memory().Value())
		}
	})
}

func TestTheNodeGrowsByWhatSleepingPodsRequestHoweverLittle(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		keeper, _ := f.lead("192.0.2.1")
		keeper.SetCapacity(offer(1000, 10))
		for _, asleep := range []int64{1, 2, 0} {
			keeper.SetAsleep(&podv1.Resources{MemoryBytes: asleep, Pods: 1})
			status := f.node().Status
			assert.Equal(t, 1000+asleep, status.Allocatable.Memory().Value())
			assert.EqualValues(t, 11, status.Capacity.Pods().Value())
		}
	})
}

func TestTheNodeShowsWaitingPodsAndTheLargestThatFits(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		keeper, stop := f.lead("192.0.2.1")
		keeper.SetCapacity(offer(1000, 10))
		keeper.SetAsleep(&podv1.Resources{MemoryBytes: 20})
		keeper.SetWaiting(&podv1.Resources{MemoryBytes: 3})
		keeper.SetLargestPod(corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1500m"), corev1.ResourceMemory: resource.MustParse("2Gi")})
		const largest = "cpu=1500m,memory=2Gi,ephemeral-storage=0"
		assert.EqualValues(t, 1023, f.node().Status.Allocatable.Memory().Value())
		assert.Equal(t, largest, f.node().Annotations[api.AnnotationLargestPod])
		stop()

		keeper, _ = f.lead("192.0.2.2")
		assert.Equal(t, largest, f.node().Annotations[api.AnnotationLargestPod])
		keeper.SetLargestPod(nil)
		assert.Equal(t, "none", f.node().Annotations[api.AnnotationLargestPod])
	})
}

func TestANewLeaderChangesOnlyTheAddress(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		keeper, stop := f.lead("192.0.2.1")
		keeper.SetCapacity(offer(1000, 10))
		before := f.node()
		stop()
		f.node()

		f.lead("192.0.2.2")
		after := f.node()
		assert.Equal(t, []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "192.0.2.2"}}, after.Status.Addresses)
		assert.Equal(t, before.Status.Capacity, after.Status.Capacity)
		assert.Equal(t, before.Status.Conditions[0].LastTransitionTime, after.Status.Conditions[0].LastTransitionTime)
	})
}

func TestTheNodeIsRecreatedAndRepaired(t *testing.T) {
	run(t, func(t *testing.T, f fixture) {
		keeper, _ := f.lead("192.0.2.1")
		keeper.SetCapacity(offer(1000, 10))
		f.node()
		nodes := f.client.CoreV1().Nodes()
		require.NoError(t, nodes.Delete(t.Context(), nodeName, metav1.DeleteOptions{}))
		node := f.node()
		assert.EqualValues(t, 10, node.Status.Capacity.Pods().Value())

		theirs := corev1.Taint{Key: "theirs", Effect: corev1.TaintEffectNoSchedule}
		node.Spec.Taints, node.Spec.Unschedulable, node.Labels = []corev1.Taint{theirs}, true, map[string]string{"theirs": "1"}
		node.Status.Conditions[0].Status = corev1.ConditionUnknown
		_, err := nodes.Update(t.Context(), node, metav1.UpdateOptions{})
		require.NoError(t, err)
		node = f.node()
		assert.Equal(t, []corev1.Taint{theirs, taint}, node.Spec.Taints)
		assert.True(t, node.Spec.Unschedulable)
		assert.Subset(t, node.Labels, map[string]string{"vmpool.io/pool": "a", "theirs": "1"})
		assert.Equal(t, corev1.ConditionTrue, node.Status.Conditions[0].Status)
	})
}

func TestBadSettingsAreRefused(t *testing.T) {
	address := netip.MustParseAddr("192.0.2.1")
	for want, config := range map[string]Config{
		"needs an address":       {Pool: "a", Address: netip.IPv4Unspecified()},
		"bad key":                {Pool: "a", Address: address, Labels: map[string]string{"bad key": ""}},
		"sets this label itself": {Pool: "a", Address: address, Labels: map[string]string{"vmpool.io/pool": "b"}},
	} {
		_, err := New(config)
		assert.ErrorContains(t, err, want)
	}
}
