package confine

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/qemu/process"
)

// ProgramDir is where a jailed program sees its own directory.
const ProgramDir = "/bundle"

// FirstUID and UIDs give the range of users that programs run as. It lies above what systemd,
// useradd's subordinate ranges and Kubernetes' user namespaces hand out.
const (
	FirstUID = 0x70000000
	UIDs     = 1 << 27
)

// Jail is a read-only root with one directory of programs and a few devices. It is a tree of mounts
// that is attached nowhere, so it shows in no mount table and vanishes with its last user.
type Jail struct {
	node *Node
	root *os.File
}

// NewJail makes a root that has dir at ProgramDir, the loader's directory /lib64 at libraries
// inside it, and the node's devices of these names, open to every user.
func NewJail(node *Node, dir, libraries string, devices ...string) (*Jail, error) {
	if err := keepDescriptors(); err != nil {
		return nil, err
	}
	jail := &Jail{node: node}
	err := node.enter(func() error {
		if _, err := os.Stat(dir); err != nil {
			return fmt.Errorf("the state directory must be at the same path on the node: %w", err)
		}
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("make a mount namespace (this needs root): %w", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return fmt.Errorf("make mounts private: %w", err)
		}
		if err := populate(dir, libraries, devices); err != nil {
			return err
		}
		root, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
		jail.root = os.NewFile(uintptr(root), "jail")
		return os.NewSyscallError("open_tree", err)
	})
	if err != nil {
		return nil, fmt.Errorf("make QEMU's root: %w", err)
	}
	return jail, nil
}

// populate builds the root on top of dir, in a mount namespace that is about to end.
func populate(dir, libraries string, devices []string) error {
	unix.Umask(0)
	programs, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	defer unix.Close(programs)
	if err := unix.Mount("vmpool", dir, "tmpfs", 0, "mode=755,size=16k"); err != nil {
		return fmt.Errorf("mount a tmpfs: %w", err)
	}
	inside := filepath.Join(dir, ProgramDir)
	err = errors.Join(
		os.Mkdir(inside, 0o755),
		os.Mkdir(filepath.Join(dir, "dev"), 0o755),
		os.Symlink(filepath.Join(ProgramDir, libraries), filepath.Join(dir, "lib64")),
		os.NewSyscallError("move_mount", unix.MoveMount(programs, "", unix.AT_FDCWD, inside, unix.MOVE_MOUNT_F_EMPTY_PATH)))
	if err != nil {
		return err
	}
	for _, name := range devices {
		var device unix.Stat_t
		if err := unix.Stat("/dev/"+name, &device); err != nil {
			return fmt.Errorf("/dev/%s: %w", name, err)
		}
		if err := unix.Mknod(filepath.Join(dir, "dev", name), unix.S_IFCHR|0o666, int(device.Rdev)); err != nil {
			return fmt.Errorf("make /dev/%s: %w", name, err)
		}
	}
	const readOnly = unix.MS_REMOUNT | unix.MS_BIND | unix.MS_RDONLY | unix.MS_NOSUID
	return os.NewSyscallError("mount", errors.Join(
		unix.Mount("", inside, "", readOnly|unix.MS_NODEV, ""),
		unix.Mount("", dir, "", readOnly|unix.MS_NOEXEC, "")))
}

// keepDescriptors stops what this process inherited, such as a pipe or a lock, from passing on.
// What it opens itself is closed on exec already.
func keepDescriptors() error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && fd > 2 {
			unix.CloseOnExec(fd)
		}
	}
	return err
}

// Close lets go of the root. The programs in it keep what they have opened.
func (j *Jail) Close() { j.root.Close() }

// FreeUID returns a user that no process runs as. No file is ever given to it, so it is free again
// once its process ends. Drawing it at random keeps the daemons of one machine apart without a
// shared register.
func FreeUID() (uint32, error) {
	for {
		uid := FirstUID + rand.Uint32N(UIDs)
		if users, err := process.OfUser(uid); err != nil || len(users) == 0 {
			return uid, err
		}
	}
}

// Command is a program to start in a jail.
type Command struct {
	// Args[0] is the program's path inside the jail.
	Args, Env []string
	// Files are all the descriptors that it gets, from 0.
	Files []*os.File
	// UID is its user and group.
	UID uint32
	// Groups are its supplementary ones.
	Groups []uint32
	// LendStdin answers every open whose flags are exactly O_RDWR with descriptor 0. QEMU before 8.2
	// insists on opening its guest's memory that way, even for a private mapping, and takes no
	// descriptor for it. This lets it map a file that it has no means to write.
	LendStdin bool
}

// Start runs a command in a session and in empty network and IPC namespaces of its own.
func (j *Jail) Start(command Command) (*process.Process, error) {
	files := make([]uintptr, len(command.Files))
	for i, file := range command.Files {
		files[i] = file.Fd()
	}
	defer runtime.KeepAlive(command.Files)
	var pid int
	err := j.node.enter(func() (err error) {
		if err := unix.Fchdir(int(j.root.Fd())); err != nil {
			return os.NewSyscallError("fchdir", err)
		}
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return os.NewSyscallError("prctl", err)
		}
		if command.LendStdin {
			if err := lendStdin(); err != nil {
				return err
			}
		}
		pid, err = syscall.ForkExec(command.Args[0], command.Args, &syscall.ProcAttr{
			Dir: "/", Env: command.Env, Files: files,
			Sys: &syscall.SysProcAttr{
				Chroot:     ".",
				Credential: &syscall.Credential{Uid: command.UID, Gid: command.UID, Groups: command.Groups},
				Setsid:     true,
				Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWIPC,
			},
		})
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", command.Args[0], err)
	}
	// The parent's standing with the OOM killer is its pod's or its unit's, not the VM's. Lowering
	// it can be refused, which is no reason not to run.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("0"), 0)
	return process.Adopt(pid)
}

// lendStdin puts a seccomp filter on this thread, which its children inherit. An "error" of zero
// makes the call return 0 without running.
func lendStdin() error {
	const (
		load                            = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		unless                          = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		callOffset, thirdArgumentOffset = 0, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: callOffset},
		{Code: unless, K: unix.SYS_OPENAT, Jf: 3},
		{Code: load, K: thirdArgumentOffset},
		{Code: unless, K: unix.O_RDWR, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
