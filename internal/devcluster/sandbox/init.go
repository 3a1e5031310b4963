package sandbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// machineWide are the kernel settings that a kubelet changes at its start, with the values that it
// wants. They have no namespace, so a sandbox sees plain files in their place.
var machineWide = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// becomeInit furnishes the new namespaces and then sleeps as their PID 1. It returns only on failure.
func becomeInit() error {
	var config Config
	if err := json.NewDecoder(os.Stdin).Decode(&config); err != nil {
		return err
	}
	sleep, err := exec.LookPath("sleep")
	if err != nil {
		return err
	}
	if err := unix.Sethostname([]byte(config.Hostname)); err != nil {
		return err
	}
	if err := MountProc(); err != nil {
		return err
	}
	for _, step := range []func(Config) error{mountSys, mountDisk, writeSettings} {
		if err := step(config); err != nil {
			return err
		}
	}
	// A kubelet needs mounts to propagate between it and its containers.
	if err := mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return err
	}
	if err := os.Chdir("/"); err != nil {
		return err
	}
	signal.Ignore(unix.SIGCHLD) // the kernel then reaps orphans, also after exec
	unix.CloseOnExec(unix.Stderr)
	return unix.Exec(sleep, []string{"sleep", "infinity"}, nil)
}

// MountProc cuts a new mount namespace off from its parent, and mounts the caller's own /proc.
func MountProc() error {
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	return mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "")
}

// mountSys gives the sandbox a /sys that shows its own network devices and cgroups.
func mountSys(config Config) error {
	if err := config.Cgroup.becomeRoot(); err != nil {
		return err
	}
	// Programs find cgroups in the mount table, where the real machine's must not linger.
	if err := unix.Unmount("/sys", unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount /sys: %w", err)
	}
	if err := mount("sysfs", "/sys", "sysfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	return config.Cgroup.mountAsRoot()
}

func mountDisk(config Config) error {
	shared := map[string]*os.File{}
	for _, path := range config.Shared {
		dir, err := os.Open(path)
		if err != nil {
			return err
		}
		defer dir.Close()
		shared[path] = dir
	}
	// Relative names need no quoting in overlay options, and work once Dir is hidden.
	if err := errors.Join(os.MkdirAll(config.Dir, 0o755), os.Chdir(config.Dir)); err != nil {
		return err
	}
	for _, path := range append([]string{"/etc"}, config.Overlays...) {
		upper, work := "."+path, "overlay-work"+path
		if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o700)); err != nil {
			return err
		}
		if err := mount("overlay", path, "overlay", 0, "lowerdir="+path+",upperdir="+upper+",workdir="+work); err != nil {
			return fmt.Errorf("%w (%s must be on a file system that can hold an overlay, such as ext4 or XFS)", err, config.Dir)
		}
	}
	for _, path := range []string{"/var/lib", "/var/log"} {
		if slices.Contains(config.Overlays, path) {
			continue
		}
		if err := os.MkdirAll("."+path, 0o755); err != nil {
			return err
		}
		if err := mount("."+path, path, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	if err := mount("tmpfs", "/run", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755"); err != nil {
		return err
	}
	for _, path := range config.Shared {
		if err := reveal(shared[path], path); err != nil {
			return err
		}
	}
	return nil
}

// reveal mounts an open directory at its old path, if another mount has hidden it.
func reveal(dir *os.File, path string) error {
	original, err := dir.Stat()
	if err != nil {
		return err
	}
	if current, err := os.Stat(path); err == nil && os.SameFile(original, current) {
		return nil
	}
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	return mount(fmt.Sprintf("/proc/self/fd/%d", dir.Fd()), path, "", unix.MS_BIND, "")
}

func writeSettings(config Config) error {
	for path, content := range config.Files {
		if err := replaceFile(path, content); err != nil {
			return err
		}
	}
	for name, value := range config.Sysctls {
		if err := os.WriteFile(filepath.Join("/proc/sys/net", name), []byte(value), 0); err != nil {
			return err
		}
	}
	for name, value := range machineWide {
		if err := cover(filepath.Join("/proc/sys", name), value+"\n"); err != nil {
			return err
		}
	}
	if config.OwnBootID {
		id, err := os.ReadFile("/proc/sys/kernel/random/uuid")
		if err != nil {
			return err
		}
		if err := cover("/proc/sys/kernel/random/boot_id", string(id)); err != nil {
			return err
		}
	}
	for _, device := range config.HiddenDevices {
		if err := cover(device, ""); err != nil {
			return err
		}
	}
	return nil
}

// cover mounts a plain file over path, if there is one.
func cover(path, content string) error {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	standIn := filepath.Join("/run/stand-ins", path)
	if err := replaceFile(standIn, content); err != nil {
		return err
	}
	return mount(standIn, path, "", unix.MS_BIND, "")
}

// replaceFile does not follow a link at path: /etc/resolv.conf is often one.
func replaceFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}

func mount(source, target, filesystem string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, filesystem, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}
