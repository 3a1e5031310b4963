package pods

import (
	"context"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/kubelet/translate"
)

// simSession is one watch, as in the package sessions. Its messages come in order, and none after one that is lost.
type simSession struct {
	term        *term
	host        *simHost
	ledger      *ledger.Session
	incarnation int
	answered    bool
	broken      bool
	// heardAt is when the last heartbeat came.
	heardAt time.Duration
	backlog []*hostv1.WatchResponse
}

func (s *simSession) push(message *hostv1.WatchResponse) {
	t := s.term
	delay, arrives := t.latency(s.host.node, t.node)
	if s.broken = s.broken || !arrives || t.ended; s.broken {
		return
	}
	s.backlog = append(s.backlog, message)
	t.after(delay, func() {
		t.do(func() {
			s.ledger.Observe(s.backlog[0])
			if s.backlog = s.backlog[1:]; !s.answered {
				s.answered = true
				s.ledger.Routed(nil)
			}
		})
	})
}

func (t *term) keepSessions() {
	for _, h := range t.hosts {
		s, linked := t.sessions[h.node], t.linked(t.node, h.node)
		switch {
		case t.views[h.node].object == nil:
			continue
		case s == nil:
		case s.answered && !s.broken && linked && s.incarnation == h.incarnation:
			s.heardAt = t.now
			continue
		case t.now-s.heardAt < callTimeout && (!linked || h.off > 0 || s.incarnation == h.incarnation && s.answered):
			// A machine that is there says at once that hostd is not.
			continue
		case !s.answered && !s.broken && t.now-s.heardAt < 2*time.Second:
			continue
		default:
			s.broken = true
			s.ledger.End(errNoAnswer)
		}
		t.watch(h)
	}
}

func (t *term) watch(h *simHost) {
	s := &simSession{term: t, host: h, ledger: t.ledger.Begin(h.name), incarnation: h.incarnation, heardAt: t.now}
	t.sessions[h.node] = s
	last := simOrder{t.epoch, t.sequence}
	t.send(t.node, h.node, func() {
		if h.admits(s.incarnation, t.epoch) == nil {
			h.watch(s, last)
		} else {
			s.broken = true
		}
	})
}

func (t *term) order(host string, obey func(*simHost, simOrder) error) (*simSession, error) {
	h := t.host(host)
	s := t.sessions[h.node]
	if s == nil || !s.answered {
		return nil, errNoAnswer
	}
	t.sequence++
	order := simOrder{t.epoch, t.sequence}
	err := t.write(h.node, func() error {
		if err := h.admits(s.incarnation, order.epoch); err != nil {
			return err
		}
		return obey(h, order)
	})
	switch {
	case hostclient.RefusalOf(err).GetReason() == hostv1.Refusal_REASON_STALE_EPOCH:
		t.holdsUntil = t.now
	case t.sessions[h.node] != s:
		// The end of a session cancels its calls.
		return nil, errNoAnswer
	}
	return s, err
}

func (t *term) EnsurePod(host string, request *hostv1.EnsurePodRequest, _ *tracing.Span) error {
	var reply *hostv1.EnsurePodResponse
	s, err := t.order(host, func(h *simHost, order simOrder) error {
		vm, err := h.ensure(order, request)
		if err == nil && reply == nil {
			reply = &hostv1.EnsurePodResponse{Capacity: h.capacity(), Report: vm.report}
		}
		return err
	})
	if err == nil {
		s.ledger.Admitted(reply)
	}
	return err
}

func (t *term) RemovePod(host string, uid types.UID, generation uint64) error {
	var reply *hostv1.RemovePodResponse
	s, err := t.order(host, func(h *simHost, _ simOrder) error {
		if vm := h.find(uid); t.planted != targetKept || vm == nil || !vm.arrival.loaded || vm.started {
			h.remove(uid, generation)
		}
		if reply == nil {
			reply = &hostv1.RemovePodResponse{Capacity: h.capacity()}
		}
		return nil
	})
	if err == nil {
		s.ledger.Removed(uid, generation, reply)
	}
	return err
}

func (t *term) Routed(netip.Addr, string, string) bool { return true }

type simResolver struct{}

func (simResolver) Forget(types.UID) {}

func (simResolver) Resolve(_ context.Context, pod *corev1.Pod, at translate.Placement) translate.Result {
	described := &podv1.Pod{
		Uid: string(pod.UID), Namespace: pod.Namespace, Name: pod.Name,
		Network: &podv1.Network{Address: at.PodIP}, Containers: []*podv1.Container{{Name: "main"}},
	}
	if pod.DeletionTimestamp != nil {
		described.Stop = &podv1.Stop{}
	}
	return translate.Result{Pod: described}
}

// simCopies keeps two copies of each snapshot. The package copies has a test of its own decisions.
type simCopies struct{ *term }

type wantedSnapshot struct {
	id    string
	owner types.UID
	// holders is how many its owner was last told of.
	holders int
}

func (c simCopies) OnChange(func(*hostv1.SnapshotName)) {}
func (c simCopies) CanKeep(string, int64) error         { return nil }

func (c simCopies) Want(want copies.Want) {
	if id := want.Name.GetId(); !slices.ContainsFunc(c.wanted, func(w wantedSnapshot) bool { return w.id == id }) {
		c.wanted = append(c.wanted, wantedSnapshot{id: id, owner: types.UID(want.Name.GetOwnerUid())})
	}
}

func (c simCopies) Release(id string) {
	c.wanted = slices.DeleteFunc(c.wanted, func(w wantedSnapshot) bool { return w.id == id })
	if snapshot := c.snapshotOf(id); snapshot != nil {
		snapshot.holders = nil
	}
}

func (w *world) snapshotOf(id string) *simSnapshot {
	return w.snapshot(func(s *simSnapshot) bool { return s.id == id })
}

func (t *term) stores(h *simHost) bool {
	known := t.ledger.Host(h.name)
	return known.Link == ledger.Known && !known.Lease.Dead
}

func (c simCopies) Status(id string) (status copies.Status) {
	snapshot := c.snapshotOf(id)
	if snapshot == nil {
		return status
	}
	for _, h := range snapshot.holders {
		if c.stores(h) {
			status.Holders, status.Origin = append(status.Holders, h.name), &snapshotv1.Origin{}
		}
	}
	status.Manifest, status.Wanted, status.Durable = snapshot.manifest, 2, len(status.Holders) >= 2
	return status
}

func (c simCopies) Source(id, _ string) (*snapshotv1.Source, error) {
	return &snapshotv1.Source{Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: c.snapshotOf(id).manifest}}}, nil
}

func (t *term) keepCopies() {
	for i := range t.wanted {
		wanted := &t.wanted[i]
		holders := simCopies{t}.Status(wanted.id).Holders
		if len(holders) != wanted.holders {
			wanted.holders = len(holders)
			t.Add(wanted.owner)
		}
		if len(holders) != 1 {
			continue
		}
		from, snapshot := t.host(holders[0]), t.snapshotOf(wanted.id)
		for _, to := range t.hosts {
			if to != from && t.stores(to) && to.hostdRuns() && from.hostdRuns() && t.linked(from.node, to.node) {
				snapshot.holders = append(snapshot.holders, to)
				break
			}
		}
	}
}
