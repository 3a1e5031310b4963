package pods

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/scheduler"
)

func labelled(app string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) { pod.Labels = map[string]string{"app": app} }
}

func avoiding(app, key string) func(*corev1.Pod) {
	return func(pod *corev1.Pod) {
		pod.Spec.Affinity = &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: []corev1.PodAffinityTerm{
			{TopologyKey: key, LabelSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": app}}},
		}}}
	}
}

func TestAntiAffinityHoldsInABurstAndAcrossAFailover(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	replica := func(name string) { f.create(name, labelled("web"), avoiding("web", corev1.LabelHostname)) }
	replica("first")
	replica("second")
	first := f.awaitRunning("first").Host
	assert.NotEqual(t, first, f.awaitRunning("second").Host)

	f.resign()
	f.lead()
	replica("third")
	assert.Equal(t, "0/2 hosts: 2 are ruled out by pod anti-affinity", f.awaitReason("third", reasonNoHost).Status.Message)
	f.terminate("first")
	assert.Equal(t, first, f.awaitRunning("third").Host)
}

func TestAHostHasTheLabelsThatKubernetesGivesIt(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 5, "b": 5}).lead()
	f.create("p", func(pod *corev1.Pod) {
		pod.Annotations = map[string]string{api.AnnotationHostSelector: "zone=x,kubernetes.io/hostname=b"}
	})
	f.awaitReason("p", reasonNoHost)
	f.reconciler.Ledger.SetHosts(map[string]ledger.HostSpec{
		"b": {Address: netip.MustParseAddr("192.0.2.1"), Labels: map[string]string{"zone": "x", corev1.LabelHostname: "a"}},
	})
	assert.Equal(t, "b", f.awaitRunning("p").Host)
}

func TestWaitingPodsAreAddedToTheNode(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 1}).lead()
	requesting := func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("3")}
	}
	waiting := func(pods int64) {
		f.eventually("the waiting pods' requests", func() bool {
			sum := f.waiting.Load()
			return sum.GetPods() == pods && sum.GetMilliCpu() == 3000*pods
		})
	}
	f.create("runs", requesting)
	f.awaitRunning("runs")
	f.create("no-room", requesting)
	f.create("refused", requesting, func(pod *corev1.Pod) { pod.Annotations = map[string]string{api.AnnotationHostRules: "?"} })
	waiting(2)
	assert.Contains(t, f.get("refused").Status.Message, api.AnnotationHostRules)

	f.resign()
	f.waiting.Store(nil)
	f.lead()
	assert.EqualValues(t, 2, f.waiting.Load().GetPods())
	f.terminate("runs")
	waiting(1)
	f.forceDelete("refused")
	waiting(0)
}

// bench drives a waitlist by hand, on hosts whose room is counted in pods.
type bench struct {
	*waitlist
	created time.Time
}

func newBench(t *testing.T, room map[string]int64) *bench {
	books := newFixture(t, room).lead().reconciler.Ledger
	b := &bench{waitlist: newWaitlist(books, func(types.UID) {}, time.Minute)}
	books.Listen(ledger.Listener{Room: b.roomGrew})
	return b
}

// add returns whether the pod got room at once.
func (b *bench) add(uid types.UID, size int64, edits ...func(*corev1.Pod, *scheduler.Pod)) bool {
	b.created = b.created.Add(time.Second)
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, CreationTimestamp: metav1.NewTime(b.created)}}
	identity := &scheduler.Pod{UID: string(uid)}
	for _, edit := range edits {
		edit(pod, identity)
	}
	_, err := b.reserve(pod, scheduler.Request{Resources: scheduler.Resources{Pods: size}, Pod: identity})
	return err == nil
}

func (b *bench) hostOf(uid types.UID) string { return b.ledger.Pod(uid, "").Claim.Host }

func TestALargePodIsNotStarved(t *testing.T) {
	b := newBench(t, map[string]int64{"a": 3})
	require.True(t, b.add("s1", 1) && b.add("s2", 1))
	require.False(t, b.add("too-large", 4) || b.add("large", 3))
	require.True(t, b.add("s3", 1), "at first small pods pass it")
	b.admit(time.Now().Add(time.Minute))
	require.Equal(t, "a", b.ledger.KeptOn("large"))

	b.ledger.Release("s1")
	assert.False(t, b.add("s4", 1))
	assert.True(t, b.add("urgent", 1, func(pod *corev1.Pod, identity *scheduler.Pod) {
		pod.Spec.Priority, identity.Priority = new(int32(1)), 1
	}))
	for _, uid := range []types.UID{"s2", "s3", "urgent"} {
		b.ledger.Release(uid)
		b.admit(time.Now().Add(time.Minute))
	}
	assert.Equal(t, "a", b.hostOf("large"))
	assert.Empty(t, b.hostOf("s4"))
}

func TestKeptRoomGoesWithItsPod(t *testing.T) {
	b := newBench(t, map[string]int64{"a": 2, "b": 2})
	for uid, other := range map[types.UID]string{"s1": "a", "s2": "b"} {
		_, err := b.ledger.Reserve(uid, scheduler.Request{Resources: scheduler.Resources{Pods: 1}, Exclude: []string{other}})
		require.NoError(t, err)
	}
	require.False(t, b.add("first", 2) || b.add("second", 2))
	later := time.Now().Add(time.Minute)
	b.admit(later)
	assert.Equal(t, []types.UID{"first"}, b.ledger.KeptFor(), "one host at most stands idle")
	assert.True(t, b.add("s3", 1))
	require.False(t, b.add("s4", 1))

	b.remove("first")
	b.remove("second")
	b.admit(later)
	assert.Equal(t, "a", b.hostOf("s4"))
}

func TestAGapIsKeptForItsPodWhereverThatStandsInLine(t *testing.T) {
	b := newBench(t, map[string]int64{"a": 2})
	require.True(t, b.add("small", 1))
	require.False(t, b.add("first", 2) || b.add("second", 2))
	b.ledger.Keep("second", "a", scheduler.Request{Resources: scheduler.Resources{Pods: 2}})
	b.admit(time.Now().Add(time.Minute))
	b.ledger.Release("small")
	b.admit(time.Now())
	assert.Equal(t, "a", b.hostOf("second"))
}

func TestANewcomerDoesNotTakeRoomThatWaitersHaveNotBeenOffered(t *testing.T) {
	b := newBench(t, map[string]int64{"a": 2})
	require.True(t, b.add("leaving", 2))
	require.False(t, b.add("waiting", 2))
	b.ledger.Release("leaving")
	assert.False(t, b.add("newcomer", 1))
	assert.Equal(t, "a", b.hostOf("waiting"))
}

func TestAPodThatIsRepelledDoesNotHoldUpItsLine(t *testing.T) {
	b := newBench(t, map[string]int64{"a": 3})
	require.True(t, b.add("leaving", 3))
	require.False(t, b.add("noisy", 1, func(_ *corev1.Pod, identity *scheduler.Pod) { identity.Labels = map[string]string{"app": "noisy"} }))
	require.False(t, b.add("quiet", 1))
	require.Len(t, b.lines, 1)
	b.ledger.Release("leaving")
	picky := &corev1.Pod{}
	avoiding("noisy", corev1.LabelHostname)(picky)
	picky.UID = "picky"
	request, err := fit.Requester{}.Request(picky)
	require.NoError(t, err)
	_, err = b.ledger.Reserve(picky.UID, request)
	require.NoError(t, err)

	b.admit(time.Now())
	assert.Empty(t, b.hostOf("noisy"))
	assert.Equal(t, "a", b.hostOf("quiet"))
}
