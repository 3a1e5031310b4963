package worker

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/durationpb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/failpoint"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/transit"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	// acceptTimeout covers the target's fetch of large images.
	acceptTimeout = time.Hour
	// answerTimeout bounds every later wait for the target, and so what it can add to the pause.
	answerTimeout = 20 * time.Second
	// logInterval is how often new lines are sent, so that few are left for just before the pause.
	logInterval = time.Second
)

// sending is the source's side of one move.
type sending struct {
	*saver
	departure
	// cut ends the transfer, and fails the move unless it is committed.
	cut       context.CancelCauseFunc
	transfer  *transit.Transfer
	sender    Sender
	pace      rate.Sometimes
	sentBytes int64

	// mu guards the transfer and the logs until the pause.
	mu   sync.Mutex
	logs map[podlog.Run]*podlog.Copy

	// These say what there is to undo.
	begun, hasTurn bool
	diversion      Diversion
	// These are the steps of the pause.
	pausedAt, sentAt, divertedAt, loadedAt time.Time
}

// send hands the pod over, or leaves it running and says why. wanted is heeded until the commit.
func (w *Worker) send(ctx, wanted context.Context, d departure) error {
	w.mu.Lock()
	s := &sending{saver: w.saver, departure: d, logs: map[podlog.Run]*podlog.Copy{}, pace: rate.Sometimes{Interval: time.Second}}
	w.mu.Unlock()
	if s.saver == nil {
		return errNoVM
	}
	began := time.Now()
	ctx, s.cut = context.WithCancelCause(ctx)
	defer s.cut(nil)
	heedLeader := context.AfterFunc(wanted, func() { s.cut(context.Cause(wanted)) })
	heedVM := context.AfterFunc(s.ctx, func() { s.cut(errNoVM) })
	defer heedLeader()
	defer heedVM()

	release, err := s.claim(ctx)
	if err != nil {
		return err
	}
	defer release()
	target, err := w.env.DialTarget(d.to.Target)
	if err != nil {
		return err
	}
	defer target.Close()
	lease := w.env.Snapshots.Store().Begin()
	defer lease.Close()
	if err = s.offer(ctx, lease, target); err == nil {
		err = s.copy(ctx, target)
	}
	if err == nil && (!heedLeader() || !heedVM() || ctx.Err() != nil) {
		<-ctx.Done()
		err = ctx.Err()
	}
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if err == nil {
		err = s.commit()
	}
	if err != nil {
		s.undo()
		return err
	}
	s.prove(ctx)
	w.env.Metrics.moves.WithLabelValues(moveHandedOver).Inc()
	w.env.Metrics.movedBytes.Add(float64(s.sentBytes))
	w.env.Metrics.moveSeconds.Observe(time.Since(began).Seconds())
	return nil
}

// claim keeps saves and new disks away from a VM that is fit to move.
func (s *sending) claim(ctx context.Context) (release func(), err error) {
	w := s.worker
	if w.asleep() {
		return nil, ErrAsleep
	}
	if known := w.knowledge(); !known.started || known.borrowed {
		return nil, errNotStarted
	}
	// By then a VM that was reattached has had its disks looked up.
	select {
	case <-s.link.directed:
	case <-ctx.Done():
	}
	if s.busy.enter(ctx) != nil {
		return nil, context.Cause(ctx)
	}
	if w.asleep() {
		s.busy.leave()
		return nil, ErrAsleep
	}
	s.slots <- struct{}{}
	return func() {
		if s.diversion != nil {
			s.diversion.Close()
		}
		w.setOutbound(snapshot.Digest{})
		s.slots.leave()
		s.busy.leave()
		w.wake.raise()
	}, nil
}

// offer returns once the target has all that the VM runs on.
func (s *sending) offer(ctx context.Context, lease *snapshot.Lease, target *transit.Target) (err error) {
	w := s.worker
	var vm Captured
	if s.sender, vm, err = s.link.vm.Offer(ctx, lease); err != nil {
		return fmt.Errorf("store what the VM runs on: %w", err)
	}
	pod := w.pod()
	manifest := &snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_POD, Files: vm.Files, Requires: vm.Requires, Origin: &snapshotv1.Origin{
		Namespace: pod.Namespace, PodName: pod.Name, PodUid: pod.Uid, Platform: vm.Platform, Machine: pod.Machine,
	}}
	disks, err := w.exportImages(ctx, lease, manifest, s.sender.Images())
	if err != nil {
		return err
	}
	digest, err := lease.Commit(manifest)
	if err != nil {
		return err
	}
	w.setOutbound(digest)
	if s.transfer, err = target.Transfer(ctx, s.cut); err != nil {
		return err
	}
	offer := &hostv1.TransferRequest_Offer{Name: s.name, Manifest: digest.String(), Disks: disks}
	if err := s.transfer.Ask(ctx, &hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Offer_{Offer: offer}}, hostv1.TransferResponse_STEP_ACCEPTED, acceptTimeout); err != nil {
		return err
	}
	failpoint.Reach(failpoint.SourceOffered)
	return s.sendLogs()
}

