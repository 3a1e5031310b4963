package fullvm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/network"
)

// retryPause is the wait after a call to QEMU or to the network has failed.
const retryPause = time.Second

// attend takes the steps that the agent would take for a container, with the VM as that container:
// a run is a boot, its stop signal the power button, and its end the power going off.
func (v *vm) attend(last *podv1.Status) {
	v.takeOver(last)
	for {
		var alarm <-chan time.Time
		if until := v.reconcile(); !until.IsZero() {
			alarm = time.After(time.Until(until))
		}
		select {
		case <-v.attended.Done():
			return
		case <-v.wake:
		case <-alarm:
		}
	}
}

func (v *vm) takeOver(last *podv1.Status) {
	v.acting.Lock()
	defer v.acting.Unlock()
	v.state = lifecycle.TakeOver(last)
	v.state.SetUp = true
	// As after a thaw, the first probes do not count.
	if v.clock.Stop(); !v.still() {
		v.clock.Resume()
	}
	spec := v.pod().Containers[0]
	history := v.state.Container(spec.Name)
	alive, _ := history.Progress()
	if pc, err := v.booted(); alive && err == nil {
		v.console.resume(spec.Name, history.Run.Number)
		v.follow(pc, spec, history)
	} else {
		v.console.end()
	}
}

// reconcile takes steps until there is none, and returns when to look again, or zero.
func (v *vm) reconcile() time.Time {
	v.acting.Lock()
	defer v.acting.Unlock()
	for !v.still() && v.attended.Err() == nil {
		desired, now := v.withOwnImage(), time.Now()
		switch step := v.unlessSending(lifecycle.Next(desired, v.state, now)).(type) {
		case lifecycle.EndPod:
			if v.state.Ending = &step.Ending; step.Event != nil {
				v.feed.emit(step.Event)
			}
		case lifecycle.Start:
			v.start(desired.Pod, step)
		case lifecycle.BeginStop:
			step.Stop.InPreStop = false
			v.run.history.Run.Stop = &step.Stop
			v.run.stopping.Store(true)
			v.feed.emit(&podv1.Event{Container: step.Container.Name, Reason: "Killing", Message: step.Message})
		case lifecycle.Signal:
			v.run.history.Run.Stop.SignalledAt = now
			v.keepPressing(v.run)
		case lifecycle.Kill:
			if err := v.cutPower(v.run); err != nil {
				v.complain("cannot cut a VM's power", err)
				return now.Add(retryPause)
			}
		case lifecycle.Wait:
			v.feed.publish(desired.Pod, lifecycle.Report(desired, v.state, now))
			return step.Until
		}
	}
	return time.Time{}
}

// unlessSending puts off a step that would switch the power of a VM in mid-move.
func (v *vm) unlessSending(step lifecycle.Step) lifecycle.Step {
	switch step.(type) {
	case lifecycle.Start, lifecycle.Kill:
		if v.sending.Load() {
			return lifecycle.Wait{}
		}
	}
	return step
}

// withOwnImage returns the desired state with the image that the VM's disk is an overlay of, whatever
// the pod names by now.
func (v *vm) withOwnImage() *guestv1.Sync {
	v.mu.Lock()
	desired := v.desired
	v.mu.Unlock()
	own, err := v.readNotes()
	spec := desired.Pod.Containers[0]
	if run := v.state.Container(spec.Name).Run; run != nil {
		run.Reference = spec.Image.Reference
	}
	if err != nil || desired.Images[spec.Name].GetDisk() == nil && v.lacksPC() {
		return desired
	}
	if reference := spec.Image.Reference; reference != own.Reference && reference != v.unusedImage {
		v.unusedImage = reference
		v.warn(spec, "ImageNotChanged", fmt.Sprintf("The VM keeps its disk, which is based on %s. Only a new pod boots another image", own.Reference))
	}
	images := map[string]*guestv1.ContainerImage{}
	maps.Copy(images, desired.Images)
	images[spec.Name] = &guestv1.ContainerImage{Reference: spec.Image.Reference, Outcome: &guestv1.ContainerImage_Disk{Disk: &guestv1.ImageDisk{
		Disk: desired.Images[spec.Name].GetDisk().GetDisk(), Name: own.Name, Id: own.ID,
	}}}
	return &guestv1.Sync{Pod: desired.Pod, Images: images}
}

func (v *vm) lacksPC() bool {
	_, err := v.booted()
	return err != nil
}

func (v *vm) start(pod *podv1.Pod, step lifecycle.Start) {
	spec, history := step.Container, v.state.Container(step.Container.Name)
	pc, err := v.ensurePC(pod, step)
	if err == nil {
		v.console.begin(spec.Name, nextNumber(history))
		if err = pc.PowerUp(v.attended); err != nil {
			v.console.end()
		}
	}
	if err != nil {
		history.Refusal = &podv1.Waiting{Reason: lifecycle.ReasonCreateError, Message: err.Error()}
		history.RetryAt = time.Now().Add(lifecycle.RetryInterval)
		return
	}
	history.Begin(&lifecycle.Run{Reference: spec.Image.Reference, Image: step.Image.Name, ImageID: step.Image.Id, StartedAt: time.Now()})
	if spec.StartupProbe == nil {
		history.MarkStarted()
	}
	v.host.boots.Inc()
	v.feed.emit(&podv1.Event{Container: spec.Name, Reason: "Started", Message: "Powered on the VM of container " + spec.Name})
	v.follow(pc, spec, history)
}

func nextNumber(history *lifecycle.Container) uint32 {
	if history.Run == nil {
		return 0
	}
	return history.Run.Number + 1
}

func (v *vm) serveNetwork() {
	config := func() network.GuestConfig {
		described := v.pod().Network
		config := network.GuestConfig{Hostname: described.Hostname, Searches: described.Resolver.GetSearches()}
		for _, text := range described.Resolver.GetNameservers() {
			if server, err := netip.ParseAddr(text); err == nil {
				config.Nameservers = append(config.Nameservers, server)
			}
		}
		return config
	}
	for {
		err := v.host.network.ServeGuest(v.attended, v.address(), config, v.host.dhcpReplies.Inc)
		// The tap also goes with its QEMU, and then the VM is given up during this pause.
		if !ctxtime.Sleep(v.attended, retryPause) {
			return
		}
		v.complain("cannot answer a VM's DHCP", err)
	}
}

func (v *vm) warn(spec *podv1.Container, reason, message string) {
	v.feed.emit(&podv1.Event{Warning: true, Container: spec.Name, Reason: reason, Message: message})
}

func (v *vm) complain(what string, err error) {
	if !errors.Is(err, context.Canceled) {
		v.host.logger.Warn(what, "uid", v.pod().Uid, "error", err)
	}
}
