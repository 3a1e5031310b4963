package gaps

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

// world has pod a0 of size 4 and pod b0 of size 3 on two hosts of 10, and a waiting pod of 8.
type world struct {
	*layout
	*Maker
	keptOn   string
	waiting  []fit.Waiter
	deleting map[types.UID]*metav1.Time
	events   chan string
	now      time.Time
}

func newWorld() *world {
	w := &world{
		layout: layoutOf(10, []int64{4}, []int64{3}), waiting: []fit.Waiter{{UID: "waiter", Request: sized("waiter", 8)}},
		deleting: map[types.UID]*metav1.Time{}, events: make(chan string, 100), now: time.Unix(1000, 0),
	}
	w.Maker = New(Config{
		Ledger: (*books)(w), Moves: moves.NewBoard(moves.Limits{PerHost: 1, PerPool: 1}), Waiting: func() []fit.Waiter { return w.waiting },
		Pod: func(uid types.UID) *corev1.Pod {
			return &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{Name: string(uid), UID: uid, DeletionTimestamp: w.deleting[uid]},
				Status:     corev1.PodStatus{Phase: corev1.PodRunning},
			}
		},
		Request:  func(pod *corev1.Pod) (scheduler.Request, error) { return sized(pod.Name, 0), nil },
		Recorder: &record.FakeRecorder{Events: w.events}, Registerer: prometheus.NewRegistry(),
	})
	return w
}

func (w *world) after(duration time.Duration) {
	w.now = w.now.Add(duration)
	w.round(w.now)
}

func (w *world) asked(uid types.UID) string {
	request, _ := w.Moves.Wanted(uid, string(uid[:1]))
	return request.To
}

type books world

func (b *books) Candidates() []scheduler.Host {
	return append([]scheduler.Host(nil), b.layout.hosts...)
}

func (b *books) PodsOn(host string) []types.UID { return []types.UID{b.pods[host][0].uid} }

func (b *books) Keep(_ types.UID, host string, _ scheduler.Request) { b.keptOn = host }

func (b *books) Unkeep(types.UID) { b.keptOn = "" }

func (b *books) Pod(_ types.UID, host string) ledger.Pod {
	if host == "" {
		return ledger.Pod{}
	}
	charge := &podv1.Resources{MemoryBytes: b.pods[host][0].request.Resources.MemoryBytes, Pods: 1}
	return ledger.Pod{
		Claim:   placement.Placement{Host: host},
		Reports: map[string]*hostv1.PodReport{host: {VmState: hostv1.VMState_VM_STATE_RUNNING, Charge: charge}},
	}
}

func TestTheGapIsKeptUntilItsPodHasStartedOrGone(t *testing.T) {
	w := newWorld()
	w.after(interval)
	assert.Equal(t, "Normal MakingGap Making room on b by moving b0 to a", <-w.events)
	w.after(time.Hour)
	assert.Equal(t, "b", w.keptOn)
	assert.Equal(t, "a", w.asked("b0"))
	assert.True(t, w.Making("waiter"))

	w.waiting = nil
	w.after(interval)
	assert.Empty(t, w.keptOn)
	assert.Empty(t, w.asked("b0"))
	assert.False(t, w.Making("waiter"))
	assert.Empty(t, w.events)
}

func TestAPodThatFailsToMoveIsSparedInTheNextPlan(t *testing.T) {
	w := newWorld()
	w.after(interval)
	w.Moves.Report("b0", moves.Status{State: moves.Failed})
	w.after(interval)
	assert.Empty(t, w.keptOn)
	assert.Empty(t, w.asked("b0"))
	w.after(firstRest)
	assert.Equal(t, "a", w.keptOn)
	assert.Equal(t, "b", w.asked("a0"))
}

func TestAStalledMoveEndsItsGap(t *testing.T) {
	w := newWorld()
	w.after(interval)
	w.Moves.Report("b0", moves.Status{State: moves.Moving, From: "b", To: "a", Stalled: true})
	w.after(interval)
	assert.Empty(t, w.keptOn)
	assert.False(t, w.Making("waiter"))
}

func TestAPodThatAnotherMustBeNearIsNotMoved(t *testing.T) {
	w := newWorld()
	host := &w.layout.hosts[1]
	host.Pods[0].Labels = map[string]string{"app": "db"}
	host.Pods = append(host.Pods, &scheduler.Pod{UID: "web", Rules: scheduler.Rules{Affinity: []scheduler.Term{
		{Key: corev1.LabelHostname, Pods: labels.SelectorFromSet(host.Pods[0].Labels), Namespaces: []string{host.Pods[0].Namespace}},
	}}})
	w.after(interval)
	assert.Empty(t, w.asked("b0"))
	assert.Equal(t, "b", w.asked("a0"))
}

func TestNothingMovesForRoomThatIsAboutToComeFree(t *testing.T) {
	w := newWorld()
	w.layout.hosts[0].Pods[0].Terminating, w.deleting["a0"] = true, new(metav1.NewTime(w.now.Add(time.Minute)))
	w.after(interval)
	assert.Empty(t, w.asked("b0"))
	w.after(time.Minute)
	assert.Equal(t, "a", w.asked("b0"), "it has outlasted its grace")
}

func TestPodsWithoutAPlanDoNotBlockThoseBehindThem(t *testing.T) {
	w := newWorld()
	for i := range 2 * plansPerRound {
		hopeless := sized(strconv.Itoa(i), 8)
		hopeless.Pod.Rules.Affinity = []scheduler.Term{{Key: "no-such-label-" + hopeless.Pod.UID}}
		w.waiting = slices.Insert(w.waiting, 0, fit.Waiter{UID: types.UID(hopeless.Pod.UID), Request: hopeless})
	}
	for range 3 {
		w.after(interval)
	}
	assert.True(t, w.Making("waiter"))
}

func TestObservingReportsOnceAndMovesNothing(t *testing.T) {
	w := newWorld()
	w.ObserveOnly = true
	w.after(interval)
	w.after(time.Minute)
	assert.Equal(t, "Normal WouldMakeGap The pool only observes. Otherwise room would be made on b by moving b0 to a", <-w.events)
	assert.Empty(t, w.events)
	assert.Empty(t, w.keptOn)
	assert.Empty(t, w.asked("b0"))
}
