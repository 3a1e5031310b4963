package qemu

import (
	"context"

	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// Power is whether a PC is on, paused or not, or how it came to be off.
type Power int

// The states of a PC's power.
const (
	PowerOn Power = iota
	// PoweredOff is the guest's own doing.
	PoweredOff
	// PowerCut is also the state of a PC that has never been on.
	PowerCut
	// Crashed means that QEMU cannot run the guest any further.
	Crashed
)

func queryPower(ctx context.Context, monitor *qmp.Client) (Power, error) {
	var run struct{ Status string }
	err := monitor.Execute(ctx, "query-status", nil, &run)
	return map[string]Power{"shutdown": PoweredOff, "prelaunch": PowerCut, "internal-error": Crashed, "guest-panicked": Crashed}[run.Status], err
}

// AwaitOff returns once a PC is off. It uses a second monitor, on the socket that has a microVM's
// agent, so only one call at a time gets anywhere.
func (vm *VM) AwaitOff(ctx context.Context) (Power, error) {
	conn, err := dial(ctx, vm.dir, agentSocket)
	if err != nil {
		return PowerOn, err
	}
	monitor, err := qmp.Open(ctx, conn)
	if err != nil {
		return PowerOn, err
	}
	defer monitor.Close()
	for {
		if power, err := queryPower(ctx, monitor); err != nil || power != PowerOn {
			return power, err
		}
		if err := monitor.NextEvent(ctx, "STOP", nil); err != nil {
			return PowerOn, err
		}
	}
}

// PressPowerButton asks a PC's guest to power off. One that is still booting may not notice.
func (vm *VM) PressPowerButton(ctx context.Context) error {
	return vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		return monitor.Execute(ctx, "system_powerdown", nil, nil)
	})
}

// CutPower turns a PC off at once.
func (vm *VM) CutPower(ctx context.Context) error { return vm.reset(ctx, false) }

// PowerUp boots a PC afresh, whatever its state.
func (vm *VM) PowerUp(ctx context.Context) error { return vm.reset(ctx, true) }

func (vm *VM) reset(ctx context.Context, run bool) error {
	// This also ends what a move has left.
	if err := vm.Pause(ctx); err != nil {
		return err
	}
	return vm.control(ctx, func(ctx context.Context, monitor *qmp.Client) error {
		if err := monitor.Execute(ctx, "system_reset", nil, nil); err != nil {
			return err
		}
		if err := monitor.NextEvent(ctx, "RESET", nil); err != nil || !run {
			return err
		}
		return monitor.Execute(ctx, "cont", nil, nil)
	})
}

// Stopped reports whether a signal, such as the keeper's, holds QEMU still.
func (vm *VM) Stopped() bool { return vm.process.Stopped() }
