package keeper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/vmpool/vmpool/internal/enrol"
	"github.com/vmpool/vmpool/internal/host/keeper/tether"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/process"
)

const (
	pollInterval = 250 * time.Millisecond
	// A keeper is frozen after this many questions in a row have gone unanswered. Counting them, not
	// time, keeps a hostd that was itself frozen from blaming its keeper.
	maxUnanswered = 3
	// launchRetry follows a start that failed, or a keeper that lived no longer than this.
	launchRetry = 500 * time.Millisecond
)

var errPaused = errors.New("the host's lease has run out, so its VMs are paused")

// Config is the settings of a Supervisor.
type Config struct {
	Site
	// Address is where the keeper listens.
	Address netip.AddrPort
	// SetPaused hears whether the VMs are paused, at least at each change. It must not block.
	SetPaused  func(bool)
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Supervisor is hostd's side of the keeper. It sees to it that one of this build runs.
type Supervisor struct {
	Config
	dir     layout
	mark    uint32
	bootID  string
	orders  orders
	wake    chan struct{}
	removed atomic.Bool
	pauses  prometheus.Counter
	starts  *prometheus.CounterVec

	// Only Run's goroutine uses these.
	followed *process.Process
	// replace is why a keeper is to be started. It holds until one has been.
	replace    string
	unanswered int
	notBefore  time.Time
	// disturbed says that hostd, or a keeper that failed to take over, may have stopped the VMs.
	disturbed bool

	mu   sync.Mutex
	last answer
	// failure is why there is no keeper, once a start has failed.
	failure error
}

// Why a keeper was started, as the label of vmpool_host_keeper_starts_total.
const (
	causeAbsent  = "absent"
	causeFrozen  = "frozen"
	causeChanged = "changed"
)

// NewSupervisor finds out whether the VMs are paused. The caller holds the state directory.
func NewSupervisor(config Config) (*Supervisor, error) {
	s := &Supervisor{Config: config, orders: orders{Address: config.Address}, wake: make(chan struct{}, 1)}
	var errs [4]error
	s.StateDir, errs[0] = filepath.Abs(config.StateDir)
	s.mark, errs[1] = confine.Mark(config.StateDir)
	s.bootID, errs[2] = process.BootID()
	s.orders.Build, errs[3] = ownBuild()
	if err := errors.Join(errs[:]...); err != nil {
		return nil, fmt.Errorf("prepare the keeper: %w", err)
	}
	s.dir = layoutOf(s.StateDir)
	s.register()
	if a, err := s.dir.ask(question{}); err == nil {
		s.publish(a, nil)
	} else {
		s.publish(s.infer(Running(s.StateDir)), nil)
	}
	return s, nil
}

func (s *Supervisor) register() {
	factory := promauto.With(s.Registerer)
	gauge := func(name, help string, read func(answer) float64) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return read(s.latest()) })
	}
	one := map[bool]float64{true: 1}
	gauge("vmpool_host_keeper_up", "1 while the keeper answers hostd.", func(a answer) float64 { return one[a.Process.PID != 0] })
	gauge("vmpool_host_lease_fenced", "1 while the host's lease can run out.", func(a answer) float64 { return one[a.Fenced] })
	gauge("vmpool_host_lease_paused", "1 while the VMs are paused for want of a lease.", func(a answer) float64 { return one[a.Paused] })
	gauge("vmpool_host_lease_remaining_seconds", "How long a fenced host's lease still lasts.", func(a answer) float64 { return a.Left.Seconds() })
	s.pauses = factory.NewCounter(prometheus.CounterOpts{Name: "vmpool_host_lease_pauses_total", Help: "Times that hostd found the VMs paused for want of a lease."})
	s.starts = factory.NewCounterVec(prometheus.CounterOpts{
		Name: "vmpool_host_keeper_starts_total",
		Help: "Keepers that hostd has started, by what was wrong with the last: absent, frozen or changed.",
	}, []string{"cause"})
}

// Mark is the group that the keeper knows its VMs by.
func (s *Supervisor) Mark() uint32 { return s.mark }

// SetRemoved says whether the pool has removed this host, whose keeper then goes with its last VM.
func (s *Supervisor) SetRemoved(removed bool) {
	if s.removed.Swap(removed) != removed {
		raise(s.wake)
	}
}

// Joined says that the host has credentials, and so needs a keeper now.
func (s *Supervisor) Joined() { raise(s.wake) }

// Err says why the host should take no pod, or is nil.
func (s *Supervisor) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.failure != nil:
		return s.failure
	case s.last.Problem != "":
		return errors.New(s.last.Problem)
	case s.last.Paused:
		return errPaused
	}
	return nil
}

// Admit returns once a new VM's process is in the keeper's hold, and the lease lets it run.
func (s *Supervisor) Admit(ctx context.Context, pid int) error {
	for {
		a, err := s.dir.ask(question{Admit: pid})
		switch {
		case err == nil && a.Refusal != "":
			return fmt.Errorf("the keeper cannot hold the VM: %s", a.Refusal)
		case err == nil && !a.Paused:
			return nil
		case err != nil && !s.infer(false).Fenced:
			// A keeper looks for VMs after it has stored terms that fence them.
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for the host's lease: %w", ctx.Err())
		case <-time.After(pollInterval / 2):
		}
	}
}

