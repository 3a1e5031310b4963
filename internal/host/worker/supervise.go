package worker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/resolvconf"
)

const (
	// stopMargin is what a guest gets, past the grace period, to kill its containers and say so.
	stopMargin = 10 * time.Second
	// flushMargin is what it gets on top to flush its volumes. The leader waits a minute in all.
	flushMargin = 40 * time.Second
	// drainTimeout is how long the report of an exit waits for the run's log.
	drainTimeout  = 30 * time.Second
	attachTimeout = 30 * time.Second
	retryInterval = 5 * time.Second
	// saveGrace is how long a save that is cut short gets to let its pod run on.
	saveGrace = 3 * time.Second
)

// supervisor is the worker's state while it has one VM.
type supervisor struct {
	*Worker
	vm     VM
	link   *link
	drains *drains
	began  time.Time
	disks  map[string]*guestv1.Disk
	// slots is held while a disk is attached. It is nil until the VM can be moved.
	slots    gate
	resolver *podv1.Resolver
	// forGuest is the copy of described that the guest gets. A guest can wake the worker often,
	// and that must not cost a copy of every volume's files.
	described, forGuest *podv1.Pod
	// enforced is the description whose network policy is known to be in force.
	enforced *podv1.Pod
	// heldSince is when a status began to wait for logs.
	heldSince time.Time
	// pausedAt is when the keeper stopped the VM, or zero while it runs.
	pausedAt time.Time
	// lookAgain is when something that could not be done is due another try.
	lookAgain time.Time
}

// newSupervisor takes a VM that booted at bootedAt, which is zero for one reattached or restored.
func newSupervisor(w *Worker, vm VM, bootedAt time.Time) *supervisor {
	build, platform := vm.Build(), vm.Platform()
	w.mu.Lock()
	w.build, w.platform = build, platform
	w.mu.Unlock()
	return &supervisor{Worker: w, vm: vm, link: newLink(w, vm, bootedAt), began: time.Now(), disks: map[string]*guestv1.Disk{}}
}

// supervise keeps the VM in step with the pod. It returns errEnded, errNotRestored, ErrMoved,
// ctx's error, or why the VM was lost, in which case the VMM has exited.
func (s *supervisor) supervise(ctx context.Context) error {
	w, vm := s.Worker, s.vm
	// The session outlasts ctx by a moment, so that a save can still thaw the pod.
	session, cancel := context.WithCancel(context.WithoutCancel(ctx))
	s.drains = newDrains(session, w, s.link)
	s.note()
	saves := newSaver(ctx, session, w, s.link)
	s.slots = saves.slots
	w.setVM(vm, s.link, saves)
	broken := make(chan error, 1)
	var running sync.WaitGroup
	running.Go(func() { broken <- s.link.run(session) })

	err := s.loop(ctx, broken)
	if errors.Is(err, errEnded) {
		w.awaitStreams(ctx)
	}

	impatience := time.AfterFunc(saveGrace, cancel)
	saves.stop()
	impatience.Stop()
	cancel()
	running.Wait()
	s.drains.wait()
	w.setVM(nil, nil, nil)
	defer vm.Detach()
	if ctx.Err() != nil || errors.Is(err, errEnded) || errors.Is(err, errNotRestored) || w.handedOver() {
		return err
	}
	s.takeStatus()
	w.logger.Warn("last output of the VM", "console", vm.ConsoleTail())
	if killErr := w.retry(ctx, "kill the VM", vm.Kill); killErr != nil {
		return killErr
	}
	return err
}

func (w *Worker) setVM(vm VM, link *link, saves *saver) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.vm, w.link, w.saver = vm, link, saves
}

func (s *supervisor) loop(ctx context.Context, broken <-chan error) error {
	for {
		pod, now, lease := s.pod(), time.Now(), s.env.Lease.now()
		s.noticeLease(lease)
		if s.handedOver() {
			return ErrMoved
		}
		if !s.progress.Started && mustEnd(pod, now) {
			return errEnded
		}
		s.lookAgain = time.Time{}
		s.observe(now)
		if s.report(now) {
			return errEnded
		}
		var killAt time.Time
		// A pod that has ended is kept only for its logs, which have a limit of their own.
		if !s.status.Phase.IsTerminal() {
			killAt = s.killTime(s.began)
		}
		if passed(killAt, now) {
			return &failure{failureStopIgnored, errors.New("it did not stop within the grace period, and was killed")}
		}
		if !s.progress.Started {
			killAt = deadline(pod)
		}
		s.puller.reconcile(ctx, pod)
		s.enforcePolicy(pod)
		s.direct(ctx, pod)
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.vm.Done():
			return &failure{failureExit, errors.New("its VMM exited")}
		case err := <-broken:
			return err
		case <-s.wake:
		case <-lease.changed:
		case <-alarm(killAt, s.lookAgain):
		}
	}
}

