// Package supervisor runs the VM's pod: it carries out what package lifecycle decides, and answers
// hostd's questions about it. It needs no hostd to keep going.
package supervisor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guest/podclock"
	"github.com/vmpool/vmpool/internal/guest/volume"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// Supervisor is safe for concurrent use. One goroutine, the loop, makes every change to the pod.
type Supervisor struct {
	runtime *container.Runtime
	// changes are what other goroutines have seen, for the loop to record. They wait while the pod
	// is frozen, which orders don't.
	changes, orders chan func()
	clock           podclock.Clock
	wake            chan struct{}
	trees           treeCache

	// These belong to the loop.
	state       *lifecycle.State
	current     *guestv1.Sync
	setUpAgain  time.Time
	storageOnce sync.Once
	frozenAt    time.Time
	// forking is set while the pod has a fork's description, but not yet all of its identity.
	forking bool

	// Only the loop writes frozen, status and runs, so it reads them without the lock.
	mu      sync.Mutex
	desired *guestv1.Sync
	frozen  *guestv1.Frozen // nil while the pod runs
	status  *podv1.Status
	events  []*podv1.Event
	runs    map[string][]*run // by container, oldest first
	changed chan struct{}
}

// New starts a supervisor that waits for its pod.
func New(runtime *container.Runtime) *Supervisor {
	s := newIdle(runtime)
	go s.loop()
	return s
}

func newIdle(runtime *container.Runtime) *Supervisor {
	return &Supervisor{
		runtime: runtime,
		changes: make(chan func(), 16),
		orders:  make(chan func()),
		wake:    make(chan struct{}, 1),
		status:  &podv1.Status{Phase: podv1.Phase_PHASE_PENDING},
		runs:    map[string][]*run{},
		changed: make(chan struct{}),
	}
}

// Sync replaces the desired state.
func (s *Supervisor) Sync(desired *guestv1.Sync) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := validate(desired.GetPod(), s.desired.GetPod()); err != nil {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "%v", err)
	}
	s.desired = desired
	s.Wake()
	return nil
}

// Wake makes the supervisor look at the time again, after the clock has been set.
func (s *Supervisor) Wake() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func validate(pod, earlier *podv1.Pod) error {
	if len(pod.GetContainers()) == 0 {
		return errors.New("the pod has no containers")
	}
	if earlier != nil && earlier.Uid != pod.Uid {
		return fmt.Errorf("this VM belongs to pod %s, not to %s", earlier.Uid, pod.Uid)
	}
	containers, volumes := map[string]bool{}, map[string]bool{}
	for _, spec := range pod.Containers {
		if err := claimName(containers, spec.Name); err != nil {
			return fmt.Errorf("container %w", err)
		}
	}
	for _, v := range pod.Volumes {
		if err := claimName(volumes, v.Name); err != nil {
			return fmt.Errorf("volume %w", err)
		}
	}
	for _, spec := range earlier.GetContainers() {
		if !containers[spec.Name] {
			return fmt.Errorf("container %q can't be taken out of its pod", spec.Name)
		}
	}
	return nil
}

// claimName allows only DNS labels, because names become paths and mount options.
func claimName(taken map[string]bool, name string) error {
	if name == "" || len(name) > 63 || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" {
		return fmt.Errorf("name %q is not a DNS label", name)
	}
	if taken[name] {
		return fmt.Errorf("name %q is used twice", name)
	}
	taken[name] = true
	return nil
}

func (s *Supervisor) loop() {
	var alarm <-chan time.Time
	for {
		select {
		case record := <-s.changes:
			record()
		case carryOut := <-s.orders:
			carryOut()
			for s.frozen != nil {
				(<-s.orders)()
			}
		case <-s.wake:
		case <-alarm:
		}
		alarm = nil
		if until := s.reconcile(); !until.IsZero() {
			alarm = time.After(time.Until(until))
		}
	}
}

