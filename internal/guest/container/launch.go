package container

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/guest/spawn"
)

// launch is what sets one process of a container apart from the others.
type launch struct {
	argv       []string
	stdin, tty bool
	namespaces uint64
	cgroup     *os.File
}

// launch starts a process from a thread that is in the container's mount namespace. The child
// plays program first, while it still has every privilege.
func (r *Runtime) launch(c *config, program *spawn.Program, l launch) (*spawn.Process, *pipes, error) {
	if err := os.Chdir(c.dir); err != nil {
		return nil, nil, err
	}
	path, err := lookPath(l.argv[0], c.env)
	if err != nil {
		return nil, nil, fmt.Errorf("exec: %q: %w", l.argv[0], err)
	}
	ours, theirs, err := r.openStdio(l, int(c.user.Uid))
	if err != nil {
		return nil, nil, fmt.Errorf("open the standard streams: %w", err)
	}
	defer theirs.close()

	program.Call("setsid", unix.SYS_SETSID)
	env := c.env
	if l.tty {
		program.Call("take the terminal", unix.SYS_IOCTL, 0, unix.TIOCSCTTY)
		if _, ok := lookupEnv(env, "TERM"); !ok {
			env = append([]string{"TERM=xterm"}, env...)
		}
	}
	c.dropPrivileges(program)
	program.Exec(path, l.argv, env)

	process, err := r.reaper.Start(program, theirs, l.namespaces, l.cgroup)
	if err != nil {
		ours.close()
		return nil, nil, err
	}
	if process.ExecError != nil {
		_, _ = unix.Write(theirs[2], []byte(process.ExecError.Error()+"\n"))
	}
	return process, ours, nil
}

func (c *config) dropPrivileges(program *spawn.Program) {
	if c.noNewPrivileges {
		program.Call("set no_new_privs", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
	}
	// Early, since without no_new_privs it takes CAP_SYS_ADMIN. The profile allows all that follows.
	if len(c.seccomp) > 0 {
		filter := &unix.SockFprog{Len: uint16(len(c.seccomp)), Filter: &c.seccomp[0]}
		program.Call("load the seccomp filter", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, spawn.Pointer(program, filter))
	}
	for _, capability := range c.capabilities.Missing() {
		program.Call("drop a capability", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
	}
	program.Call("keep capabilities", unix.SYS_PRCTL, unix.PR_SET_KEEPCAPS, 1)
	program.Call("setgroups", unix.SYS_SETGROUPS, uintptr(len(c.user.Groups)), spawn.Pointer(program, &c.user.Groups[0]))
	program.Call("setgid", unix.SYS_SETGID, uintptr(c.user.Gid))
	program.Call("setuid", unix.SYS_SETUID, uintptr(c.user.Uid))
	low, high := uint32(c.capabilities), uint32(c.capabilities>>32)
	program.Call("capset", unix.SYS_CAPSET,
		spawn.Pointer(program, &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}),
		spawn.Pointer(program, &[2]unix.CapUserData{{Effective: low, Permitted: low}, {Effective: high, Permitted: high}}))
}

// lookPath is exec.LookPath with the container's PATH in place of the agent's.
func lookPath(name string, env []string) (string, error) {
	if strings.Contains(name, "/") {
		return name, checkExecutable(name)
	}
	search, _ := lookupEnv(env, "PATH")
	for _, dir := range filepath.SplitList(search) {
		if path := filepath.Join(dir, name); checkExecutable(path) == nil {
			return path, nil
		}
	}
	return "", errors.New("executable file not found in $PATH")
}

func checkExecutable(path string) error {
	info, err := os.Stat(path)
	if err == nil && (!info.Mode().IsRegular() || info.Mode()&0o111 == 0) {
		return os.ErrPermission
	}
	return err
}