func (s *supervisor) lookAgainAt(at time.Time) { s.lookAgain = earliest(s.lookAgain, at) }

// killTime is when a VM that should have stopped is killed, or zero. The guest gets at least the
// margin after since, and after the grace period was last shortened. After a pause it gets its
// whole grace period again.
func (w *Worker) killTime(since time.Time) time.Time {
	lease := w.env.Lease.now()
	if lease.paused {
		return time.Time{}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	pod := w.desired.Pod.Message
	var stopped, expired time.Time
	if pod.Stop != nil {
		stopped = latest(w.stopSeen, lease.since).Add(pod.Stop.GracePeriod.AsDuration())
	}
	if pod.Deadline != nil {
		expired = latest(deadline(pod), w.deadlineChanged, lease.since).Add(pod.GracePeriod.AsDuration())
	}
	due := earliest(stopped, expired)
	if due.IsZero() {
		return due
	}
	margin := stopMargin
	if len(pod.Claims()) > 0 {
		margin += flushMargin
	}
	return latest(due, since, w.stopShortened).Add(margin)
}

// observe takes the guest's newest status, as often as the rate limit allows.
func (s *supervisor) observe(now time.Time) {
	if !s.link.hasStatus() {
		return
	}
	if s.statusLimit.TokensAt(now) < 1 {
		s.lookAgainAt(now.Add(time.Second / statusesPerSecond))
		return
	}
	if s.takeStatus() {
		s.statusLimit.AllowN(now, 1)
		// Stored before its logs are, so that no later VM reuses the number of a run.
		s.saveOrLog()
	}
}

func (s *supervisor) takeStatus() (changed bool) {
	claimed := s.link.takeStatus()
	if claimed == nil || s.status.Phase.IsTerminal() {
		return false
	}
	status := boundStatus(s.pod(), s.status, claimed)
	changed = s.progress.Crashed || s.progress.Thawing || !proto.Equal(status, s.status)
	s.status, s.progress.Crashed, s.progress.Thawing = status, false, false
	return changed
}

// report publishes the status once the logs of the runs that it shows as ended are stored. It
// returns whether the pod has ended.
func (s *supervisor) report(now time.Time) (ended bool) {
	if !s.progress.Crashed && !s.drains.follow(keptRuns(s.status)) {
		if s.heldSince.IsZero() {
			s.heldSince = now
		}
		if giveUp := s.heldSince.Add(drainTimeout); now.Before(giveUp) {
			s.lookAgainAt(giveUp)
			return false
		} else if !s.pausedAt.IsZero() {
			return false
		}
	} else {
		s.heldSince = time.Time{}
	}
	if s.status.Phase.IsTerminal() {
		if !s.heldSince.IsZero() {
			s.warn("LogsIncomplete", "", "The pod has ended, and its guest has not delivered the rest of its logs in %s", drainTimeout)
		}
		return true
	}
	if !s.progress.Thawing && (s.progress.Started || s.link.wasUp()) {
		s.publish(hostv1.VMState_VM_STATE_RUNNING)
	}
	return false
}

func (s *supervisor) enforcePolicy(pod *podv1.Pod) {
	if s.enforced != nil && proto.Equal(s.enforced.Network.Policy, pod.Network.Policy) {
		return
	}
	if err := s.env.Network.SetPolicy(s.address, pod.Network.Policy); err != nil {
		s.enforced = nil
		s.lookAgainAt(time.Now().Add(retryInterval))
		if s.eventLimit.Allow() {
			s.warn("FailedNetworkPolicy", "", "Cannot apply the pod's network policy: %v", err)
		}
		return
	}
	s.enforced = pod
}

// desiredState returns the guest's whole desired state, and whether it lets any container run.
func (s *supervisor) desiredState(ctx context.Context, pod *podv1.Pod) (desired *guestv1.Sync, runnable bool) {
	if s.described != pod {
		s.described, s.forGuest = pod, s.podForGuest(pod)
	}
	desired = &guestv1.Sync{Pod: s.forGuest, Images: map[string]*guestv1.ContainerImage{}}
	if s.progress.Crashed {
		desired.Previous = s.status
	}
	for _, container := range pod.Containers {
		if image := s.imageFor(ctx, pod, container); image != nil {
			desired.Images[container.Name] = image
			runnable = runnable || image.GetDisk() != nil
		}
	}
	return desired, runnable
}

// direct gives the link the desired state.
func (s *supervisor) direct(ctx context.Context, pod *podv1.Pod) {
	desired, runnable := s.desiredState(ctx, pod)
	// Until a guest can have run something, its VM may be replaced whatever the restart policy.
	starting := runnable && !s.progress.Started
	if starting && !s.link.wasUp() {
		return
	}
	if starting || s.unsaved {
		s.progress.Started = s.progress.Started || starting
		if s.saveOrLog(); s.unsaved {
			s.lookAgainAt(time.Now().Add(retryInterval))
			if starting {
				s.progress.Started = false
				return
			}
		}
	}
	s.note()
	s.link.want(desired)
}

// note tells saves all that the guest may come to know. It must come before the guest is told.
func (s *supervisor) note() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.known = known{started: s.progress.Started, borrowed: s.progress.Crashed || s.progress.Thawing, status: s.status, images: maps.Clone(s.progress.Images)}
}

