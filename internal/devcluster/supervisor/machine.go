package supervisor

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
)

// A Machine is a sandbox on the cluster's network, and the services that it runs.
type Machine struct {
	Name    string
	Address netip.Prefix
	// Serves is a range that every other machine routes to this one, if it is valid.
	Serves netip.Prefix
	// OutOfBand is a second address of the hub, whose traffic no fault touches.
	OutOfBand netip.Addr
	// Overlays, Files, Sysctls, HiddenDevices and OwnBootID are as in sandbox.Config.
	OwnBootID     bool
	HiddenDevices []string
	Overlays      []string
	Files         map[string]string
	Sysctls       map[string]string
	// BootCommand, if any, runs to its end before the services start.
	BootCommand []string
	// Volatile, if set, is where BootCommand mounts a file system that loses its unsynced writes with the power.
	Volatile string
	Services []Service
	// Tags are kept for the caller.
	Tags map[string]string
}

// A Service is a program that is started with its machine, and again whenever it ends.
type Service struct {
	Name string
	Args []string
	Env  []string
}

// MachineStatus is a machine and its state.
type MachineStatus struct {
	Machine
	// PID is that of the machine's first process in the supervisor's namespace, or 0 while it is off.
	PID int
	Cut bool
	// Runs has each service's state while the machine is on.
	Runs map[string]Run
}

// A Run is the state of a service.
type Run struct {
	// PID is 0 between two runs.
	PID int
	// Failures counts the runs that ended unasked.
	Failures int
}

// MachineDir returns where a machine's disk is kept.
func MachineDir(clusterDir, machine string) string {
	return filepath.Join(clusterDir, MachinesDir, machine)
}

// LogPath returns the file that holds a service's output.
func LogPath(clusterDir, machine, service string) string {
	return filepath.Join(clusterDir, LogsDir, machine+"."+service+".log")
}

type machine struct {
	Machine
	box      *sandbox.Sandbox // nil while off
	cut      bool
	services map[string]*service
}

func (m *machine) status() MachineStatus {
	status := MachineStatus{Machine: m.Machine, Cut: m.cut, Runs: map[string]Run{}}
	if m.box != nil {
		status.PID = m.box.PID()
	}
	for name, service := range m.services {
		status.Runs[name] = service.run()
	}
	return status
}

func (m *machine) runBootCommand() error {
	if len(m.BootCommand) == 0 {
		return nil
	}
	var output strings.Builder
	cmd := m.box.Handle().Command(m.BootCommand...)
	cmd.Stdout, cmd.Stderr = &output, &output
	exited, err := m.box.Handle().Start(cmd)
	if err == nil {
		err = <-exited
	}
	if err != nil {
		return fmt.Errorf("%s on %s: %w\n%s", m.BootCommand[0], m.Name, err, &output)
	}
	return nil
}
