package pods

import (
	"container/heap"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"
)

const (
	simLease         = 8 * time.Second
	simElectionLease = 5 * time.Second
	// Faults and work go on from troubleBegins to troubleEnds. Then all is healed.
	troubleBegins, troubleEnds = 3 * time.Second, 50 * time.Second
	// convergence is above the longest pause before a retry.
	convergence = 8 * time.Minute
	callTimeout = 8 * time.Second
)

// A node is an end of the network: a host by its index, or one of these.
type node int

const (
	simHosts       = 5
	replicaA  node = simHosts
	replicaB  node = simHosts + 1
	apiServer node = simHosts + 2
	simNodes       = simHosts + 3
)

var errNoAnswer = errors.New("no answer")

// world is one run of the simulation.
type world struct {
	rand    *rand.Rand
	planted bug
	began   time.Time
	now     time.Duration
	agenda  agenda
	entered int

	// cuts counts the faults that drop what one node sends to another.
	cuts [simNodes][simNodes]int
	// lossy and slow count the faults that drop, and that delay or repeat, some of all messages.
	lossy, slow int
	// gentle is true if no fault touches a host's power, its keeper, its records, or the way between hosts.
	gentle bool
	healed bool
	// undo ends the faults.
	undo []func()

	simAPI
	hosts     []*simHost
	terms     []*term
	leader    *term
	epoch     uint64
	snapshots []*simSnapshot

	// stirred is set when the promises about VMs have to be checked again.
	stirred   bool
	violation string
	seen      map[string]int
	tracing   bool
	trace     []string
}

func newWorld(seed int, planted bug, tracing bool) *world {
	w := &world{rand: rand.New(rand.NewPCG(uint64(seed), 0)), planted: planted, began: time.Now(), tracing: tracing, seen: map[string]int{}}
	for i := range []int{2, 3, 3, 3, 4, 4, 5}[w.rand.IntN(7)] {
		w.hosts = append(w.hosts, newSimHost(w, node(i)))
	}
	w.replicas = [2]*replica{newReplica(replicaA), newReplica(replicaB)}
	w.slots = make([]*simPod, min(len(w.hosts), 3))
	return w
}

func (w *world) run() {
	w.plan()
	w.every(time.Second/2, w.elect)
	w.every(time.Second, w.keepReplicas)
	for _, h := range w.hosts {
		w.every(time.Second, h.tick)
	}
	settled := false
	w.after(troubleEnds, func() {
		w.heal()
		w.every(time.Second, func() {
			why := w.unsettled()
			if settled = why == ""; !settled && w.now > troubleEnds+convergence {
				w.violate("the pool %s: %s", notConverged, why)
			}
		})
	})
	for w.violation == "" && !settled {
		next := heap.Pop(&w.agenda).(*simEvent)
		w.now = next.at
		next.do()
		for _, t := range w.terms {
			t.dispatch()
		}
		if w.stirred {
			w.stirred = false
			w.checkVMs()
		}
	}
	for len(w.terms) > 0 {
		w.terms[0].end("the run is over")
	}
}

func (w *world) logf(format string, args ...any) {
	if w.tracing {
		w.trace = append(w.trace, fmt.Sprintf("%8.3f ", w.now.Seconds())+fmt.Sprintf(format, args...))
	}
}

type simEvent struct {
	at    time.Duration
	order int
	do    func()
}

type agenda []*simEvent

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].order < a[j].order
}
func (a *agenda) Push(event any) { *a = append(*a, event.(*simEvent)) }
func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

func (w *world) after(delay time.Duration, do func()) {
	w.entered++
	heap.Push(&w.agenda, &simEvent{w.now + max(delay, 0), w.entered, do})
}

func (w *world) every(interval time.Duration, do func()) {
	var again func()
	again = func() {
		do()
		w.after(interval, again)
	}
	w.after(w.upTo(interval), again)
}

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.rand.Int64N(int64(limit)))
}

func (w *world) oneIn(n int) bool { return w.rand.IntN(n) == 0 }

// brief is mostly a few milliseconds, and sometimes long enough for a fault to come in between.
func (w *world) brief() time.Duration {
	if w.oneIn(4) {
		return w.upTo(2 * time.Second)
	}
	return w.upTo(30 * time.Millisecond)
}

func (w *world) linked(a, b node) bool { return w.cuts[a][b] == 0 && w.cuts[b][a] == 0 }

// latency says when a message that is sent now arrives, if it does.
func (w *world) latency(from, to node) (_ time.Duration, arrives bool) {
	switch {
	case w.cuts[from][to] > 0 || w.lossy > 0 && w.oneIn(5):
		return 0, false
	case w.slow > 0 && w.oneIn(5):
		return w.upTo(30 * time.Second), true
	}
	return time.Millisecond + w.upTo(10*time.Millisecond), true
}

func (w *world) send(from, to node, deliver func()) {
	if delay, arrives := w.latency(from, to); arrives {
		w.after(delay, deliver)
	}
}

// call has a request served, perhaps late or twice, and calls done once. A request that meets a cut
// may be held in a buffer, and arrive when that heals.
func (w *world) call(from, to node, serve func() error, done func(error)) {
	deadline := w.now + callTimeout
	timeOut := func() { w.after(deadline-w.now, func() { done(errNoAnswer) }) }
	there, arrives := w.latency(from, to)
	if arrives && w.slow > 0 && w.oneIn(10) {
		w.after(there+w.upTo(10*time.Second), func() { _ = serve() })
	}
	if !arrives || there >= callTimeout {
		timeOut()
	}
	if !arrives {
		if w.oneIn(2) {
			w.deliverLate(from, to, serve)
		}
		return
	}
	w.after(there, func() {
		err := serve()
		if there >= callTimeout {
			return
		}
		if back, arrives := w.latency(to, from); arrives && w.now+back < deadline {
			w.after(back, func() { done(err) })
		} else {
			timeOut()
		}
	})
}

func (w *world) deliverLate(from, to node, serve func() error) {
	w.after(time.Second+w.upTo(8*time.Second), func() {
		if w.cuts[from][to] > 0 {
			w.deliverLate(from, to, serve)
		} else {
			_ = serve()
		}
	})
}