// podForGuest leaves out what only the host may know, and fills in the host's DNS settings.
func (s *supervisor) podForGuest(pod *podv1.Pod) *podv1.Pod {
	pod = proto.CloneOf(pod)
	pod.Network.Policy = nil
	for _, container := range pod.Containers {
		container.Image.Credentials = nil
	}
	if !resolvconf.NeedsHost(pod.Network.Resolver) {
		return pod
	}
	if s.resolver == nil {
		var err error
		if s.resolver, err = s.env.Resolver(); err != nil {
			s.resolver = &podv1.Resolver{}
			s.warn("DNSConfigForming", "", "Cannot read the host's DNS settings: %v", err)
		}
	}
	pod.Network.Resolver = resolvconf.Merge(s.resolver, pod.Network.Resolver)
	return pod
}

// imageFor returns nil while the container's first pull is under way, or a move holds it up.
func (s *supervisor) imageFor(ctx context.Context, pod *podv1.Pod, container *podv1.Container) *guestv1.ContainerImage {
	answer := &guestv1.ContainerImage{Reference: container.Image.Reference}
	if waiting := s.puller.waiting(container.Name); waiting != nil {
		answer.Outcome = &guestv1.ContainerImage_Waiting{Waiting: waiting}
		return answer
	}
	image, pulled := s.progress.Images[container.Name]
	if !pulled || image.Reference != answer.Reference {
		return nil
	}
	disk, err := s.attach(ctx, image.DiskPath, image.Filesystem)
	if errors.Is(err, errMoving) {
		return nil
	}
	if err != nil {
		if errors.Is(err, fs.ErrNotExist) {
			delete(s.progress.Images, container.Name)
		}
		s.lookAgainAt(time.Now().Add(retryInterval))
		answer.Outcome = &guestv1.ContainerImage_Waiting{Waiting: &podv1.Waiting{
			Reason:  "CreateContainerError",
			Message: clip.Text(fmt.Sprintf("cannot attach the image to the VM: %v", err), maxMessageBytes),
		}}
		return answer
	}
	answer.Outcome = &guestv1.ContainerImage_Disk{Disk: &guestv1.ImageDisk{Disk: disk, Name: image.Name, Id: image.ID, Config: image.Config.Message}}
	if pullsEveryRun(container) && !isDone(pod, container, containerStatus(s.status, container.Name)) {
		answer.LastRun = &image.Run
	}
	return answer
}

func (s *supervisor) attach(ctx context.Context, path, filesystem string) (*guestv1.Disk, error) {
	if disk, attached := s.disks[path]; attached {
		return disk, nil
	}
	if s.slots != nil {
		if !s.slots.tryEnter() {
			return nil, errMoving
		}
		defer s.slots.leave()
	}
	ctx, cancel := context.WithTimeout(ctx, attachTimeout)
	defer cancel()
	step := s.trace.Step("attach image")
	disk, err := s.vm.AttachDisk(ctx, path, filesystem)
	step.End(err)
	if err == nil {
		s.disks[path] = disk
	}
	return disk, err
}
