package supervisor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vmpool/vmpool/internal/devcluster/sandbox"
)

// A Freeze stops a process in its tracks. SIGKILL still ends it.
type Freeze struct {
	PID int
	// Deep freezes its cgroup in place of SIGSTOP, for a process that others stop and continue.
	// Neither then undoes what the other did.
	Deep bool
}

// freeze does nothing to a process that is gone.
func (s *Supervisor) freeze(spec Freeze) (thaw func() error, err error) {
	if spec.PID <= 1 {
		return nil, errors.New("the process is not running")
	}
	process, err := os.FindProcess(spec.PID) // It has a pidfd, so a later thaw cannot hit another.
	if err != nil {
		return nil, err
	}
	if !spec.Deep {
		return func() error { return unlessGone(process.Signal(syscall.SIGCONT)) }, unlessGone(process.Signal(syscall.SIGSTOP))
	}
	i := slices.IndexFunc(s.config.Cgroup, func(dir sandbox.CgroupDir) bool { return dir.Controllers == "" })
	if i < 0 {
		// The freezer of v1 holds off SIGKILL too, so a crashed cluster could not end.
		return nil, errors.New("this takes cgroup v2, which is not mounted")
	}
	dir, err := ownCgroupOf(spec.PID, s.config.Cgroup[i].Mount)
	if err != nil {
		return func() error { return nil }, unlessGone(err)
	}
	return func() error { return setFrozen(dir, "0") }, setFrozen(dir, "1")
}

// ownCgroupOf gives a process that has just started a moment to move out of its parent's cgroup.
func ownCgroupOf(pid int, mount string) (string, error) {
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		dir, err := unifiedCgroupOf(pid, mount)
		if err != nil {
			return "", err
		}
		members, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		if err != nil || len(strings.Fields(string(members))) <= 1 {
			return dir, err
		}
	}
	return "", errors.New("it shares its cgroup with other processes")
}

func unifiedCgroupOf(pid int, mount string) (string, error) {
	memberships, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(memberships)) {
		if path, ok := strings.CutPrefix(line, "0::"); ok {
			return filepath.Join(mount, strings.TrimSpace(path)), nil
		}
	}
	return "", errors.New("it is in no v2 cgroup")
}

// setFrozen ignores that the cgroup has gone.
func setFrozen(dir, value string) error {
	return unlessGone(os.WriteFile(filepath.Join(dir, "cgroup.freeze"), []byte(value), 0))
}