// reconcile takes steps until there is none, and returns when to look again, or zero.
func (s *Supervisor) reconcile() time.Time {
	for s.refresh() {
		now := time.Now()
		switch step := lifecycle.Next(s.current, s.state, now).(type) {
		case lifecycle.EndPod:
			s.state.Ending = &step.Ending
			if step.Event != nil {
				s.emit(step.Event)
			}
		case lifecycle.Start:
			s.start(step)
		case lifecycle.BeginStop:
			s.beginStop(step)
		case lifecycle.Signal:
			s.state.Container(step.Container.Name).Run.Stop.SignalledAt = now
			s.newest(step.Container.Name).container.Terminate()
		case lifecycle.Kill:
			s.state.Container(step.Container.Name).Run.Stop.Killed = true
			s.newest(step.Container.Name).container.Kill()
		case lifecycle.Wait:
			status := lifecycle.Report(s.current, s.state, now)
			// hostd ends the VM as soon as it hears of the pod's end.
			if status.Phase.IsTerminal() {
				if err := s.runtime.Claims.Flush(); err != nil {
					s.emit(&podv1.Event{Warning: true, Reason: "FailedUnmount", Message: "The pod's last writes may be lost: " + err.Error()})
				}
			}
			s.publish(status)
			if !s.setUpAgain.IsZero() && (step.Until.IsZero() || s.setUpAgain.Before(step.Until)) {
				return s.setUpAgain
			}
			return step.Until
		}
	}
	return time.Time{}
}

// refresh takes up the newest desired state, and reports whether there is any.
func (s *Supervisor) refresh() bool {
	s.mu.Lock()
	desired := s.desired
	s.mu.Unlock()
	if desired == nil {
		return false
	}
	if s.state == nil {
		s.state = lifecycle.NewState(desired.Previous)
	}
	if desired != s.current || !s.setUpAgain.IsZero() && !time.Now().Before(s.setUpAgain) {
		s.current = desired
		_ = s.setUp(desired.Pod) // reports its failures, and tries again
	}
	return true
}

// setUp brings the sandbox and the volumes up to date, and returns the last failure.
func (s *Supervisor) setUp(pod *podv1.Pod) (failure error) {
	s.setUpAgain = time.Time{}
	warn := func(reason, message string) {
		failure = errors.New(message)
		s.emit(&podv1.Event{Warning: true, Reason: reason, Message: message})
		if s.state.Ending == nil {
			s.setUpAgain = time.Now().Add(lifecycle.RetryInterval)
		}
	}
	usable := true
	if err := s.runtime.EnsureSandbox(pod); err != nil {
		warn("FailedCreatePodSandBox", "Failed to create pod sandbox: "+err.Error())
		usable = false
	}
	for i, v := range pod.Claims() {
		if err := s.runtime.Claims.Ensure(i, v, pod.FsGroup); err != nil {
			warn("FailedMount", fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", v.Name, err))
			usable = false
		}
	}
	for _, v := range pod.Volumes {
		if !isMounted(pod, v) || v.GetClaim() != nil {
			continue
		}
		// Only the leader knows why a volume has no content, and it reports that itself.
		if err := s.runtime.Volumes.Ensure(v, pod.FsGroup); err != nil && !errors.Is(err, volume.ErrNoContent) {
			warn("FailedMount", fmt.Sprintf("MountVolume.SetUp failed for volume %q : %v", v.Name, err))
		}
		usable = usable && s.runtime.Volumes.Usable(v)
	}
	s.state.SetUp = usable
	if lifecycle.SmallestStorageLimit(pod) > 0 {
		s.storageOnce.Do(func() { go s.enforceStorageLimits() })
	}
	return failure
}

func isMounted(pod *podv1.Pod, v *podv1.Volume) bool {
	return slices.ContainsFunc(pod.Containers, func(spec *podv1.Container) bool {
		return slices.ContainsFunc(spec.Mounts, func(mount *podv1.Mount) bool { return mount.Volume == v.Name })
	})
}
