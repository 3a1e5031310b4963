// Package tether stops and continues a host's VMs, and has the kernel stop them if this process
// cannot: a timer kills the process when it is overdue, and its death, however it comes, makes the
// kernel send each VM a SIGSTOP.
package tether

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/process"
)

// Slack is how long after a deadline the kernel steps in.
const Slack = time.Second

// Tether holds the VMs that bear one mark. It is not safe for concurrent use.
type Tether struct {
	mark  uint32
	timer killTimer
	vms   map[process.ID]*vm
	// tied says that VMs get tripwires.
	tied bool
}

type vm struct {
	*process.Process
	tripwire *tripwire
}

// New returns a tether that holds nothing yet.
func New(mark uint32) (*Tether, error) {
	timer, err := newKillTimer()
	return &Tether{mark: mark, timer: timer, vms: map[process.ID]*vm{}}, err
}

// Marked returns the VMs that bear a mark, and the other processes that do.
func Marked(mark uint32) (vms, others []process.ID, err error) {
	members, err := process.OfGroup(mark)
	for _, member := range members {
		if member.UID >= confine.FirstUID {
			vms = append(vms, member.ID)
		} else {
			others = append(others, member.ID)
		}
	}
	return vms, others, err
}

// StopAll stops the VMs that bear a mark, for a process that has no tether.
func StopAll(mark uint32) error {
	t := Tether{mark: mark, vms: map[process.ID]*vm{}}
	err := errors.Join(t.Search(), t.signal(unix.SIGSTOP))
	for _, vm := range t.vms {
		vm.Release()
	}
	return err
}

// Search takes hold of every VM that there is.
func (t *Tether) Search() error {
	vms, _, err := Marked(t.mark)
	for _, id := range vms {
		err = errors.Join(err, t.hold(id))
	}
	return err
}

// Add takes hold of one VM, at far less cost than Search. One that has ended is no error.
func (t *Tether) Add(pid int) error {
	member, err := process.InGroup(pid, t.mark)
	if err != nil || member.UID < confine.FirstUID {
		return unlessGone(err)
	}
	return t.hold(member.ID)
}

func (t *Tether) hold(id process.ID) error {
	if t.vms[id] == nil {
		p, err := process.Find(id)
		if err != nil {
			return unlessGone(err)
		}
		t.vms[id] = &vm{Process: p}
	}
	return t.tie(t.vms[id])
}

func (t *Tether) tie(vm *vm) (err error) {
	if t.tied && vm.tripwire == nil {
		vm.tripwire, err = newTripwire(vm.Process)
	}
	return unlessGone(err)
}

// Count forgets the VMs that have ended, and returns how many are left.
func (t *Tether) Count() int {
	for id, vm := range t.vms {
		select {
		case <-vm.Done():
			vm.untie()
			delete(t.vms, id)
		default:
		}
	}
	return len(t.vms)
}

// Limit has the kernel stop the VMs when this process ends, and end it Slack after a reading of
// Now, unless Limit, Stop or Free comes first.
func (t *Tether) Limit(deadline time.Duration) error {
	t.tied = true
	err := t.timer.set(deadline + Slack)
	for _, vm := range t.vms {
		err = errors.Join(err, t.tie(vm))
	}
	return err
}

// Free undoes Limit.
func (t *Tether) Free() error {
	t.tied = false
	for _, vm := range t.vms {
		vm.untie()
	}
	return t.timer.set(0)
}

// Stop stops the VMs. SIGKILL still ends one, without letting it run.
func (t *Tether) Stop() error {
	if err := t.signal(unix.SIGSTOP); err != nil {
		return err
	}
	return t.timer.set(0)
}

// Continue lets the VMs run, whoever stopped them.
func (t *Tether) Continue() error { return t.signal(unix.SIGCONT) }

func (t *Tether) signal(signal unix.Signal) (err error) {
	for _, vm := range t.vms {
		err = errors.Join(err, unlessGone(vm.Signal(signal)))
	}
	return err
}

func (vm *vm) untie() {
	if vm.tripwire != nil {
		vm.tripwire.remove()
		vm.tripwire = nil
	}
}

func unlessGone(err error) error {
	if errors.Is(err, process.ErrGone) {
		return nil
	}
	return err
}