// copy returns once the VM is paused here and loaded on the target, where its traffic waits.
func (s *sending) copy(ctx context.Context, target *transit.Target) error {
	w := s.worker
	w.reportMove(func(report *hostv1.MoveReport) { report.Step = hostv1.MoveReport_STEP_COPYING })
	w.inform("MoveCopying", "", "Copying the VM's memory and disk to host %s", s.to.Target.GetHost())
	channel, err := target.Channel(ctx, s.name)
	if err != nil {
		return err
	}
	s.begun = true
	group, copying := errgroup.WithContext(ctx)
	following, stopFollowing := context.WithCancel(copying)
	defer stopFollowing()
	paused := make(chan struct{})
	group.Go(func() (err error) {
		s.sentBytes, err = s.sender.Send(copying, channel, SendHooks{
			Progress: s.progress,
			BeforePause: func(ctx context.Context) error {
				stopFollowing()
				return s.beforePause(ctx)
			},
			Paused: sync.OnceFunc(func() { s.pausedAt = time.Now(); close(paused) }),
		})
		s.sentAt = time.Now()
		return err
	})
	group.Go(func() error {
		for sleep(following, logInterval) == nil {
			if err := s.sendLogs(); err != nil {
				return err
			}
		}
		select {
		case <-paused:
			return s.divert(copying)
		case <-copying.Done():
			return nil
		}
	})
	// A blocked write to the target ends only with the transfer.
	stop := context.AfterFunc(copying, func() {
		if cause := context.Cause(copying); !errors.Is(cause, context.Canceled) {
			s.cut(cause)
		}
	})
	defer stop()
	if err := group.Wait(); err != nil {
		return err
	}
	if err := s.transfer.Await(ctx, hostv1.TransferResponse_STEP_LOADED, answerTimeout); err != nil {
		return err
	}
	s.loadedAt = time.Now()
	failpoint.Reach(failpoint.SourceLoaded)
	return nil
}

func (s *sending) progress(sent, remaining int64, throttled bool) {
	w := s.worker
	last := w.departureNow().report
	if throttled && !last.Throttled {
		w.inform("MoveThrottled", "", "Slowing the pod down, since it changes its memory faster than that is copied; its pause may be longer")
	}
	update := func() {
		w.reportMove(func(report *hostv1.MoveReport) {
			report.SentBytes, report.RemainingBytes, report.Throttled = sent, remaining, report.Throttled || throttled
		})
	}
	if throttled && !last.Throttled {
		update()
	} else {
		s.pace.Do(update)
	}
}

// sendLogs sends the lines that the target lacks. What it lacks at the pause is still in the guest.
func (s *sending) sendLogs() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	copies, err := s.worker.logs.Copy()
	if err != nil {
		return fmt.Errorf("copy the pod's logs: %w", err)
	}
	defer copies.Close()
	for _, log := range copies {
		if err := s.sendLog(log); err != nil {
			return err
		}
		s.logs[log.Run] = log
	}
	return nil
}

func (s *sending) sendLog(log *podlog.Copy) error {
	unsent := log.Since(s.logs[log.Run])
	in, left := bufio.NewReaderSize(unsent, podlog.MaxChunkBytes), uint64(unsent.Size())
	for left > 0 {
		var lines []byte
		for len(lines) < podlog.MaxChunkBytes && left > 0 {
			line, err := in.ReadSlice('\n')
			if err != nil && !errors.Is(err, bufio.ErrBufferFull) && (!errors.Is(err, io.EOF) || len(line) == 0) {
				return fmt.Errorf("read the pod's logs: %w", err)
			}
			lines, left = append(lines, line...), left-uint64(len(line))
		}
		piece := &hostv1.TransferRequest_Lines{Container: log.Run.Container, Run: log.Run.Number, Lines: lines, EndOffset: log.End - min(left, log.End)}
		if err := s.transfer.Send(&hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Lines_{Lines: piece}}); err != nil {
			return err
		}
	}
	return nil
}

