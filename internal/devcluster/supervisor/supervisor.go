// Package supervisor keeps a set of sandboxed machines, wired to one bridge, and their services.
// It is PID 1 of a namespace that holds them all, so nothing outlives it, however it ends.
package supervisor

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
)

// What the supervisor keeps in the cluster's directory.
const (
	MachinesDir = "machines"
	LogsDir     = "logs"
	// RunDir holds the control socket and the lock that shows the supervisor to be alive.
	RunDir = "run"
)

// Counted as one process, a whole cluster would starve beside a compiler, and the hub's four servers beside busy hosts.
const (
	clusterWeight = 8
	hubWeight     = 4
)

// Config is what all machines have in common.
type Config struct {
	Dir    string
	Cgroup sandbox.Cgroup
	// Shared is as in sandbox.Config.
	Shared []string
}

// A Supervisor owns the machines. Its exported methods have the form that net/rpc asks for.
type Supervisor struct {
	config Config

	mu        sync.Mutex
	machines  []*machine // the first is the hub, which has the bridge
	faults    []*fault
	lastFault FaultID
}

// ServiceRequest names a service, and for Stop the signal.
type ServiceRequest struct {
	Machine, Service string
	Signal           syscall.Signal
}

// CutRequest cuts a machine off from the others, or heals it.
type CutRequest struct {
	Machine string
	Cut     bool
}

// None is an empty request or reply.
type None struct{}

// New starts the hub.
func New(config Config, hub Machine) (*Supervisor, sandbox.Handle, error) {
	if err := config.Cgroup.Create(); err != nil {
		return nil, "", err
	}
	s := &Supervisor{config: config}
	if err := s.Add(hub, nil); err != nil {
		return nil, "", err
	}
	err := errors.Join(config.Cgroup.SetWeight(clusterWeight), config.Cgroup.Child(hub.Name).SetWeight(hubWeight))
	return s, s.machines[0].box.Handle(), err
}

// Add makes a machine and turns it on.
func (s *Supervisor) Add(spec Machine, _ *None) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, other := range s.machines {
		if other.Name == spec.Name || other.Address == spec.Address {
			return fmt.Errorf("there is already a machine %s at %s", other.Name, other.Address.Addr())
		}
	}
	m := &machine{Machine: spec}
	s.machines = append(s.machines, m)
	err := s.powerOn(m)
	if err != nil {
		s.machines = s.machines[:len(s.machines)-1]
	}
	return err
}

// PowerOn starts a machine that is off, from its disk.
func (s *Supervisor) PowerOn(name string, _ *None) error { return s.with(name, s.powerOn) }

// PowerOff kills all of a machine's processes at once.
func (s *Supervisor) PowerOff(name string, _ *None) error { return s.with(name, s.powerOff) }

// Remove turns a machine off and deletes its disk.
func (s *Supervisor) Remove(name string, _ *None) error {
	return s.with(name, func(m *machine) error {
		if err := s.powerOff(m); err != nil {
			return err
		}
		s.machines = slices.DeleteFunc(s.machines, func(other *machine) bool { return other == m })
		return os.RemoveAll(MachineDir(s.config.Dir, name))
	})
}

// SetCut drops, or lets through again, all traffic between a machine and the others.
func (s *Supervisor) SetCut(request CutRequest, _ *None) error {
	return s.with(request.Machine, func(m *machine) error {
		m.cut = request.Cut
		return s.filter()
	})
}

// Replace gives a machine that is off another description. Its disk and its faults stay.
func (s *Supervisor) Replace(spec Machine, _ *None) error {
	return s.with(spec.Name, func(m *machine) error {
		if m.box != nil {
			return fmt.Errorf("%s is on", m.Name)
		}
		m.Machine = spec
		return s.filter()
	})
}

// AddServiceRequest gives a machine one more service.
type AddServiceRequest struct {
	Machine string
	Service Service
}

// AddService starts a service now, and whenever its machine is turned on.
func (s *Supervisor) AddService(request AddServiceRequest, _ *None) error {
	return s.with(request.Machine, func(m *machine) error {
		if slices.ContainsFunc(m.Services, func(other Service) bool { return other.Name == request.Service.Name }) {
			return fmt.Errorf("%s already runs %s", m.Name, request.Service.Name)
		}
		if m.Services = append(m.Services, request.Service); m.box != nil {
			s.startService(m, request.Service)
		}
		return nil
	})
}

