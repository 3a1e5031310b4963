// Package gaps moves running pods so that a waiting one fits, when the pool has the room in total
// and no host has.
package gaps

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	interval = 500 * time.Millisecond
	// plansPerRound bounds the searches of one round. Pods that need the same share one.
	plansPerRound = 8
	hopelessRest  = 30 * time.Second
	// startWait is how long the pod may take to start once the last move is over.
	startWait = 30 * time.Second
	// After a gap has failed, its pod waits this long for another, doubling each time. A pod that
	// could not be moved is left alone for the longest.
	firstRest, longestRest = 5 * time.Second, 5 * time.Minute
	// reportInterval is under the hour for which the API server keeps an event.
	reportInterval = 30 * time.Minute
)

// Ledger is the leader's picture of the hosts.
type Ledger interface {
	Candidates() []scheduler.Host
	PodsOn(host string) []types.UID
	Pod(uid types.UID, host string) ledger.Pod
	Keep(uid types.UID, host string, request scheduler.Request)
	Unkeep(uid types.UID)
}

// Config sets up the maker of one term.
type Config struct {
	Ledger Ledger
	Moves  *moves.Board
	// Waiting lists the pods that fit nowhere, in the order in which they will start.
	Waiting func() []fit.Waiter
	// Pod returns nil for a pod that does not exist.
	Pod     func(types.UID) *corev1.Pod
	Request func(*corev1.Pod) (scheduler.Request, error)
	// ObserveOnly reports each plan in an event, and moves nothing.
	ObserveOnly bool
	Recorder    record.EventRecorder
	Registerer  prometheus.Registerer
}

// Maker makes one gap at a time. It records nothing: a new leader finishes the moves that are under
// way, and plans afresh from there.
type Maker struct {
	Config
	outcomes *prometheus.CounterVec
	planned  prometheus.Gauge

	open *gap
	// memos is by waiting pod, and spared says until when each pod that failed to move is left alone.
	memos  map[types.UID]memo
	spared map[types.UID]time.Time

	mu sync.Mutex
	// making is the pod that the open gap is for.
	making types.UID
}

type gap struct {
	plan
	waiter fit.Waiter
	// movedAt is when the last move ended.
	movedAt time.Time
}

type memo struct {
	failures  int
	restUntil time.Time
	// reported is the plan that was last only observed.
	reported   string
	reportedAt time.Time
}

// New returns a maker that does nothing until it is run.
func New(config Config) *Maker {
	with := promauto.With(config.Registerer)
	return &Maker{
		Config: config, memos: map[types.UID]memo{}, spared: map[types.UID]time.Time{},
		outcomes: with.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_gaps_total", Help: "Gaps for waiting pods, by result: made, needless, failed or observed.",
		}, []string{"result"}),
		planned: with.NewGauge(prometheus.GaugeOpts{
			Name: "vmpool_gap_planned_moves", Help: "The moves of the gap that is being made, or would be.",
		}),
	}
}

// Making reports whether a waiting pod is getting its room from a gap.
func (m *Maker) Making(uid types.UID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.making == uid
}

// Run makes gaps until ctx ends.
func (m *Maker) Run(ctx context.Context) error {
	for pause := interval; ctxtime.Sleep(ctx, pause); {
		began := time.Now()
		m.round(began)
		// A search that finds nothing is the longest, and is repeated for as long as the pod waits.
		pause = max(interval, 20*time.Since(began))
	}
	return nil
}

func (m *Maker) round(now time.Time) {
	waiting, waits := m.Waiting(), map[types.UID]bool{}
	for _, waiter := range waiting {
		waits[waiter.UID] = true
	}
	maps.DeleteFunc(m.memos, func(uid types.UID, _ memo) bool { return !waits[uid] })
	maps.DeleteFunc(m.spared, func(_ types.UID, until time.Time) bool { return now.After(until) })
	if m.open != nil {
		if m.follow(waits[m.open.waiter.UID], now); m.open != nil {
			return
		}
	}

	making, planned := types.UID(""), 0
	if waiter, found, ok := m.find(waiting, now); ok {
		planned = len(found.moves)
		if m.ObserveOnly {
			m.report(waiter, found, now)
		} else {
			m.begin(waiter, found)
			making = waiter.UID
		}
	}
	m.planned.Set(float64(planned))
	m.mu.Lock()
	defer m.mu.Unlock()
	m.making = making
}

