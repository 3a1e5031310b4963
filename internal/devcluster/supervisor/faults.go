package supervisor

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// A FaultID names a fault in force. None is used twice.
type FaultID uint64

// A Fault lasts until it is healed, whatever happens to its machines meanwhile. One of its kinds is set.
type Fault struct {
	// Summary is kept for the caller.
	Summary string

	Partition *Partition
	Outage    *Outage
	Freeze    *Freeze
}

// FaultStatus is a fault in force.
type FaultStatus struct {
	ID      FaultID
	Summary string
}

// An Outage kills a service on some machines.
type Outage struct {
	Service  string
	Machines []string
	// Lifetime lets each new run last between half that time and all of it. At zero there is no new run.
	Lifetime time.Duration
}

type fault struct {
	Fault
	id FaultID
	// thaw undoes a Freeze.
	thaw func() error
}

// Inject puts a fault in force.
func (s *Supervisor) Inject(spec Fault, id *FaultID) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastFault++
	added := &fault{Fault: spec, id: s.lastFault}
	if spec.Freeze != nil {
		if other := s.freezeOf(spec.Freeze.PID); other != nil {
			added.thaw = other.thaw
		} else if added.thaw, err = s.freeze(*spec.Freeze); err != nil {
			return fmt.Errorf("freeze process %d: %w", spec.Freeze.PID, err)
		}
	}
	s.faults = append(s.faults, added)
	if err := s.apply(added); err != nil {
		s.faults = s.faults[:len(s.faults)-1]
		return err
	}
	*id = added.id
	return nil
}

// Heal ends those of the faults that are in force. What another fault does too goes on.
func (s *Supervisor) Heal(ids []FaultID, _ *None) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range ids {
		i := slices.IndexFunc(s.faults, func(f *fault) bool { return f.id == id })
		if i < 0 {
			continue
		}
		healed := s.faults[i]
		s.faults = slices.Delete(s.faults, i, i+1)
		if healed.Freeze != nil && s.freezeOf(healed.Freeze.PID) == nil {
			err = errors.Join(err, healed.thaw())
		}
		err = errors.Join(err, s.apply(healed))
	}
	return err
}

// Faults lists those in force, oldest first.
func (s *Supervisor) Faults(_ None, reply *[]FaultStatus) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.faults {
		*reply = append(*reply, FaultStatus{f.id, f.Summary})
	}
	return nil
}

// apply brings what a fault touches in line with all that are in force, once it has come or gone.
func (s *Supervisor) apply(changed *fault) error {
	if changed.Partition != nil {
		return s.filter()
	}
	for _, m := range s.machines {
		for name, service := range m.services {
			service.afflict(s.ailmentOf(m.Name, name))
		}
	}
	return nil
}

func (s *Supervisor) ailmentOf(machine, service string) (sum ailment) {
	for _, f := range s.faults {
		switch outage := f.Outage; {
		case outage == nil || outage.Service != service || !slices.Contains(outage.Machines, machine):
		case outage.Lifetime == 0:
			sum.down = true
		case sum.lifetime == 0 || outage.Lifetime < sum.lifetime:
			sum.lifetime = outage.Lifetime
		}
	}
	return sum
}

func (s *Supervisor) freezeOf(pid int) *fault {
	for _, f := range s.faults {
		if f.Freeze != nil && f.Freeze.PID == pid {
			return f
		}
	}
	return nil
}
