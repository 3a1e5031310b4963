package ledger

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

var (
	onePod   = scheduler.Request{Resources: scheduler.Resources{Pods: 1}}
	hostSpec = HostSpec{Address: netip.MustParseAddr("192.0.2.1")}
)

func newLedger(t require.TestingT, cidr string) *Ledger {
	span, err := addresses.NewRange(netip.MustParsePrefix(cidr), 24)
	require.NoError(t, err)
	return New(Config{Range: span, Policy: scheduler.Spread, Now: time.Now})
}

func capacity(version uint64, used, offered int64) *hostv1.Capacity {
	return &hostv1.Capacity{Version: version, Used: &podv1.Resources{Pods: used}, Offered: &podv1.Resources{Pods: offered}}
}

func report(uid string, version uint64) *hostv1.PodReport {
	return &hostv1.PodReport{Uid: uid, Generation: 1, Version: version, VmState: hostv1.VMState_VM_STATE_RUNNING}
}

func connect(l *Ledger, name string, room int64, pods ...*hostv1.PodReport) *Session {
	l.SetHosts(map[string]HostSpec{name: hostSpec})
	s := l.Begin(name)
	s.Observe(&hostv1.WatchResponse{Capacity: capacity(1, int64(len(pods)), room), Pods: pods, InventoryComplete: true})
	s.Routed(nil)
	return s
}

func TestAHostIsUnknownUntilItsWholeInventoryIsIn(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	l.SetHosts(map[string]HostSpec{"a": hostSpec})
	s := l.Begin("a")
	s.Observe(&hostv1.WatchResponse{Capacity: capacity(1, 1, 5), Pods: []*hostv1.PodReport{report("old", 1)}})
	assert.Equal(t, Awaited, l.Pod("old", "a").Link)
	assert.Empty(t, l.Pod("old", "a").Reports)

	connect(l, "b", 1)
	placed, err := l.Reserve("new", onePod)
	require.NoError(t, err, "the silent host holds up no other")
	assert.Equal(t, "b", placed.Host)

	s.Observe(&hostv1.WatchResponse{InventoryComplete: true})
	assert.Contains(t, l.Pod("old", "a").Reports, "a")
	assert.Equal(t, RoutesPending, l.Host("a").Obstacle)
}

func TestLateNewsChangesNothing(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	first := connect(l, "a", 5)
	first.Observe(&hostv1.WatchResponse{Capacity: capacity(7, 1, 5), Pods: []*hostv1.PodReport{report("p", 4)}})
	first.Admitted(&hostv1.EnsurePodResponse{Capacity: capacity(6, 0, 5), Report: report("p", 3)})
	assert.EqualValues(t, 7, l.Host("a").Capacity.GetVersion())
	assert.EqualValues(t, 4, l.Pod("p", "a").Reports["a"].GetVersion())

	// The host comes back with an empty disk, and so with lower versions.
	connect(l, "a", 9)
	first.Admitted(&hostv1.EnsurePodResponse{Capacity: capacity(8, 1, 5), Report: report("p", 5)})
	first.End(errors.New("old news"))
	assert.Equal(t, Known, l.Host("a").Link)
	assert.EqualValues(t, 9, l.Host("a").Capacity.GetOffered().GetPods())
	assert.Empty(t, l.Pod("p", "a").Reports)
}

func TestAnUnclaimedVMKeepsItsAddressWhileItsHostIsAway(t *testing.T) {
	l := newLedger(t, "10.0.0.0/30")
	orphan := report("orphan", 1)
	orphan.Address = "10.0.0.1"
	connect(l, "a", 5)
	connect(l, "b", 5, orphan).End(errors.New("cut off"))

	placed, err := l.Reserve("first", onePod)
	require.NoError(t, err)
	assert.Equal(t, "10.0.0.2", placed.Address.String())
	_, err = l.Reserve("second", onePod)
	assert.ErrorAs(t, err, new(*RangeFull))
	assert.Equal(t, []string{"10.0.0.1/32"}, l.Peers()[1].GetPrefixes())
}

