package worker

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/failpoint"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/volumes"
)

// reception is the target's side of one transfer. Only the worker's goroutine runs it.
type reception struct {
	*Worker
	offer  *hostv1.TransferRequest_Offer
	stream hostv1.Move_TransferServer
	done   chan error

	disks []string
	vm    VM
	// These are the steps that it has come through.
	attracted, delivered, inDoubt bool
}

func (r *reception) answer(step hostv1.TransferResponse_Step) error {
	return r.stream.Send(&hostv1.TransferResponse{Step: step})
}

// run returns nil once it has the proof, and has tried to resume the VM.
func (r *reception) run(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.stream.Context(), func() { cancel(errors.New("the source has gone")) })()
	failpoint.Reach(failpoint.TargetOffered)
	source := func() *snapshotv1.Source { return r.Desired().Incoming.Source }
	return r.env.Snapshots.Use(ctx, r.offer.Manifest, source, func(contents *snapshots.Contents) (err error) {
		if r.disks != nil {
			return errors.New("what the VM runs on was damaged, and has been fetched again for the next move")
		}
		if err := checkOrigin(r.pod(), false, contents.Manifest.Origin); err != nil {
			return fmt.Errorf("the VM that is offered does not fit: %w", err)
		}
		disks, err := r.importImages(ctx, contents.Manifest, r.offer.Disks)
		if err != nil {
			return err
		}
		r.disks = append([]string{}, disks...)
		return r.receive(ctx, Restoration{Manifest: contents.Digest, Images: disks})
	})
}

func (r *reception) receive(ctx context.Context, from Restoration) error {
	if r.env.Lease.now().paused {
		return ErrPaused
	}
	if err := r.prepareVolumes(ctx, volumes.First); err != nil {
		return err
	}
	pod := r.pod()
	tap, err := r.env.Network.Standby(r.address, pod.Network.Policy)
	if err != nil {
		return fmt.Errorf("connect the VM to the network: %w", err)
	}
	defer tap.Close()
	ctx, cancel := context.WithCancel(ctx)
	var (
		vm      VM
		loadErr error
		loaded  = make(chan struct{})
	)
	go func() {
		defer close(loaded)
		select {
		case channel := <-r.arrival.channels:
			context.AfterFunc(ctx, func() { _ = channel.Close() })
			vm, loadErr = r.env.Machines.Receive(ctx, r.uid, pod.Machine, tap, from, channel)
		case <-ctx.Done():
			loadErr = ctx.Err()
		}
	}()
	defer func() {
		cancel()
		<-loaded
		r.vm = vm
	}()
	requests := r.requests(ctx)
	if err := r.answer(hostv1.TransferResponse_STEP_ACCEPTED); err != nil {
		return err
	}
	var died <-chan struct{}
	for loading := loaded; ; {
		if loading == nil && r.delivered && !r.inDoubt {
			failpoint.Reach(failpoint.TargetLoaded)
			r.inDoubt = true
			if err := r.answer(hostv1.TransferResponse_STEP_LOADED); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-r.wake:
			if verdict := r.verdict(); verdict != nil {
				return verdict
			}
		case <-loading:
			if loadErr != nil {
				return fmt.Errorf("receive the VM: %w", loadErr)
			}
			loading, died = nil, vm.Done()
		case <-died:
			return errors.New("the VMM exited")
		case request, open := <-requests:
			if !open {
				return errors.New("the source has ended the transfer")
			}
			if request.GetProof() != nil && r.inDoubt {
				r.resume(ctx, vm)
				return nil
			}
			if err := r.take(request); err != nil {
				return err
			}
		}
	}
}

// resume ends the pause. It also keeps the transfer from being cleared away in the VM's first moments.
func (r *reception) resume(ctx context.Context, vm VM) {
	failpoint.Reach(failpoint.TargetProved)
	// The source may end the transfer as soon as it has sent the proof.
	ctx = context.WithoutCancel(ctx)
	if err := r.beginVolumes(); err != nil {
		r.logger.Error("cannot resume the VM", "error", err)
		return
	}
	if err := withTimeout(ctx, vm.Resume); err != nil {
		r.logger.Error("cannot resume the VM", "error", err)
		return
	}
	// A source that does not hear this tells the outcome again.
	_ = r.answer(hostv1.TransferResponse_STEP_RUNNING)
	failpoint.Reach(failpoint.TargetResumed)
	_ = sleep(r.removal, firstMoments)
}

// requests reads the stream until it or ctx ends.
func (r *reception) requests(ctx context.Context) <-chan *hostv1.TransferRequest {
	requests := make(chan *hostv1.TransferRequest)
	go func() {
		defer close(requests)
		for request, err := r.stream.Recv(); err == nil; request, err = r.stream.Recv() {
			select {
			case requests <- request:
			case <-ctx.Done():
				return
			}
		}
	}()
	return requests
}

func (r *reception) take(request *hostv1.TransferRequest) error {
	switch prepared := r.progress.Prepared; {
	case request.GetLines() != nil && !r.attracted:
		return r.takeLines(request.GetLines())
	case request.GetPod() != nil && !prepared:
		return r.prepare(request.GetPod())
	case request.GetConnections() != nil && prepared && !r.attracted:
		if err := r.env.Network.Attract(r.address, request.GetConnections()); err != nil {
			return fmt.Errorf("take over the pod's connections: %w", err)
		}
		r.attracted = true
		return r.answer(hostv1.TransferResponse_STEP_ATTRACTED)
	case request.GetFrames() != nil && r.attracted && !r.delivered:
		r.delivered = true
		// A lost frame costs a retransmission, which is no reason to fail the move.
		if err := r.env.Network.Deliver(r.address, request.GetFrames()); err != nil {
			r.logger.Warn("cannot pass on the frames that reached the pod's last host", "error", err)
		}
		return nil
	default:
		return fmt.Errorf("the source sent %T out of turn", request.Kind)
	}
}

func (r *reception) takeLines(piece *hostv1.TransferRequest_Lines) error {
	if !hasContainer(r.pod(), piece.Container) {
		return fmt.Errorf("the source sent a log of container %.80q, which the pod does not have here", piece.Container)
	}
	run := podlog.Run{Container: piece.Container, Number: piece.Run}
	if err := errors.Join(r.logs.Prune(run), r.logs.Load(run, bytes.NewReader(piece.Lines), piece.EndOffset)); err != nil {
		return fmt.Errorf("store the pod's logs: %w", err)
	}
	return nil
}

// prepare records all that the next hostd would need to run the VM.
func (r *reception) prepare(saved *hostv1.SavedPod) error {
	if err := checkSavedPod(saved); err != nil {
		return fmt.Errorf("the VM that is offered does not fit: %w", err)
	}
	pod := r.pod()
	r.status = boundStatus(pod, r.status, saved.Status)
	r.progress.Prepared, r.progress.Images = true, loadedImages(pod, saved.Images, r.disks)
	for _, run := range keptRuns(r.status) {
		r.logs.Log(run.Run)
	}
	if err := r.save(hostv1.VMState_VM_STATE_INCOMING); err != nil {
		return fmt.Errorf("record the pod's status: %w", err)
	}
	failpoint.Reach(failpoint.TargetPrepared)
	return r.answer(hostv1.TransferResponse_STEP_PREPARED)
}
