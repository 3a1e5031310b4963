package worker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/volumes"
)

// errNotRestored says that none of the pod's processes has run here, so its snapshot still stands.
var errNotRestored = errors.New("the snapshot could not be restored")

func (w *Worker) toBeRestored() bool { return w.Desired().Restore != nil && !w.progress.Restored }

// restore starts the pod from its snapshot. It returns errEnded, ctx's error or errNotRestored.
func (w *Worker) restore(ctx context.Context) (*supervisor, error) {
	began := time.Now()
	var pod loaded
	vm, err := w.launch(ctx, func(*podv1.Pod) {}, func(ctx context.Context) (vm VM, err error) {
		step := w.trace.Step("restore VM")
		defer func() { step.End(err) }()
		err = w.env.Snapshots.Use(ctx, w.Desired().Restore.Manifest, w.restoreSource, func(contents *snapshots.Contents) (err error) {
			if pod, err = w.load(ctx, contents); err != nil {
				return err
			}
			if err := w.prepareVolumes(ctx, volumes.Wake); err != nil {
				return err
			}
			vm, err = w.withTap(func(tap *os.File) (VM, error) {
				return w.env.Machines.Restore(ctx, w.uid, w.pod().Machine, tap, pod.vm)
			})
			return err
		})
		return vm, err
	})
	if err == nil {
		s := newSupervisor(w, vm, time.Time{})
		if err = s.awaken(ctx, pod); err == nil {
			took := time.Since(began)
			w.env.Metrics.restoreSeconds.Observe(took.Seconds())
			w.logger.Info("VM restored", "manifest", pod.vm.Manifest, "fork", pod.vm.Fork, "took", took.Round(time.Millisecond))
			w.inform("Restored", "", "Restored the VM from a snapshot of pod %s in %v", pod.origin, took.Round(time.Millisecond))
			return s, nil
		}
		vm.Detach()
	}
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case errors.Is(err, errEnded), errors.Is(err, errNotRestored):
		return nil, err
	default:
		return nil, fmt.Errorf("%w: %w", errNotRestored, err)
	}
}

// restoreSource returns the leader's newest word on where the snapshot is.
func (w *Worker) restoreSource() *snapshotv1.Source {
	restore := w.Desired().Restore
	if restore.Source != nil {
		return restore.Source
	}
	return &snapshotv1.Source{Subject: &snapshotv1.Subject{Kind: &snapshotv1.Subject_Manifest{Manifest: restore.Manifest}}}
}

// awaken lets a restored VM's kernel run, and thaws its pod once the guest has shown that it works.
// After an error the pod has not run, unless ctx has ended.
func (s *supervisor) awaken(ctx context.Context, pod loaded) error {
	// The leader records the release while the guest is greeted.
	s.setUnthawed(true)
	defer s.setUnthawed(false)
	guest, err := s.link.connect(ctx)
	if err != nil {
		s.logger.Warn("last output of the VM", "console", s.vm.ConsoleTail())
		return fmt.Errorf("its guest does not answer: %w", err)
	}
	if !s.link.frozen {
		return errors.New("its pod is not frozen")
	}
	if err := s.awaitRelease(ctx); err != nil {
		return err
	}
	if err := s.beginVolumes(); err != nil {
		return err
	}
	s.status, s.progress.Thawing = pod.status, true
	s.progress.Images, s.progress.Started, s.progress.Restored = pod.images, true, true
	s.link.inUse, s.link.neverThawed = true, true
	desired, _ := s.desiredState(ctx, s.pod())
	if err := s.save(hostv1.VMState_VM_STATE_RUNNING); err != nil {
		return fmt.Errorf("record that it runs: %w", err)
	}
	s.setPrevious(pod.vm.Manifest)
	s.note()
	s.link.want(desired)
	switch err := s.link.thaw(ctx, guest); {
	case err == nil:
		s.link.greeted, s.link.greetedWith = guest, desired
	case errors.Is(err, errNotRestored):
		return err
	}
	// After any other failure the pod may be running, and the link finds out.
	return nil
}

func (w *Worker) setUnthawed(unthawed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unthawed = unthawed; w.desired.Restore.Held {
		w.announce()
	}
}

// awaitRelease returns nil once the leader lets the pod run.
func (s *supervisor) awaitRelease(ctx context.Context) error {
	for s.Desired().Restore.Held {
		pod := s.pod()
		if mustEnd(pod, time.Now()) {
			return errEnded
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-s.vm.Done():
			return errors.New("its VMM exited")
		case <-s.wake:
		case <-alarm(deadline(pod)):
		}
	}
	return nil
}

// giveUpRestore frees the placement for good, and says why.
func (w *Worker) giveUpRestore(ctx context.Context, why error) {
	w.logger.Warn("cannot restore the VM", "error", why)
	w.env.Metrics.failedRestores.Inc()
	recorded := w.progress.Restored
	w.progress, w.status = records.Progress{}, &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}
	// Otherwise the next hostd could take the missing VM for one that crashed, and boot another.
	if recorded && w.retry(ctx, "record that the pod has not run", func() error { return w.save(hostv1.VMState_VM_STATE_STARTING) }) != nil {
		return
	}
	if w.retry(ctx, "free the VM", func() error { return errors.Join(w.free(ctx), w.logs.Remove()) }) != nil {
		return
	}
	w.mu.Lock()
	w.restoreFailure = clip.Text(why.Error(), maxEventBytes)
	w.mu.Unlock()
	if w.retry(ctx, "record the failed restore", func() error { return w.save(hostv1.VMState_VM_STATE_NOT_RESTORED) }) != nil {
		return
	}
	w.warn("FailedRestore", "", "Failed to start the VM: %v", why)
	w.publish(hostv1.VMState_VM_STATE_NOT_RESTORED)
	w.observer.Freed(w.uid)
}
