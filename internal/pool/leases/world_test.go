package leases

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

var settings = Settings{Duration: DefaultDuration, ElectionLease: 5 * time.Second}

func vmHost(name string) *v1alpha1.VMHost {
	return &v1alpha1.VMHost{ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name)}, Spec: v1alpha1.VMHostSpec{
		Pool: "ours", Enrolment: v1alpha1.Enrolment{KeyFingerprint: "key of " + name, Address: "192.0.2.1", KeeperPort: 7446},
	}}
}

// machine is a host of a world.
type machine struct {
	*v1alpha1.VMHost
	hostd Hostd
	ask   Ask
	// mute keeps the keeper from the leader, and lonely from its witnesses.
	mute, lonely bool
	// diskFull keeps it from storing terms and denials.
	diskFull  bool
	grantedAt time.Time
}

func (m *machine) peer() Peer { return Peer{m.Name, m.Spec.Enrolment.KeyFingerprint} }

func (m *machine) cut()  { m.mute, m.lonely, m.hostd.Answers = true, true, false }
func (m *machine) heal() { m.mute, m.lonely, m.hostd.Answers = false, false, true }

func (m *machine) witnesses() (names []string) {
	terms := m.Status.Lease.Terms
	for _, witness := range terms[len(terms)-1].Witnesses {
		names = append(names, witness.Name)
	}
	return names
}

// world drives a book a second at a time, with an API server that takes every write.
type world struct {
	*testing.T
	book     *Book
	now      time.Time
	machines map[string]*machine
	// written counts the writes by host, and denied has the serials by witness and then by host.
	written map[string]int
	denied  map[string]map[string]int64
}

// newWorld returns a settled pool of h1, h2 and so on.
func newWorld(t *testing.T, hosts int, zones ...string) *world {
	w := &world{T: t, now: time.Unix(1e9, 0), machines: map[string]*machine{}, written: map[string]int{}, denied: map[string]map[string]int64{}}
	w.book = NewBook(settings, w.now)
	for i := range hosts {
		m := w.join(fmt.Sprint("h", i+1))
		if len(zones) > 0 {
			m.hostd.Zone = zones[i%len(zones)]
		}
	}
	w.pass(4 * time.Second)
	clear(w.written)
	return w
}

func (w *world) join(name string) *machine {
	m := &machine{VMHost: vmHost(name), hostd: Hostd{Answers: true}}
	w.machines[name] = m
	w.book.Enter(m.VMHost, w.now)
	return m
}

func (w *world) leave(name string) {
	delete(w.machines, name)
	w.book.Remove(name)
}

func (w *world) edit(name string, change func(*v1alpha1.VMHost)) {
	m := w.machines[name]
	m.VMHost = m.DeepCopy()
	change(m.VMHost)
	w.book.Enter(m.VMHost, w.now)
}

func (w *world) declareDead(name string, dead bool) {
	w.edit(name, func(host *v1alpha1.VMHost) { host.Spec.Dead = dead })
}

func (w *world) elect(settings Settings) {
	w.book = NewBook(settings, w.now)
	for _, m := range w.machines {
		w.book.Enter(m.VMHost, w.now)
	}
}

func (w *world) step() {
	w.now = w.now.Add(time.Second)
	for name, m := range w.machines {
		w.book.Observe(name, m.hostd)
		if m.mute {
			continue
		}
		w.book.Asked(m.peer(), m.ask, w.now)
		if terms, granted := w.book.Grant(m.peer(), w.now); granted {
			if m.grantedAt = w.now; !m.diskFull {
				m.ask.Serial = terms.Serial
			}
		}
	}
	w.book.Survey(w.now)
	for witness, errand := range w.book.Errands(w.now) {
		w.visit(w.machines[witness.Name], errand)
	}
	for _, name := range slices.Sorted(maps.Keys(w.machines)) {
		if next := w.book.Next(name, w.now); next != nil {
			w.written[name]++
			w.edit(name, func(host *v1alpha1.VMHost) { host.Status.Lease = next })
		}
	}
}

func (w *world) visit(witness *machine, errand *Errand) {
	if witness.mute {
		return
	}
	for _, name := range errand.Recall {
		quiet := time.Second
		if w.machines[name].lonely {
			quiet = time.Hour
		}
		w.book.Recalled(witness.peer(), name, quiet, w.now)
	}
	for name, serial := range errand.Deny {
		if witness.diskFull {
			return
		}
		if w.denied[witness.Name] == nil {
			w.denied[witness.Name] = map[string]int64{}
		}
		w.denied[witness.Name][name] = serial
		w.book.Denied(witness.peer(), name, serial, w.now)
	}
}

func (w *world) pass(duration time.Duration) {
	for range duration / time.Second {
		w.step()
	}
}

func (w *world) standing(name string) ledger.Lease { return w.book.Standing(name, w.now) }

// until returns how long it takes for a host to have a reason.
func (w *world) until(name, reason string) time.Duration {
	w.Helper()
	start := w.now
	for w.standing(name).Reason != reason {
		require.Less(w, w.now.Sub(start), 10*time.Minute, "%s is %+v, not %s", name, w.standing(name), reason)
		w.step()
	}
	return w.now.Sub(start)
}

// stays holds that a host has one reason for ten minutes.
func (w *world) stays(name, reason string) {
	w.Helper()
	w.until(name, reason)
	for range 600 {
		w.step()
		require.Equal(w, reason, w.standing(name).Reason)
	}
}
