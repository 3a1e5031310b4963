package fullvm

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/guest/probe"
	"github.com/vmpool/vmpool/internal/qemu"
)

// pressInterval is how often the power button is pressed, since a guest that is booting misses it.
const pressInterval = 5 * time.Second

// pingProbe has no action, and so pings.
var pingProbe = &podv1.Probe{Period: durationpb.New(2 * time.Second), Timeout: durationpb.New(2 * time.Second), FailureThreshold: 5}

// ending is how a pod's status and the metrics tell of a cause.
type ending struct {
	cause   string
	code    int32
	message string
}

var endings = map[qemu.Power]ending{
	qemu.PoweredOff: {"guest", 0, ""},
	qemu.PowerCut:   {"cut", 137, "The guest did not power off within the grace period"},
	qemu.Crashed:    {"crash", 1, "QEMU could not run the guest any further"},
}

// run is the time from a VM's powering on to its going off. A reboot does not end it.
type run struct {
	pc      PC
	spec    *podv1.Container
	history *lifecycle.Container
	alive   context.Context
	end     context.CancelFunc
	// stopping suspends the probes that can end the run.
	stopping atomic.Bool
}

// follow makes a container's newest run the VM's. It needs acting.
func (v *vm) follow(pc PC, spec *podv1.Container, history *lifecycle.Container) {
	r := &run{pc: pc, spec: spec, history: history}
	r.alive, r.end = context.WithCancel(v.attended)
	v.run = r
	v.running.Go(func() { v.awaitOff(r) })
	series := v.probes(r)
	v.running.Go(func() { series.Run(r.alive) })
}

// record changes a run's history, unless it has ended by then.
func (v *vm) record(r *run, change func()) {
	v.acting.Lock()
	defer v.acting.Unlock()
	if r.alive.Err() == nil {
		change()
		v.lookAgain()
	}
}

func (v *vm) awaitOff(r *run) {
	for {
		power, err := r.pc.AwaitOff(r.alive)
		if err == nil {
			v.console.settle(r.alive)
			v.record(r, func() { v.finish(r, power) })
			return
		}
		if !ctxtime.Sleep(r.alive, retryPause) {
			return
		}
		v.complain("cannot watch a VM's power", err)
	}
}

// finish needs acting.
func (v *vm) finish(r *run, power qemu.Power) {
	how := endings[power]
	r.end()
	r.history.Finish(how.code, "", how.message, time.Now())
	v.run = nil
	v.console.end()
	v.host.powerOffs.WithLabelValues(how.cause).Inc()
	if power == qemu.PoweredOff {
		v.feed.emit(&podv1.Event{Container: r.spec.Name, Reason: "PoweredOff", Message: "The guest has powered off"})
	}
}

// cutPower needs acting.
func (v *vm) cutPower(r *run) error {
	err := r.pc.CutPower(v.attended)
	if err == nil {
		v.console.settle(v.attended)
		v.finish(r, qemu.PowerCut)
	}
	return err
}

func (v *vm) keepPressing(r *run) {
	v.running.Go(func() {
		for {
			if !v.still() {
				if err := r.pc.PressPowerButton(r.alive); err != nil && r.alive.Err() == nil {
					v.complain("cannot press a VM's power button", err)
				}
			}
			if !ctxtime.Sleep(r.alive, pressInterval) {
				return
			}
		}
	})
}

// probes needs acting.
func (v *vm) probes(r *run) probe.Series {
	address, guests := v.address(), v.host.network
	target := probe.Target{
		Address: address.String, Clock: &v.clock,
		Exec: func([]string) (func(context.Context) (int32, string, error), error) { return nil, errNoContainers },
		Ping: func(timeout time.Duration) error { return guests.PingGuest(address, timeout) },
		// Whatever a probe or a redirect names, only the guest is called.
		Dial: func(ctx context.Context, _, endpoint string) (net.Conn, error) {
			parsed, err := netip.ParseAddrPort(endpoint)
			if err != nil {
				return nil, err
			}
			return guests.DialGuest(ctx, address, parsed.Port())
		},
	}
	startedAt := v.clock.Now().Add(-time.Since(r.history.Run.StartedAt))
	// It goes without saying that a guest answers no ping while it boots.
	var answered atomic.Bool
	series := probe.Series{
		Readiness: r.spec.ReadinessProbe, Liveness: r.spec.LivenessProbe,
		Started: func() { v.record(r, r.history.MarkStarted) },
		Ready: func(ready bool) {
			answered.CompareAndSwap(false, ready)
			v.record(r, func() { r.history.Run.Ready = ready })
		},
		Fault: func(name string, spec *podv1.Probe) {
			v.record(r, func() { r.history.Run.Fault = lifecycle.ProbeFault(name, spec) })
		},
		Watch: func(kind probe.Kind, spec *podv1.Probe) probe.Watch {
			return probe.Watch{
				Target: target, Kind: kind, Probe: spec, StartedAt: startedAt,
				Suspended: func() bool { return r.pc.Stopped() || kind != probe.Readiness && r.stopping.Load() },
				Warn: func(reason, message string) {
					if spec != pingProbe || answered.Load() {
						v.warn(r.spec, reason, message)
					}
				},
			}
		},
	}
	if series.Readiness == nil {
		series.Readiness = pingProbe
	}
	if _, started := r.history.Progress(); !started {
		series.Startup = r.spec.StartupProbe
	}
	return series
}
