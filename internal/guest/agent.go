// Package guest is the agent that runs as PID 1 of every VM.
package guest

import (
	"fmt"
	"runtime/debug"
	"sync"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guest/supervisor"
	"github.com/vmpool/vmpool/internal/guest/system"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// reservedMemory is kept from the pod for the agent's heap and the kernel's own needs, so that a
// pod runs out of memory before its VM does.
const reservedMemory = 12 << 20

// Run sets the VM up and answers its host. It returns only on failure.
func Run() error {
	if err := system.Boot(); err != nil {
		return err
	}
	disks, err := system.FindDisks()
	if err != nil {
		return err
	}
	port, err := system.OpenPort()
	if err != nil {
		return err
	}
	buildCodecs()
	debug.FreeOSMemory()
	available, err := system.AvailableMemory()
	if err != nil {
		return err
	}
	if available <= reservedMemory {
		return fmt.Errorf("the VM is too small: %d bytes are left after booting", available)
	}
	a := &agent{disks: disks, podMemory: available - reservedMemory}
	if a.runtime, err = container.NewRuntime(disks, a.podMemory); err != nil {
		return err
	}
	a.Supervisor = supervisor.New(a.runtime)
	return guestlink.Serve(port, a)
}

// agent adds the calls about the VM to those about its pod.
type agent struct {
	*supervisor.Supervisor
	runtime   *container.Runtime
	disks     system.Disks
	podMemory int64

	mu sync.Mutex
	// prepared is what the VM has its name and its network from. It is nil before Prepare.
	prepared *guestv1.Prepare
	// complaint is what the agent did not know of the last description.
	complaint string
}

func (a *agent) Hello() *guestv1.HelloReply {
	return &guestv1.HelloReply{
		ProtocolVersion:      guestlink.ProtocolVersion,
		KernelRelease:        system.KernelRelease(),
		AvailableMemoryBytes: a.podMemory,
		Frozen:               a.Frozen(),
	}
}

// Prepare sets the clock and the seed every time, and the rest once.
func (a *agent) Prepare(prepare *guestv1.Prepare) error {
	if err := checkPreparation(prepare); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.Frozen() {
		return errFrozen
	}
	if err := setClockAndSeed(prepare); err != nil {
		return err
	}
	if a.prepared != nil {
		a.Wake()
		return nil
	}
	if err := a.setUp(prepare); err != nil {
		return err
	}
	a.prepared = prepare
	return nil
}

func checkPreparation(prepare *guestv1.Prepare) error {
	if prepare.GetNow() == nil || len(prepare.RandomSeed) == 0 || prepare.WritableDisk == nil {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "preparing a VM takes the time, a random seed and a writable disk")
	}
	return nil
}

func (a *agent) setUp(prepare *guestv1.Prepare) error {
	if err := system.SetHostname(prepare.Hostname); err != nil {
		return err
	}
	if prepare.Address != "" {
		if err := system.ConfigureNetwork(prepare); err != nil {
			return err
		}
	}
	if prepare.ModulesDisk != nil {
		if err := a.disks.OfferModules(prepare.ModulesDisk); err != nil {
			return err
		}
	}
	if err := a.runtime.MountDisk(prepare.WritableDisk); err != nil {
		return fmt.Errorf("mount the writable disk: %w", err)
	}
	return nil
}

func setClockAndSeed(prepare *guestv1.Prepare) error {
	if err := system.SetClock(prepare.Now.AsTime()); err != nil {
		return err
	}
	return system.Reseed(prepare.RandomSeed)
}

func (a *agent) Sync(desired *guestv1.Sync) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.prepared == nil {
		return guestlink.Errorf(guestv1.Error_CODE_INVALID, "the VM has not been prepared")
	}
	if a.Frozen() {
		return errFrozen
	}
	a.complain(holdUnknown(desired.GetPod()))
	return a.Supervisor.Sync(desired)
}