// Run looks after the keeper until ctx ends, and leaves it running.
func (s *Supervisor) Run(ctx context.Context) {
	defer s.follow(process.ID{})
	for {
		s.step(ctx)
		var died <-chan struct{}
		if s.followed != nil {
			died = s.followed.Done()
		}
		wait := pollInterval
		if s.unanswered > 0 && s.replace == "" {
			wait /= 10
		}
		select {
		case <-ctx.Done():
			s.dismiss(context.WithoutCancel(ctx))
			return
		case <-died:
			s.follow(process.ID{})
		case <-s.wake:
		case <-time.After(wait):
		}
	}
}

// dismiss removes the keeper of a host that has left its pool and has no VM, and reports whether
// the host is such a one.
func (s *Supervisor) dismiss(ctx context.Context) bool {
	if !s.removed.Load() {
		return false
	}
	vms, keepers, err := tether.Marked(s.mark)
	if err != nil || len(vms) > 0 {
		return false
	}
	if len(keepers) > 0 {
		s.Logger.Info("ending the keeper, since the host has left its pool")
		if err := Remove(ctx, s.Site); err != nil {
			s.Logger.Error("cannot remove the keeper", "error", err)
		}
		s.publish(s.infer(false), nil)
	}
	return true
}

func (s *Supervisor) step(ctx context.Context) {
	if _, err := os.Stat(string(s.dir)); err != nil && !enrol.Joined(s.StateDir) || s.latest().VMs == 0 && s.dismiss(ctx) {
		return
	}
	a, err := s.dir.ask(question{Recheck: s.disturbed})
	if err == nil {
		s.unanswered, s.disturbed = 0, false
		s.follow(a.Process)
		s.publish(a, nil)
		if a.Orders != s.orders && s.replace == "" {
			s.replace = causeChanged
		}
	} else {
		s.unanswered++
		running := Running(s.StateDir)
		if s.unanswered == 1 {
			// The long wait after a failed replacement is for as long as the old keeper works.
			s.notBefore = slices.MinFunc([]time.Time{s.notBefore, time.Now().Add(launchRetry)}, time.Time.Compare)
		}
		if !running {
			s.replace = causeAbsent
		} else if s.unanswered >= maxUnanswered && s.replace == "" {
			s.replace = causeFrozen
		}
		s.standIn(running)
	}
	if s.replace != "" && !time.Now().Before(s.notBefore) {
		s.start(ctx, err == nil)
	}
}

// standIn does the part of a keeper that does not answer. The kernel should have done it already.
func (s *Supervisor) standIn(running bool) {
	a := s.infer(running)
	s.mu.Lock()
	failure := s.failure
	s.mu.Unlock()
	s.publish(a, failure)
	// The keeper that is about to be started continues them.
	if a.Paused && s.replace != "" {
		s.disturbed = true
		if err := tether.StopAll(s.mark); err != nil {
			s.Logger.Error("cannot pause the VMs", "error", err)
		}
	}
}

// start replaces the keeper. answering says that the old one works.
func (s *Supervisor) start(ctx context.Context, answering bool) {
	a, err := s.launch(ctx)
	s.notBefore, s.disturbed = time.Now().Add(launchRetry), err != nil
	switch {
	case ctx.Err() != nil:
	case err == nil:
		s.Logger.Info("started a keeper", "cause", s.replace, "pid", a.Process.PID)
		s.starts.WithLabelValues(s.replace).Inc()
		s.replace, s.unanswered = "", 0
		s.follow(a.Process)
		s.publish(a, nil)
	case answering:
		// After a rollback the old one may be the only one that can read the record.
		s.Logger.Error("cannot replace the keeper, so the old one goes on", "error", err)
		s.notBefore = time.Now().Add(time.Minute)
	default:
		err = fmt.Errorf("the keeper cannot be started: %w", err)
		if last := s.Err(); last == nil || last.Error() != err.Error() {
			s.Logger.Error(err.Error())
		}
		s.publish(s.latest(), err)
	}
}

// infer reads from the record what a keeper that does not answer has left the VMs as.
func (s *Supervisor) infer(running bool) answer {
	_, r, err := load(s.dir, s.bootID)
	if err != nil {
		return answer{Fenced: true, Paused: true}
	}
	a, now := answer{Fenced: r.fenced()}, tether.Now()
	if a.Paused = a.Fenced && (r.out(now) || !running || s.latest().Paused); a.Fenced && !a.Paused {
		a.Left = r.Deadline.SinceBoot - now
	}
	return a
}

func (s *Supervisor) latest() answer {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.last
}

func (s *Supervisor) publish(a answer, failure error) {
	s.mu.Lock()
	was := s.last
	s.last, s.failure = a, failure
	s.mu.Unlock()
	s.SetPaused(a.Paused)
	if a.Paused && !was.Paused {
		s.pauses.Inc()
		s.Logger.Warn("the VMs are paused until the host has a lease and a keeper", "keeper", a.Process.PID)
	} else if was.Paused && !a.Paused {
		s.Logger.Info("the host has its lease again, and the VMs run")
	}
	if a.Problem != "" && a.Problem != was.Problem {
		s.Logger.Error(a.Problem)
	}
}

// follow lets Run hear at once of the end of this keeper. The zero ID is none.
func (s *Supervisor) follow(id process.ID) {
	if s.followed != nil && s.followed.ID != id {
		s.followed.Release()
		s.followed = nil
	}
	if s.followed == nil && id.PID != 0 {
		s.followed, _ = process.Find(id)
	}
}
