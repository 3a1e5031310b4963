// Package qemu runs microVMs that outlive the process that started them.
package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/snapshot"
)

// DefaultCgroupParent is where VMs' cgroups go unless Config says otherwise.
const DefaultCgroupParent = "/vmpool"

// Config is the settings of a Launcher.
type Config struct {
	// StateDir gets the subdirectories bundles and qemu. One Launcher at a time may use it.
	StateDir string
	// Bundle is the directory of the bundle for new VMs.
	Bundle string
	// AllowEmulation lets VMs run without KVM, and so without a security boundary.
	AllowEmulation bool
	// CPUModel is the QEMU model that guests see. Empty means all that the accelerator can give.
	CPUModel string
	// ColdBoot boots every VM instead of cloning a template.
	ColdBoot bool
	// FirstTemplateBytes is the RAM of the one-vCPU VM that tests the accelerator, and then serves
	// as a template. Zero means that of a pod that states no resources.
	FirstTemplateBytes int64
	// Contained says that this process runs in a privileged container that shares the node's PID
	// namespace, or in a systemd unit, and that VMs are to live outside it.
	Contained bool
	// CgroupParent is the parent of each VM's cgroup: from the root of each hierarchy if it is
	// absolute, else from the node's own cgroup.
	CgroupParent string
	// DiskBytesPerSecond and DiskIOPS cap all the disks of a new VM together. Zero means no cap.
	DiskBytesPerSecond, DiskIOPS int64
	// Store is where snapshots are. Without one, VMs can be neither saved nor restored.
	Store *snapshot.Store
	// Keeper, if set, holds every VM but those of templates, which run no pod.
	Keeper Keeper

	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Keeper pauses VMs from outside.
type Keeper interface {
	// Mark is the supplementary group by which it finds them.
	Mark() uint32
	// Admit returns once a new QEMU may run its guest.
	Admit(ctx context.Context, pid int) error
}

// layout is a state directory.
type layout string

func (s layout) bundles() string    { return filepath.Join(string(s), "bundles") }
func (s layout) templates() string  { return filepath.Join(string(s), "qemu", "templates") }
func (s layout) blankDisks() string { return filepath.Join(string(s), "qemu", "blank-disks") }
func (s layout) bases() string      { return filepath.Join(string(s), "qemu", "bases") }
func (s layout) probe() string      { return filepath.Join(string(s), "qemu", "accelerator.json") }

// links has a link to each VM's directory, by which their records are found.
func (s layout) links() string { return filepath.Join(string(s), "qemu", "vms") }

// scratch has the VMs and files that mean nothing after a restart.
func (s layout) scratch() string { return filepath.Join(string(s), "qemu", "scratch") }

// Launcher starts, finds and destroys VMs. It is safe for concurrent use on different VMs.
type Launcher struct {
	config   Config
	state    layout
	log      *slog.Logger
	metrics  *metrics
	bundle   *bundle.Bundle
	node     *confine.Node
	jail     *confine.Jail
	cgroups  *confine.Cgroups
	platform platform

	templates  *templates
	blankDisks sync.Mutex
	holds      holds
	turns      turns
	collectNow chan struct{}

	// background ends at Close. Work that several callers wait for runs under it.
	background context.Context
	stop       context.CancelFunc
	workers    sync.WaitGroup
}

// NewLauncher installs the bundle and chooses the accelerator, which takes a boot the first time.
// It needs root. ctx bounds only this call.
func NewLauncher(ctx context.Context, config Config) (_ *Launcher, err error) {
	if config.StateDir == "" {
		return nil, errors.New("no state directory is set")
	}
	if config.DiskBytesPerSecond < 0 || config.DiskIOPS < 0 {
		return nil, errors.New("a cap on disk I/O cannot be negative")
	}
	if err := CheckCPUModel(config.CPUModel); err != nil {
		return nil, err
	}
	state, err := filepath.Abs(config.StateDir)
	if err != nil {
		return nil, err
	}
	l := &Launcher{config: config, state: layout(state), log: cmp.Or(config.Logger, slog.Default()), metrics: newMetrics(config.Registerer)}
	l.templates, l.collectNow = newTemplates(l), make(chan struct{}, 1)
	l.background, l.stop = context.WithCancel(context.WithoutCancel(ctx))
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	if err := l.open(ctx); err != nil {
		return nil, err
	}
	if l.platform, err = l.choosePlatform(ctx); err != nil {
		return nil, err
	}
	if l.Accelerator() == Emulation {
		// QEMU inherits this. It asks for huge pages for blocks of which it uses a fraction.
		_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0)
	}
	l.metrics.info.WithLabelValues(string(l.Accelerator()), l.bundle.QEMUVersion, l.bundle.KernelRelease).Set(1)
	l.workers.Go(l.collectPeriodically)
	return l, nil
}

func (l *Launcher) open(ctx context.Context) error {
	source, err := bundle.Open(l.config.Bundle)
	if err != nil {
		return err
	}
	if source.Architecture != runtime.GOARCH {
		return fmt.Errorf("the bundle at %s is for %s, and this machine is %s", source.Dir, source.Architecture, runtime.GOARCH)
	}
	if err := checkAgent(source); err != nil {
		return fmt.Errorf("the bundle at %s: %w", source.Dir, err)
	}
	for _, dir := range []string{l.state.bundles(), l.state.templates(), l.state.bases(), l.state.blankDisks(), l.state.links(), l.state.scratch()} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	if l.bundle, err = source.Install(l.state.bundles()); err != nil {
		return err
	}
	if l.node, err = confine.OpenNode(l.config.Contained); err != nil {
		return err
	}
	if l.jail, err = l.newJail(l.bundle); err != nil {
		return err
	}
	if l.cgroups, err = confine.OpenCgroups(l.node, cmp.Or(l.config.CgroupParent, DefaultCgroupParent)); err != nil {
		return err
	}
	return l.clearScratch(ctx)
}

func (l *Launcher) newJail(b *bundle.Bundle) (*confine.Jail, error) {
	devices := []string{"null", "urandom"}
	if hasKVM() {
		devices = append(devices, "kvm")
	}
	return confine.NewJail(l.node, b.Dir, bundle.LibraryDir, devices...)
}

// Close ends the launcher's own work, such as the building of templates. VMs keep running.
func (l *Launcher) Close() {
	l.templates.close()
	l.stop()
	l.workers.Wait()
	if l.jail != nil {
		l.jail.Close()
	}
	if l.node != nil {
		l.node.Close()
	}
}

// Accelerator returns what new VMs run on.
func (l *Launcher) Accelerator() Accelerator { return l.platform.Accelerator }

// BundleDigest names the bundle of new VMs. Hosts share templates only if it is the same.
func (l *Launcher) BundleDigest() string { return l.bundle.Digest }

// GuestKernel returns the release of new VMs' kernel.
func (l *Launcher) GuestKernel() string { return l.bundle.KernelRelease }
