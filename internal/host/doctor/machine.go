package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/host/capacity"
	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/internal/qemu"
)

// scarceBytes is about what the bundle, one template and one image take.
const scarceBytes = 2 << 30

var quiet = slog.New(slog.DiscardHandler)

func checkUser(context.Context, *config.Settings) finding {
	if uid := os.Geteuid(); uid != 0 {
		return fail(fmt.Errorf("running as user %d", uid), "run hostd as root: it makes taps, routes and cgroups")
	}
	return pass("root")
}

// existing returns dir, or the nearest of its parents that exists.
func existing(dir string) string {
	for {
		if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
			return dir
		}
		dir = filepath.Dir(dir)
	}
}

func writable(dir string) error {
	file, err := os.CreateTemp(existing(dir), ".hostd-doctor")
	if err != nil {
		return err
	}
	return errors.Join(file.Close(), os.Remove(file.Name()))
}

func checkStateDir(_ context.Context, s *config.Settings) finding {
	var stat unix.Statfs_t
	err := writable(s.StateDir)
	if err == nil {
		err = unix.Statfs(existing(s.StateDir), &stat)
	}
	free := stat.Bavail * uint64(stat.Frsize)
	switch {
	case err != nil:
		return fail(err, "set state-dir to a directory that root can write")
	case stat.Flags&unix.ST_NOEXEC != 0:
		return fail(fmt.Errorf("%s is mounted noexec, and QEMU runs from there", s.StateDir), "remount it with exec, or set state-dir to another file system")
	case stat.Type == unix.TMPFS_MAGIC:
		return warn(s.StateDir+" is in memory, so the host's key and records are lost at a reboot", "set state-dir to a directory on a disk")
	case free < scarceBytes:
		return warn(fmt.Sprintf("only %dMi is free in %s", free>>20, s.StateDir), "free some space, or set state-dir to a larger file system")
	}
	return pass("%s, %dGi free", s.StateDir, free>>30)
}

func checkLogDir(_ context.Context, s *config.Settings) finding {
	if err := writable(s.Logs.Dir); err != nil {
		return fail(err, "set log-dir to a directory that root can write")
	}
	if s.SharesLogDirWithKubelet() {
		return warn("this node's kubelet deletes the logs of pods that it does not know from "+s.Logs.Dir,
			"set log-dir to /var/log/vmpool/pods and log-link-dir to /var/log/containers")
	}
	if err := writable(s.Logs.LinkDir); err != nil {
		return warn(err.Error(), "set log-link-dir to a directory that root can write, or log shippers will not find the logs")
	}
	return pass("%s", s.Logs.Dir)
}

func checkCapacity(_ context.Context, s *config.Settings) finding {
	machine, err := capacity.Detect(existing(s.StateDir))
	if err != nil {
		return fail(err, "set state-dir to a directory that root can read")
	}
	offer, err := s.Capacity.Offer(machine)
	if err != nil {
		return fail(err, "change that setting")
	}
	if offer.SetAside.MemoryBytes > machine.MemoryBytes {
		return warn(fmt.Sprintf("memory is %dMi, and the machine has %dMi", offer.SetAside.MemoryBytes>>20, machine.MemoryBytes>>20),
			"lower memory; to offer more than there is on purpose, set memory-overcommit")
	}
	offered := offer.Offered
	return pass("offers %dm of CPU, %dMi of memory, %dGi of disk, %d pods", offered.MilliCpu, offered.MemoryBytes>>20, offered.DiskBytes>>30, offered.Pods)
}

func checkBundle(_ context.Context, s *config.Settings) finding {
	const remedy = "install hostd's package again, or set bundle to the lib/vmpool/bundle that came with this hostd"
	found, err := bundle.Open(s.VMs.Bundle)
	switch {
	case err != nil:
		return fail(err, remedy)
	case !found.Whole():
		return fail(fmt.Errorf("files of %s are missing or cut short", found.Dir), remedy)
	case found.Architecture != runtime.GOARCH:
		return fail(fmt.Errorf("%s is for %s, and this machine is %s", found.Dir, found.Architecture, runtime.GOARCH), remedy)
	}
	return pass("QEMU %s, guest kernel %s", found.QEMUVersion, found.KernelRelease)
}

func checkCgroups(_ context.Context, s *config.Settings) finding {
	if err := qemu.CheckCgroups(s.VMs); err != nil {
		return fail(err, "mount the cpu and memory cgroup controllers; in a container, run privileged in the node's PID namespace and set contained")
	}
	return pass("VMs can be capped under %s", s.VMs.CgroupParent)
}

// withScratch lends a directory on the state directory's file system.
func withScratch(s *config.Settings, use func(dir string) finding) finding {
	dir, err := os.MkdirTemp(existing(s.StateDir), ".hostd-doctor")
	if err != nil {
		return warn("not checked: "+err.Error(), "fix state-dir first")
	}
	defer os.RemoveAll(dir)
	return use(dir)
}

// checkVirtualisation boots a guest, since /dev/kvm can exist and be of no use.
func checkVirtualisation(ctx context.Context, s *config.Settings) finding {
	const getKVM = "turn on VT-x or AMD-V in the firmware (in a cloud, nested virtualisation) and load kvm_intel or kvm_amd"
	if err := qemu.CheckKVM(); err != nil && !s.VMs.AllowEmulation {
		return fail(err, getKVM+"; for trials only, set allow-emulation")
	}
	for _, before := range []check{{"user", checkUser}, {"bundle", checkBundle}, {"cgroups", checkCgroups}} {
		if before.run(ctx, s).verdict == failed {
			return warn("not checked", "fix "+before.name+" first")
		}
	}
	return withScratch(s, func(dir string) finding {
		vms := s.VMs
		vms.StateDir, vms.Logger, vms.Registerer = dir, quiet, prometheus.NewRegistry()
		launcher, err := qemu.NewLauncher(ctx, vms)
		if err != nil {
			return fail(err, getKVM+"; for trials only, set allow-emulation")
		}
		defer launcher.Close()
		if launcher.Accelerator() != qemu.KVM {
			return warn("a guest boots only under emulation, which is slow and no security boundary", getKVM)
		}
		return pass("a guest boots under KVM")
	})
}

func checkRegistries(_ context.Context, s *config.Settings) finding {
	return withScratch(s, func(dir string) finding {
		images := s.Images
		images.Dir, images.Logger, images.Registerer = dir, quiet, prometheus.NewRegistry()
		store, err := image.Open(images)
		if err != nil {
			return fail(err, "check registry-mirror, registry-ca-file and insecure-registry")
		}
		defer store.Close()
		return pass("settings are valid")
	})
}
