// Package system sets up the guest's kernel: file systems, modules, disks, network and clock.
package system

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// MaxTasks is the kernel's limit on processes and threads. Memory runs out long before it.
const MaxTasks = 1 << 20

// Boot does all the set-up that is the same for every pod, so that a template holds its result.
func Boot() error {
	for _, step := range []func() error{leaveRootfs, mountKernelFilesystems, loadBootModules, tuneKernel, raiseLoopback, raiseInterface} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// leaveRootfs stacks a bind mount of the initrd on the initrd itself, because pivot_root, which
// every container needs, refuses to leave the kernel's first mount.
func leaveRootfs() error {
	const staging = "/root"
	if err := Mount("/", staging, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	if err := os.Chdir(staging); err != nil {
		return err
	}
	if err := Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	return os.Chdir("/")
}

func mountKernelFilesystems() error {
	const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	for _, m := range []struct {
		kind, target string
		flags        uintptr
	}{
		{"devtmpfs", "/dev", unix.MS_NOSUID},
		{"proc", "/proc", inert},
		{"sysfs", "/sys", inert},
		{"cgroup2", "/sys/fs/cgroup", inert},
	} {
		if err := Mount(m.kind, m.target, m.kind, m.flags, ""); err != nil {
			return err
		}
	}
	return nil
}

// Mount mounts on a directory, which it makes if need be.
func Mount(source, target, kind string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func tuneKernel() error {
	for key, value := range map[string]string{
		// As on a kubelet's node.
		"vm.overcommit_memory":                "1",
		"net.ipv4.ip_unprivileged_port_start": "0",
		"net.ipv4.ping_group_range":           "0 2147483647",
		// These default to a share of memory, which is too little in a small VM.
		"kernel.pid_max":              strconv.Itoa(MaxTasks),
		"kernel.threads-max":          strconv.Itoa(MaxTasks),
		"fs.file-max":                 "2097152",
		"fs.inotify.max_user_watches": "524288",
		// There are no huge pages to compact memory for.
		"vm.compaction_proactiveness": "0",
		// A table of every task would hold up the VM while it crawls over the serial console.
		"vm.oom_dump_tasks": "0",
	} {
		if err := SetSysctl(key, value); err != nil {
			return err
		}
	}
	// Containers inherit these, which are containerd's.
	for resource, limit := range map[int]uint64{unix.RLIMIT_NOFILE: 1 << 20, unix.RLIMIT_NPROC: unix.RLIM_INFINITY} {
		if err := unix.Setrlimit(resource, &unix.Rlimit{Cur: limit, Max: limit}); err != nil {
			return os.NewSyscallError("setrlimit", err)
		}
	}
	return nil
}

// SetSysctl sets a kernel parameter. In its key a slash stands for a dot in a name.
func SetSysctl(key, value string) error {
	path := strings.NewReplacer(".", "/", "/", ".").Replace(key)
	if !filepath.IsLocal(path) {
		return fmt.Errorf("%q is not the name of a sysctl", key)
	}
	if err := WriteSetting("/proc/sys/"+path, value); err != nil {
		return fmt.Errorf("set sysctl %s to %q: %w", key, value, err)
	}
	return nil
}

// WriteSetting writes to a file of the kernel's, which must exist.
func WriteSetting(path, value string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err != nil {
		return &os.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

// KernelRelease is what uname -r prints.
func KernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // fails only for a bad pointer
	return unix.ByteSliceToString(name.Release[:])
}

// AvailableMemory is the kernel's estimate, in bytes, of what new processes can have.
func AvailableMemory() (int64, error) {
	info, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(info), "MemAvailable:")
	var kib int64
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		return 0, fmt.Errorf("read MemAvailable: %w", err)
	}
	return kib << 10, nil
}
