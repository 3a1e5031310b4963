package confine

import (
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/process"
)

// Mark returns the supplementary group that tells the processes of one state directory from all
// others on the machine. No file is given to it. Unlike a record it cannot be lost, and a jailed
// program cannot shed it.
func Mark(stateDir string) (uint32, error) {
	var dir unix.Stat_t
	if err := unix.Stat(stateDir, &dir); err != nil {
		return 0, &os.PathError{Op: "stat", Path: stateDir, Err: err}
	}
	return FirstUID + UIDs + crc32.ChecksumIEEE(fmt.Append(nil, dir.Dev, dir.Ino))%UIDs, nil
}

// Daemon is a trusted program that must run on time, whatever the machine's load.
type Daemon struct {
	// Path is as the node sees it.
	Path      string
	Args, Env []string
	// Files are all the descriptors that it gets, from 0.
	Files []*os.File
	Mark  uint32
}

// Start runs a daemon as this user, in a session of its own on the node.
func (n *Node) Start(daemon Daemon) (*process.Process, error) {
	if err := keepDescriptors(); err != nil {
		return nil, err
	}
	files := make([]uintptr, len(daemon.Files))
	for i, file := range daemon.Files {
		files[i] = file.Fd()
	}
	defer runtime.KeepAlive(daemon.Files)
	var pid int
	err := n.enter(func() (err error) {
		// This and the standing with the OOM killer can be refused, which is no reason not to run.
		_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), -10)
		pid, err = syscall.ForkExec(daemon.Path, daemon.Args, &syscall.ProcAttr{
			Dir: "/", Env: daemon.Env, Files: files,
			Sys: &syscall.SysProcAttr{
				Credential: &syscall.Credential{Uid: uint32(os.Getuid()), Gid: uint32(os.Getgid()), Groups: []uint32{daemon.Mark}},
				Setsid:     true,
			},
		})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", daemon.Path, err)
	}
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("-999"), 0)
	return process.Adopt(pid)
}

// LeaveCgroups is a daemon's last act. It steps out of directories from Dirs, and removes them and
// their parents if that leaves them empty.
func LeaveCgroups(dirs []string) (err error) {
	for _, dir := range dirs {
		parent := path.Dir(dir)
		err = errors.Join(err, set(path.Dir(parent), "cgroup.procs", "0"), unix.Rmdir(dir))
		_ = unix.Rmdir(parent)
	}
	return err
}