// ReplaceService changes the arguments and environment of a service, from its next run on.
func (s *Supervisor) ReplaceService(request AddServiceRequest, _ *None) error {
	return s.with(request.Machine, func(m *machine) error {
		i := slices.IndexFunc(m.Services, func(other Service) bool { return other.Name == request.Service.Name })
		if i < 0 {
			return fmt.Errorf("%s does not run %s", m.Name, request.Service.Name)
		}
		m.Services = slices.Clone(m.Services) // A reply to List may still be reading it.
		m.Services[i] = request.Service
		if running := m.services[request.Service.Name]; running != nil {
			running.replace(request.Service)
		}
		return nil
	})
}

// Stop signals a service and waits for its end. It stays down until Release.
func (s *Supervisor) Stop(request ServiceRequest, _ *None) error {
	service, err := s.service(request)
	if err != nil {
		return err
	}
	return service.stop(request.Signal)
}

// Release lets a stopped service start again.
func (s *Supervisor) Release(request ServiceRequest, _ *None) error {
	service, err := s.service(request)
	if err == nil {
		service.release()
	}
	return err
}

// SignalRequest names a process by its number in the supervisor's namespace.
type SignalRequest struct {
	PID    int
	Signal syscall.Signal
}

// Signal sends a signal to one of the cluster's processes.
func (s *Supervisor) Signal(request SignalRequest, _ *None) error {
	if request.PID <= 1 {
		return errors.New("the process is not running")
	}
	return syscall.Kill(request.PID, request.Signal)
}

// Kill is Signal for a signal that ends the process. That is no failure of a service, and no error if it has ended already.
func (s *Supervisor) Kill(request SignalRequest, _ *None) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.machines {
		for _, service := range m.services {
			if found, err := service.strikeIf(request.PID, request.Signal); found {
				return unlessGone(err)
			}
		}
	}
	return unlessGone(s.Signal(request, nil))
}

func unlessGone(err error) error {
	if errors.Is(err, os.ErrProcessDone) || errors.Is(err, syscall.ESRCH) || errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}

// List returns the machines in the order in which they were added.
func (s *Supervisor) List(_ None, reply *[]MachineStatus) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.machines {
		*reply = append(*reply, m.status())
	}
	return nil
}

func (s *Supervisor) with(name string, f func(*machine) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.machines {
		if m.Name == name {
			return f(m)
		}
	}
	return fmt.Errorf("there is no machine %q", name)
}

func (s *Supervisor) service(request ServiceRequest) (found *service, err error) {
	err = s.with(request.Machine, func(m *machine) error {
		if m.box == nil {
			return fmt.Errorf("%s is off", m.Name)
		}
		if found = m.services[request.Service]; found == nil {
			return fmt.Errorf("%s does not run %s", m.Name, request.Service)
		}
		return nil
	})
	return found, err
}

func (s *Supervisor) powerOn(m *machine) (err error) {
	if m.box != nil {
		return nil
	}
	m.box, err = sandbox.Start(sandbox.Config{
		Hostname: m.Name, Dir: MachineDir(s.config.Dir, m.Name), Cgroup: s.config.Cgroup.Child(m.Name),
		Shared: s.config.Shared, Overlays: m.Overlays, Files: m.Files, Sysctls: m.Sysctls, HiddenDevices: m.HiddenDevices,
		OwnBootID: m.OwnBootID,
	})
	if err != nil {
		return err
	}
	if err := s.connect(m); err != nil {
		return errors.Join(err, s.powerOff(m))
	}
	if err := m.runBootCommand(); err != nil {
		return errors.Join(err, s.powerOff(m))
	}
	m.services = map[string]*service{}
	for _, spec := range m.Services {
		s.startService(m, spec)
	}
	return nil
}

func (s *Supervisor) startService(m *machine, spec Service) {
	m.services[spec.Name] = &service{
		Service: spec, handle: m.box.Handle(), off: make(chan struct{}),
		logPath: LogPath(s.config.Dir, m.Name, spec.Name), ailment: s.ailmentOf(m.Name, spec.Name),
	}
	m.services[spec.Name].start()
}

func (s *Supervisor) connect(m *machine) error {
	hub := s.machines[0]
	if m == hub {
		return m.becomeHub()
	}
	if err := m.wireTo(hub); err != nil {
		return err
	}
	for _, other := range s.machines {
		if err := errors.Join(m.routeTo(other), other.routeTo(m)); err != nil {
			return err
		}
	}
	return nil
}

func (s *Supervisor) powerOff(m *machine) error {
	if m.box == nil {
		return nil
	}
	for _, service := range m.services {
		close(service.off)
	}
	// The link goes first: a machine that loses power closes no connection.
	hub := s.machines[0]
	err := m.unplug(hub)
	if m.Volatile != "" && m.services != nil {
		err = errors.Join(err, m.box.Crash(m.Volatile))
	}
	if err = errors.Join(err, m.box.Kill()); m != hub {
		err = errors.Join(err, m.unwire(hub))
	}
	m.box, m.services = nil, nil
	return err
}