func TestTwoRecordsOfOneAddressAreContested(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	connect(l, "a", 5)
	placed, err := l.Reserve("ours", onePod)
	require.NoError(t, err)
	assert.False(t, l.Pod("ours", "a").Contested)
	l.Record("late", placement.Placement{Host: "a", Generation: 1, Address: placed.Address}, onePod.Resources)
	assert.True(t, l.Pod("late", "a").Contested)
}

func TestRecordedBlocksComeBeforeNewOnesAndPassOnWhenFreed(t *testing.T) {
	l := newLedger(t, "10.0.0.0/24")
	block := netip.MustParsePrefix("10.0.0.0/24")
	l.SetHosts(map[string]HostSpec{"a": hostSpec, "z": {Block: block}})
	assert.Equal(t, block, l.Host("z").Block)
	assert.False(t, l.Host("a").Block.IsValid())
	l.RemoveHost("z")
	assert.Equal(t, block, l.Host("a").Block)
}

func TestANodesHostTakesPodsOnlyOnReservedMemory(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	rooms := 0
	connect(l, "a", 5).Observe(&hostv1.WatchResponse{Info: &hostv1.HostInfo{SetAside: &podv1.Resources{MemoryBytes: 100}}})
	reserve := func(bytes int64) {
		l.SetHosts(map[string]HostSpec{"a": {SharesNode: true, Reserved: scheduler.Resources{MemoryBytes: bytes}}})
	}
	l.Listen(Listener{Room: func() { rooms++ }})
	reserve(0)
	_, err := l.Reserve("p", onePod)
	require.EqualError(t, err, "0/1 hosts: 1 is not ready")
	assert.Equal(t, NotReserved, l.Host("a").Obstacle)
	assert.Zero(t, rooms)

	reserve(100)
	assert.Equal(t, 1, rooms)
	_, err = l.Reserve("p", onePod)
	assert.NoError(t, err)
}

func TestAHostsFirstFailureToAnswerWakesItsPods(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	l.SetHosts(map[string]HostSpec{"a": hostSpec})
	l.Record("placed", placement.Placement{Host: "a", Generation: 1, Address: netip.MustParseAddr("10.0.0.2")}, scheduler.Resources{})
	var woken []types.UID
	l.Listen(Listener{Pod: func(uid types.UID) { woken = append(woken, uid) }})

	l.Begin("a").End(assert.AnError)
	l.Begin("a").End(assert.AnError)

	assert.Equal(t, []types.UID{"placed"}, woken)
}

func TestASelectorSeesEachHostsTrueNameAndArchitecture(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	for _, name := range []string{"a", "b"} {
		claimed := map[string]string{"rack": "1", "kubernetes.io/hostname": "b"}
		connect(l, name, 5).Observe(&hostv1.WatchResponse{Info: &hostv1.HostInfo{Architecture: "arm64", Labels: claimed}})
	}
	request := onePod
	request.Selector = labels.Set{"rack": "1", "kubernetes.io/hostname": "b", "kubernetes.io/arch": "arm64"}.AsSelector()
	placed, err := l.Reserve("p", request)
	require.NoError(t, err)
	assert.Equal(t, "b", placed.Host)
}

func TestAHostThatOutgrewItsGuardOffersOnlyTheReservedShare(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	connect(l, "a", 5).Observe(&hostv1.WatchResponse{
		Info:     &hostv1.HostInfo{SetAside: &podv1.Resources{MilliCpu: 1000, MemoryBytes: 100}},
		Capacity: &hostv1.Capacity{Version: 1 << 40, Offered: &podv1.Resources{MilliCpu: 4000, MemoryBytes: 200, Pods: 5}},
	})
	l.SetHosts(map[string]HostSpec{"a": {SharesNode: true, Reserved: scheduler.Resources{MilliCPU: 2000, MemoryBytes: 25}}})
	assert.Equal(t, scheduler.Resources{MilliCPU: 4000, MemoryBytes: 50, Pods: 5}, scheduler.ResourcesOf(l.Host("a").Capacity.GetOffered()))
	_, err := l.Reserve("p", scheduler.Request{Resources: scheduler.Resources{MemoryBytes: 51, Pods: 1}})
	require.EqualError(t, err, "0/1 hosts: 1 lacks memory")
}

