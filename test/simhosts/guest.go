package main

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
)

// A guest starts its pod's containers once it has all their images, with the events that the real agent
// sends. They print nothing, and run until the pod is stopped.
type guest struct {
	changed chan struct{}

	mu     sync.Mutex
	status *podv1.Status
	events []*podv1.Event
}

func newGuest() *guest {
	return &guest{changed: make(chan struct{}, 1), status: &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}}
}

func (g *guest) Sync(_ context.Context, desired *guestv1.Sync) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch phase := g.status.Phase; {
	case desired.Pod.Stop != nil && phase != podv1.Phase_PHASE_SUCCEEDED:
		g.stop()
	case phase == podv1.Phase_PHASE_PENDING && len(desired.Images) == len(desired.Pod.Containers):
		g.start(desired)
	default:
		return nil
	}
	select {
	case g.changed <- struct{}{}:
	default:
	}
	return nil
}

func (g *guest) start(desired *guestv1.Sync) {
	g.status = &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING, Initialized: true}
	for _, container := range desired.Pod.Containers {
		name, image := container.Name, desired.Images[container.Name].GetDisk()
		g.status.Containers = append(g.status.Containers, &podv1.ContainerStatus{
			Name: name, Ready: true, Started: true, Image: image.GetName(), ImageId: image.GetId(),
			State: &podv1.ContainerStatus_Running{Running: &podv1.Running{StartedAt: timestamppb.Now()}},
		})
		g.events = append(g.events,
			&podv1.Event{Container: name, Reason: "Created", Message: "Created container: " + name},
			&podv1.Event{Container: name, Reason: "Started", Message: "Started container " + name})
	}
}

func (g *guest) stop() {
	stopped := &podv1.Status{Phase: podv1.Phase_PHASE_SUCCEEDED, Initialized: true}
	for _, container := range g.status.Containers {
		exit := &podv1.Terminated{Reason: "Completed", StartedAt: container.GetRunning().GetStartedAt(), FinishedAt: timestamppb.Now()}
		stopped.Containers = append(stopped.Containers, &podv1.ContainerStatus{
			Name: container.Name, Image: container.Image, ImageId: container.ImageId, State: &podv1.ContainerStatus_Terminated{Terminated: exit},
		})
	}
	g.status = stopped
}

func (g *guest) Watch(ctx context.Context, handle func(*guestv1.Update) error) error {
	for {
		g.mu.Lock()
		update := &guestv1.Update{Status: g.status, Events: g.events}
		g.events = nil
		g.mu.Unlock()
		if err := handle(update); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-g.changed:
		}
	}
}

// ReadLog ends the log at once, or the process would hold a file open for every pod.
func (*guest) ReadLog(context.Context, *guestv1.ReadLog, func(*guestv1.LogChunk) error) error {
	return nil
}

func (*guest) Hello(context.Context) (*guestv1.HelloReply, error) { return &guestv1.HelloReply{}, nil }
func (*guest) Prepare(context.Context, *guestv1.Prepare) error    { return nil }
func (*guest) Freeze(context.Context) (*guestv1.Frozen, error)    { return nil, errors.ErrUnsupported }
func (*guest) Thaw(context.Context, *guestv1.Thaw) error          { return errors.ErrUnsupported }
func (*guest) ReadUsage(context.Context) (*podv1.Usage, error)    { return &podv1.Usage{}, nil }
func (*guest) Close() error                                       { return nil }

func (*guest) Stream(context.Context, *podv1.StreamTarget) (worker.Stream, error) {
	return nil, errors.ErrUnsupported
}