// beforePause does all that need not be in the pause.
func (s *sending) beforePause(ctx context.Context) error {
	w := s.worker
	failpoint.Reach(failpoint.SourceCopying)
	if err := s.link.turn.enter(ctx); err != nil {
		return err
	}
	s.hasTurn, s.link.paused = true, true
	// A write that the target does not take would block for ever.
	defer time.AfterFunc(answerTimeout, func() { s.cut(errors.New("the target does not take the pod's logs and status")) }).Stop()
	if err := s.sendLogs(); err != nil {
		return err
	}
	known := w.knowledge()
	pod := &hostv1.SavedPod{Version: savedPodVersion, Status: known.status, Images: savedImages(known.images, s.sender.Images())}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.transfer.Ask(ctx, &hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Pod{Pod: pod}}, hostv1.TransferResponse_STEP_PREPARED, answerTimeout); err != nil {
		return err
	}
	underlay, err := netip.ParseAddrPort(s.to.Target.GetAddress())
	if err == nil {
		s.diversion, err = w.env.Network.Depart(w.address, underlay.Addr())
	}
	return err
}

// divert runs beside the last copy. The connections go first, or a Service's reply would reach the
// guest untranslated, and be reset.
func (s *sending) divert(ctx context.Context) error {
	defer time.AfterFunc(answerTimeout, func() { s.cut(errors.New("the target does not take the pod's traffic")) }).Stop()
	connections, err := s.diversion.Connections()
	if err != nil {
		return fmt.Errorf("read the pod's connections: %w", err)
	}
	request := &hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Connections{Connections: connections}}
	if err := s.transfer.Ask(ctx, request, hostv1.TransferResponse_STEP_ATTRACTED, answerTimeout); err != nil {
		return err
	}
	frames, err := s.diversion.Divert()
	if err != nil {
		return fmt.Errorf("divert the pod's traffic: %w", err)
	}
	s.divertedAt = time.Now()
	failpoint.Reach(failpoint.SourceDiverted)
	return s.transfer.Send(&hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Frames{Frames: frames}})
}

// commit is the point after which the VM never runs here. The link's turn is never given back.
func (s *sending) commit() error {
	w := s.worker
	err := w.env.Records.MarkDeparture(w.uid, true)
	if err == nil {
		failpoint.Reach(failpoint.SourceCommitted)
		return nil
	}
	// The mark may have reached the disk all the same. Until it is gone the VM must stay paused.
	if w.insist(w.removal, "take back a handover", func() error { return w.env.Records.MarkDeparture(w.uid, false) }) != nil {
		s.begun, s.hasTurn = false, false
	}
	return fmt.Errorf("record the handover: %w", err)
}

// prove lets the target run. If it does not hear, it is told again.
func (s *sending) prove(ctx context.Context) {
	w, committedAt := s.worker, time.Now()
	err := s.transfer.Send(&hostv1.TransferRequest{Kind: &hostv1.TransferRequest_Proof_{Proof: &hostv1.TransferRequest_Proof{}}})
	if err == nil {
		err = s.transfer.Await(context.WithoutCancel(ctx), hostv1.TransferResponse_STEP_RUNNING, time.Second)
	}
	pause := time.Since(s.pausedAt)
	failpoint.Reach(failpoint.SourceProved)
	if err == nil {
		// The report sets off changes of routes on every host, the target included.
		_ = sleep(w.removal, firstMoments)
	}
	w.setDeparted()
	w.reportMove(func(report *hostv1.MoveReport) {
		if report.Step, report.SentBytes, report.RemainingBytes = hostv1.MoveReport_STEP_HANDED_OVER, s.sentBytes, 0; err == nil {
			report.Pause = durationpb.New(pause)
		}
	})
	if err != nil {
		w.logger.Warn("pod handed over, but its target has not said that it runs", "target", s.to.Target.GetHost(), "error", err)
		return
	}
	w.env.Metrics.movePauseSeconds.Observe(pause.Seconds())
	const grain = 100 * time.Microsecond
	into := func(at time.Time) time.Duration { return at.Sub(s.pausedAt).Round(grain) }
	w.logger.Info("pod handed over", "target", s.to.Target.GetHost(), "pause", pause.Round(grain),
		"diverted", into(s.divertedAt), "sent", into(s.sentAt), "loaded", into(s.loadedAt), "committed", into(committedAt))
}

// undo lets the pod run on here.
func (s *sending) undo() {
	w := s.worker
	s.cut(nil)
	if s.diversion != nil {
		_ = w.insist(s.session, "take back the pod's traffic", func() error { return w.env.Network.Undivert(w.address) })
	}
	if s.begun && !s.hasTurn && s.link.turn.enter(s.session) == nil {
		s.hasTurn, s.link.paused = true, true
	}
	if s.hasTurn {
		defer s.link.turn.leave()
		if w.removal.Err() == nil {
			s.link.resume(s.session)
		}
		s.link.recheck.raise()
	}
}