func TestAReservationMovesOffAHostThatClosesButARecordDoesNot(t *testing.T) {
	l := newLedger(t, "10.0.0.0/16")
	connect(l, "a", 5)
	recorded, err := l.Reserve("recorded", onePod)
	require.NoError(t, err)
	recorded.Generation = 1
	l.Record("recorded", recorded, onePod.Resources)
	_, err = l.Reserve("reserved", onePod)
	require.NoError(t, err)

	connect(l, "b", 5)
	l.SetHosts(map[string]HostSpec{"a": {Cordoned: true}})
	for uid, want := range map[types.UID]string{"recorded": "a", "reserved": "b"} {
		placed, err := l.Reserve(uid, onePod)
		require.NoError(t, err)
		assert.Equal(t, want, placed.Host)
	}
}

// However replies and the watch overtake each other, the ledger never gives a host more than it
// offers, and once all has arrived it withholds nothing.
func TestNoHostIsOverbooked(t *testing.T) {
	const room = 3
	rapid.Check(t, func(t *rapid.T) {
		l := newLedger(t, "10.0.0.0/16")
		s := connect(l, "a", room)
		var unsent, running []string
		var watch, replies []func()
		pods, version := 0, uint64(1)
		now := func() *hostv1.Capacity { version++; return capacity(version, int64(len(running)), room) }
		admit := func(*rapid.T) {
			if len(unsent) > 0 {
				uid := unsent[0]
				unsent, running = unsent[1:], append(running, uid)
				after := now()
				replies = append(replies, func() { s.Admitted(&hostv1.EnsurePodResponse{Capacity: after, Report: report(uid, 1)}) })
				watch = append(watch, func() { s.Observe(&hostv1.WatchResponse{Capacity: after, Pods: []*hostv1.PodReport{report(uid, 1)}}) })
			}
		}
		deliver := func(queue *[]func()) func(*rapid.T) {
			return func(*rapid.T) {
				if len(*queue) > 0 {
					(*queue)[0]()
					*queue = (*queue)[1:]
				}
			}
		}
		place := func() bool {
			pods++
			uid := strconv.Itoa(pods)
			placed, err := l.Reserve(types.UID(uid), onePod)
			if err == nil {
				placed.Generation = 1
				l.Record(types.UID(uid), placed, onePod.Resources)
				unsent = append(unsent, uid)
			}
			return err == nil
		}
		t.Repeat(map[string]func(*rapid.T){
			"place": func(*rapid.T) { place() },
			"admit": admit,
			"end": func(*rapid.T) {
				if len(running) > 0 {
					gone := report(running[0], 2)
					gone.VmState, running = hostv1.VMState_VM_STATE_GONE, running[1:]
					after := now()
					watch = append(watch, func() { s.Observe(&hostv1.WatchResponse{Capacity: after, Pods: []*hostv1.PodReport{gone}}) })
				}
			},
			"watch": deliver(&watch),
			"reply": deliver(&replies),
			"":      func(t *rapid.T) { require.LessOrEqual(t, len(unsent)+len(running), room) },
		})
		for len(watch) > 0 {
			deliver(&watch)(t)
		}
		for place() {
		}
		require.Equal(t, room, len(unsent)+len(running))
	})
}

func BenchmarkReserveAmongAThousandHosts(b *testing.B) {
	l := newLedger(b, "10.0.0.0/8")
	clock := time.Now()
	l.config.Now = func() time.Time { clock = clock.Add(time.Second); return clock }
	for i := range 1000 {
		connect(l, fmt.Sprint("host-", i), 110)
	}
	for i := range 20_000 {
		_, err := l.Reserve(types.UID(strconv.Itoa(i)), onePod)
		require.NoError(b, err)
	}
	for b.Loop() {
		if _, err := l.Reserve("next", onePod); err != nil {
			b.Fatal(err)
		}
		l.Release("next")
	}
}
