package worker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/tracing"
)

const (
	// The kubelet's back-off between pulls.
	firstPullDelay = 10 * time.Second
	maxPullDelay   = 5 * time.Minute
	// pullErrorShown is how long ErrImagePull shows before it turns into ImagePullBackOff.
	pullErrorShown = 5 * time.Second
)

// puller gets the images of a pod's containers, with the kubelet's reasons and events.
type puller struct {
	worker *Worker
	// active is by container name. Only the worker's goroutine uses it.
	active  map[string]*pull
	running sync.WaitGroup
	turns   *turns
	// pod is the last that was reconciled.
	pod *podv1.Pod
}

// pull is the attempts to get one container's image.
type pull struct {
	image  *podv1.Image
	cancel context.CancelFunc

	mu      sync.Mutex
	waiting *podv1.Waiting
	result  *records.Image
}

func pullsEveryRun(container *podv1.Container) bool {
	return container.Image.PullPolicy == podv1.PullPolicy_PULL_POLICY_ALWAYS
}

// reconcile moves finished pulls into the worker's progress, and starts those that are needed.
func (p *puller) reconcile(ctx context.Context, pod *podv1.Pod) {
	w := p.worker
	p.pod = pod
	p.turns.advance(pod, w.status)
	for _, container := range pod.Containers {
		name := container.Name
		if result := p.active[name].outcome(); result != nil {
			w.progress.Images[name], w.unsaved = *result, true
			p.drop(name)
		}
		status := containerStatus(w.status, name)
		image, pulled := w.progress.Images[name]
		restarting := status.GetRunning() == nil && !isDone(pod, container, status)
		needed := !pulled || image.Reference != container.Image.Reference ||
			pullsEveryRun(container) && restarting && nextRun(status) > image.Run
		if !needed || pod.Stop != nil {
			p.drop(name)
		} else if current := p.active[name]; current == nil || !proto.Equal(current.image, container.Image) {
			p.drop(name)
			p.start(ctx, container, nextRun(status))
		}
	}
}

func (p *puller) drop(container string) {
	if current := p.active[container]; current != nil {
		current.cancel()
		delete(p.active, container)
	}
}

// stop returns once no pull can pin another image.
func (p *puller) stop() {
	for container := range p.active {
		p.drop(container)
	}
	p.running.Wait()
	p.turns.advance(p.pod, p.worker.status)
}

// waiting returns why a container's pull is failing, or nil.
func (p *puller) waiting(container string) *podv1.Waiting {
	current := p.active[container]
	if current == nil {
		return nil
	}
	current.mu.Lock()
	defer current.mu.Unlock()
	return current.waiting
}

func (p *pull) outcome() *records.Image {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.result
}

func (p *puller) start(ctx context.Context, container *podv1.Container, run uint32) {
	ctx, cancel := context.WithCancel(ctx)
	current := &pull{image: container.Image, cancel: cancel}
	p.active[container.Name] = current
	p.running.Go(func() {
		if run == 0 || p.worker.repullLimit.Wait(ctx) == nil {
			current.run(ctx, p.worker, container.Name, run)
		}
	})
}

func (p *pull) run(ctx context.Context, w *Worker, container string, run uint32) {
	reference := p.image.Reference
	wait := func(reason, message string) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.waiting = &podv1.Waiting{Reason: reason, Message: clip.Text(message, maxMessageBytes)}
		w.puller.turns.warn("Failed", container, "Error: %s", reason)
		w.wake.raise()
	}
	delay := backoff{first: firstPullDelay, limit: maxPullDelay}
	for ctx.Err() == nil {
		err := p.attempt(ctx, w, container, run)
		switch {
		case err == nil || ctx.Err() != nil:
			return
		case errors.Is(err, ErrInvalidImageName):
			message := fmt.Sprintf("Failed to apply default image tag %q: %v", reference, err)
			w.puller.turns.warn("InspectFailed", container, "%s", message)
			wait("InvalidImageName", message)
			return
		case errors.Is(err, ErrNeverPull):
			// Another pod may yet bring the image to this host.
			message := fmt.Sprintf("Container image %q is not present with pull policy of Never", reference)
			w.puller.turns.warn("ErrImageNeverPull", container, "%s", message)
			wait("ErrImageNeverPull", message)
			_ = sleep(ctx, delay.next())
		default:
			w.puller.turns.warn("Failed", container, "Failed to pull image %q: %v", reference, err)
			wait("ErrImagePull", err.Error())
			if sleep(ctx, pullErrorShown) != nil {
				return
			}
			w.puller.turns.inform("BackOff", container, "Back-off pulling image %q", reference)
			wait("ImagePullBackOff", fmt.Sprintf("Back-off pulling image %q: ErrImagePull: %v", reference, err))
			_ = sleep(ctx, delay.next()-pullErrorShown)
		}
	}
}

func (p *pull) attempt(ctx context.Context, w *Worker, container string, run uint32) error {
	reference, began, asked := p.image.Reference, time.Now(), false
	step := w.trace.Step("pull image").With(tracing.Container, container)
	pulled, err := w.env.Images.Pull(ctx, w.uid, p.image, w.Desired().Shared, func() {
		asked = true
		w.puller.turns.inform("Pulling", container, "Pulling image %q", reference)
	})
	step.End(err)
	if err != nil {
		return err
	}
	if asked {
		w.puller.turns.inform("Pulled", container, "Successfully pulled image %q in %v. Image size: %d bytes.", reference, time.Since(began).Round(time.Millisecond), pulled.SizeBytes)
	} else {
		w.puller.turns.inform("Pulled", container, "Container image %q already present on machine", reference)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.result = &records.Image{
		Reference:  reference,
		Name:       pulled.Name,
		ID:         pulled.ID,
		DiskPath:   pulled.DiskPath,
		Filesystem: pulled.Filesystem,
		Config:     records.WireOf(pulled.Config),
		Run:        run,
	}
	w.wake.raise()
	return nil
}