// find plans for the first waiting pod that a gap can be made for.
func (m *Maker) find(waiting []fit.Waiter, now time.Time) (fit.Waiter, plan, bool) {
	if len(waiting) == 0 {
		return fit.Waiter{}, plan{}, false
	}
	hosts, tried := m.hosts(now), map[string][]types.UID{}
	for _, waiter := range waiting {
		request := waiter.Request
		if now.Before(m.memos[waiter.UID].restUntil) {
			continue
		}
		need := needOf(request)
		if len(tried[need]) == 0 && len(tried) == plansPerRound {
			// Those at the head have no plan, and must let the others have their turn.
			for _, uid := range slices.Concat(slices.Collect(maps.Values(tried))...) {
				noted := m.memos[uid]
				noted.restUntil = now.Add(hopelessRest)
				m.memos[uid] = noted
			}
			break
		}
		if tried[need] = append(tried[need], waiter.UID); len(tried[need]) > 1 {
			continue
		}
		// The gap replaces the room that the pod has kept elsewhere.
		seen := slices.Clone(hosts)
		for i, host := range seen {
			if host.Kept.For != nil && host.Kept.For.UID == string(waiter.UID) {
				seen[i].Kept = scheduler.Keep{}
			}
		}
		if found, ok := findGap(seen, request, func(host string) []lodger { return m.lodgers(host, seen) }); ok {
			return waiter, found, true
		}
	}
	return fit.Waiter{}, plan{}, false
}

// needOf is the same for pods that the same plan would serve. Others' rules go by a pod's labels.
func needOf(request scheduler.Request) string {
	need := fmt.Sprint(request.Resources, request.Architecture, request.Selector, request.Platform, request.Exclude)
	if pod := request.Pod; pod != nil {
		need += fmt.Sprintln(pod.Namespace, pod.Labels, pod.Priority, pod.Rules)
	}
	return need
}

// hosts counts the room of pods that are stopping or moving away as free: no move is made for what comes anyway.
func (m *Maker) hosts(now time.Time) []scheduler.Host {
	hosts := m.Ledger.Candidates()
	for i, host := range hosts {
		for _, neighbour := range host.Pods {
			uid := types.UID(neighbour.UID)
			leaving := m.Moves.Status(uid).From == host.Name
			if neighbour.Terminating {
				pod := m.Pod(uid)
				leaving = leaving || pod != nil && pod.DeletionTimestamp != nil && now.Before(pod.DeletionTimestamp.Time)
			}
			if !leaving {
				continue
			}
			if report := m.Ledger.Pod(uid, host.Name).Reports[host.Name]; ledger.HasVM(report) {
				hosts[i] = hosts[i].Without(scheduler.Request{Resources: scheduler.ResourcesOf(report.GetCharge()), Pod: neighbour})
			}
		}
	}
	return hosts
}

// lodgers lists the pods on a host that can be moved now.
func (m *Maker) lodgers(host string, hosts []scheduler.Host) (lodgers []lodger) {
	// Nothing would make a pod follow the one that it has to be near.
	anchors := scheduler.Anchors(hosts, host)
	for _, uid := range m.Ledger.PodsOn(host) {
		pod, known := m.Pod(uid), m.Ledger.Pod(uid, host)
		report := known.Reports[host]
		if pod == nil || pod.DeletionTimestamp != nil || pod.Status.Phase != corev1.PodRunning || known.Claim.Host != host || anchors[string(uid)] ||
			report.GetVmState() != hostv1.VMState_VM_STATE_RUNNING || !m.spared[uid].IsZero() || m.Moves.Status(uid).State != moves.Idle {
			continue
		}
		sleep, unreadable := placement.HibernationOf(pod)
		if request, err := m.Request(pod); err == nil && unreadable == nil && sleep.Stage == placement.Awake {
			// The pool's default size may have changed since the VM was made.
			request.Resources, request.Platform = scheduler.ResourcesOf(report.GetCharge()), known.Platform
			lodgers = append(lodgers, lodger{uid: uid, request: request})
		}
	}
	return lodgers
}

