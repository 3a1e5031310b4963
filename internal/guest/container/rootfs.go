package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/guest/spawn"
	"github.com/vmpool/vmpool/internal/guest/system"
)

const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// enterRoot moves the calling thread into a mount namespace that holds one new file system.
func enterRoot(kind, options string) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	// Or unmounting the old root would reach back into the agent's shared mounts.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return os.NewSyscallError("make the mounts private", err)
	}
	if err := unix.Mount(kind, stagingDir, kind, 0, options); err != nil {
		return os.NewSyscallError("mount the root", err)
	}
	if err := os.Chdir(stagingDir); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return os.NewSyscallError("unmount the old root", err)
	}
	return os.Chdir("/")
}

// makeLayer makes an empty writable layer over an image, and returns the overlay's options.
func (c *Container) makeLayer(imageRoot string) (string, error) {
	upper, work := c.dir+"/upper", c.dir+"/work"
	var root unix.Stat_t
	if err := errors.Join(os.MkdirAll(upper, 0o755), os.Mkdir(work, 0o700), unix.Stat(imageRoot, &root)); err != nil {
		return "", err
	}
	// No layer is used again after a crash, so "volatile" spares it every sync.
	return fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,volatile", imageRoot, upper, work), copyOwnerAndMode(&root, upper)
}

func mountSys(privileged bool) error {
	flags := uintptr(inert | unix.MS_RDONLY)
	if privileged {
		flags = inert
	}
	return system.Mount("sysfs", "/sys", "sysfs", flags, "")
}

// device is a node under /dev.
type device struct {
	name   string
	mode   uint32
	number uint64
}

func character(name string, major, minor uint32) device {
	return device{name, unix.S_IFCHR | 0o666, unix.Mkdev(major, minor)}
}

// allDevices lists the VM's devices, and those whose driver is loaded when they are first opened.
func allDevices() []device {
	devices := []device{character("net/tun", 10, 200), character("fuse", 10, 229), character("loop-control", 10, 237)}
	for i := range uint32(8) {
		devices = append(devices, device{"loop" + strconv.Itoa(int(i)), unix.S_IFBLK | 0o660, unix.Mkdev(7, i)})
	}
	_ = filepath.WalkDir("/dev", func(path string, entry fs.DirEntry, _ error) error {
		var stat unix.Stat_t
		switch name := strings.TrimPrefix(path, "/dev/"); {
		case path == sharedMemory:
			return fs.SkipDir
		case name == "console" || name == "ptmx" || strings.HasPrefix(name, "vport"):
		case entry != nil && entry.Type()&fs.ModeDevice != 0 && unix.Lstat(path, &stat) == nil:
			devices = append(devices, device{name, stat.Mode, stat.Rdev})
		}
		return nil
	})
	return devices
}

func mountDev(extra []device) error {
	if err := system.Mount("tmpfs", "/dev", "tmpfs", unix.MS_NOSUID|unix.MS_STRICTATIME, "mode=755,size=65536k"); err != nil {
		return err
	}
	defer unix.Umask(unix.Umask(0))
	for _, node := range append([]device{
		character("null", 1, 3), character("zero", 1, 5), character("full", 1, 7),
		character("random", 1, 8), character("urandom", 1, 9), character("tty", 5, 0),
	}, extra...) {
		path := "/dev/" + node.name
		if strings.Contains(node.name, "/") {
			if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
				return err
			}
		}
		if err := unix.Mknod(path, node.mode, int(node.number)); err != nil && !errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("make %s: %w", path, err)
		}
	}
	return errors.Join(
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
		os.Symlink("/proc/kcore", "/dev/core"),
		os.Symlink("pts/ptmx", "/dev/ptmx"),
		system.Mount("devpts", "/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620,gid=5"),
		system.Mount("mqueue", "/dev/mqueue", "mqueue", inert, ""),
	)
}

// masks are those of the kubelet's masked and read-only paths that this kernel has.
type masks struct {
	files, directories, readOnly []string
}

func findMasks() (found masks) {
	for _, path := range []string{
		"/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats",
		"/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats", "/sys/firmware",
		"/sys/devices/virtual/powercap",
	} {
		if info, err := os.Stat(path); err == nil && info.IsDir() {
			found.directories = append(found.directories, path)
		} else if err == nil {
			found.files = append(found.files, path)
		}
	}
	for _, path := range []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"} {
		if _, err := os.Stat(path); err == nil {
			found.readOnly = append(found.readOnly, path)
		}
	}
	return found
}

// mountProc is left to the child, because /proc shows the PID namespace of whoever mounts it.
func mountProc(program *spawn.Program, masked masks) {
	program.Mount("proc", "/proc", "proc", inert)
	for _, path := range masked.readOnly {
		program.Mount(path, path, "", unix.MS_BIND)
		program.Mount(path, path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|inert)
	}
	for _, path := range masked.files {
		program.Mount("/dev/null", path, "", unix.MS_BIND)
	}
	for _, path := range masked.directories {
		program.Mount("tmpfs", path, "tmpfs", unix.MS_RDONLY)
	}
}