// begin keeps the room before any of it comes free.
func (m *Maker) begin(waiter fit.Waiter, found plan) {
	m.open = &gap{plan: found, waiter: waiter}
	m.Ledger.Keep(waiter.UID, found.host, waiter.Request)
	for _, step := range found.moves {
		m.Moves.Ask(step.uid, moves.Request{Cause: moves.Gap, From: found.host, To: step.to})
	}
	m.event(waiter, corev1.EventTypeNormal, "MakingGap", "Making room on %s by moving %s", found.host, m.describe(waiter, found))
}

func (m *Maker) follow(waits bool, now time.Time) {
	open, over := m.open, true
	if !waits {
		result := "needless"
		if m.Ledger.Pod(open.waiter.UID, "").Claim.Host == open.host {
			result = "made"
		}
		m.end(result)
		return
	}
	for _, step := range open.moves {
		switch status := m.Moves.Status(step.uid); status.State {
		case moves.Idle:
		case moves.Queued, moves.Moving:
			if status.Stalled {
				m.fail(now, "the host does not answer")
				return
			}
			over = false
		case moves.NoTarget:
			m.fail(now, "the room on "+step.to+" has been taken")
			return
		default:
			// One that is being deleted frees its room anyway, within startWait or in time for the next plan.
			if pod := m.Pod(step.uid); pod == nil || pod.DeletionTimestamp != nil {
				continue
			}
			m.spared[step.uid] = now.Add(longestRest)
			m.fail(now, "a pod could not be moved to "+step.to)
			return
		}
	}
	if over && open.movedAt.IsZero() {
		open.movedAt = now
	}
	if over && now.Sub(open.movedAt) > startWait {
		m.fail(now, "the pod does not fit there after the moves")
		return
	}
	// Against a starving pod's keep, which may have displaced it.
	m.Ledger.Keep(open.waiter.UID, open.host, open.waiter.Request)
}

func (m *Maker) fail(now time.Time, why string) {
	waiter := m.open.waiter
	noted := m.memos[waiter.UID]
	rest := min(firstRest<<min(noted.failures, 10), longestRest)
	m.memos[waiter.UID] = memo{failures: noted.failures + 1, restUntil: now.Add(rest)}
	m.event(waiter, corev1.EventTypeWarning, "GapFailed", "No room was made on %s, since %s. Another plan is made in %s", m.open.host, why, rest)
	m.end("failed")
}

func (m *Maker) end(result string) {
	for _, step := range m.open.moves {
		m.Moves.Withdraw(step.uid, moves.Gap)
	}
	m.Ledger.Unkeep(m.open.waiter.UID)
	m.outcomes.WithLabelValues(result).Inc()
	m.open = nil
}

func (m *Maker) report(waiter fit.Waiter, found plan, now time.Time) {
	text := fmt.Sprintf("room would be made on %s by moving %s", found.host, m.describe(waiter, found))
	if last := m.memos[waiter.UID]; last.reported != text || now.Sub(last.reportedAt) >= reportInterval {
		m.memos[waiter.UID] = memo{reported: text, reportedAt: now}
		m.outcomes.WithLabelValues("observed").Inc()
		m.event(waiter, corev1.EventTypeNormal, "WouldMakeGap", "The pool only observes. Otherwise %s", text)
	}
}

// describe names only pods of the waiter's own namespace, whose users will read it.
func (m *Maker) describe(waiter fit.Waiter, found plan) string {
	var steps []string
	own := m.Pod(waiter.UID)
	for _, step := range found.moves {
		name := "another namespace's pod"
		if pod := m.Pod(step.uid); pod != nil && own != nil && pod.Namespace == own.Namespace {
			name = pod.Name
		}
		steps = append(steps, name+" to "+step.to)
	}
	return strings.Join(steps, ", ")
}

func (m *Maker) event(waiter fit.Waiter, kind, reason, format string, args ...any) {
	if pod := m.Pod(waiter.UID); pod != nil {
		m.Recorder.Eventf(pod, kind, reason, format, args...)
	}
}
