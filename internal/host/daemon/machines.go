package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/fullvm"
	"github.com/vmpool/vmpool/internal/host/share"
	"github.com/vmpool/vmpool/internal/host/volumes"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	launcherRetry = time.Minute
	// launcherWait covers an ordinary restart. After an upgrade or a reboot the launcher boots a
	// trial guest, and the VMs that are already there do not wait for that.
	launcherWait = 3 * time.Second
)

// machines runs the workers' VMs on QEMU. A host that cannot start VMs, say because KVM has
// stopped working, still looks after those that it has.
type machines struct {
	config  qemu.Config
	sharer  *share.Sharer
	warm    *warmVMs
	fullVMs *fullvm.Host
	volumes *volumes.Store
	// tried is closed after the first attempt to open the launcher.
	tried chan struct{}

	mu       sync.Mutex
	launcher *qemu.Launcher
	problem  error
}

func newMachines(config qemu.Config) *machines {
	return &machines{config: config, tried: make(chan struct{}), problem: errors.New("hostd is booting a trial guest")}
}

func vmDir(stateDir, uid string) string { return filepath.Join(stateDir, "vms", uid) }

// open tries once to get ready to start VMs.
func (m *machines) open(ctx context.Context) {
	// A failed attempt must leave no metrics behind for the next to collide with.
	config, attempt := m.config, prometheus.NewRegistry()
	config.Registerer = attempt
	launcher, err := qemu.NewLauncher(ctx, config)
	if err == nil {
		m.config.Registerer.MustRegister(attempt)
	} else if ctx.Err() == nil {
		m.config.Logger.Error("cannot start VMs; `hostd doctor` says what to do", "error", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.launcher, m.problem = launcher, err
}

func (m *machines) keepOpening(ctx context.Context) {
	m.open(ctx)
	close(m.tried)
	for _, err := m.ready(); err != nil; _, err = m.ready() {
		select {
		case <-ctx.Done():
			return
		case <-time.After(launcherRetry):
			m.open(ctx)
		}
	}
}

func (m *machines) ready() (*qemu.Launcher, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.launcher, m.problem
}

func (m *machines) close() {
	if launcher, err := m.ready(); err == nil {
		launcher.Close()
	}
}

func (m *machines) describe(info *hostv1.HostInfo) error {
	launcher, err := m.ready()
	if err != nil {
		return err
	}
	info.Platform, info.Bundle, info.Templates = launcher.Platform(), launcher.BundleDigest(), launcher.Templates()
	info.Build = launcher.Build()
	info.GuestKernel, info.Accelerator = launcher.GuestKernel(), hostv1.Accelerator_ACCELERATOR_EMULATION
	if launcher.Accelerator() == qemu.KVM {
		info.Accelerator = hostv1.Accelerator_ACCELERATOR_KVM
	}
	return nil
}

// awaitReady waits out the first attempt to open the launcher.
func (m *machines) awaitReady(ctx context.Context) (*qemu.Launcher, error) {
	select {
	case <-m.tried:
		return m.ready()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// awaitRoom is awaitReady for the start of a pod's VM.
func (m *machines) awaitRoom(ctx context.Context) (*qemu.Launcher, error) {
	m.warm.MakeRoom()
	return m.awaitReady(ctx)
}

func (m *machines) spec(uid string, size *podv1.Machine, tap *os.File) qemu.Spec {
	return qemu.Spec{ID: uid, Dir: vmDir(m.config.StateDir, uid), Machine: size, Tap: tap, ExtraDisks: m.volumes.Paths(uid)}
}

func (m *machines) Start(ctx context.Context, uid string, size *podv1.Machine, tap *os.File, shared []*snapshotv1.Source) (worker.VM, error) {
	launcher, err := m.awaitRoom(ctx)
	if err != nil {
		return nil, err
	}
	return m.kindOf(size.DiskBoot != nil).start(ctx, launcher, m.spec(uid, size, tap), shared)
}

func (m *machines) Restore(ctx context.Context, uid string, size *podv1.Machine, tap *os.File, from worker.Restoration) (worker.VM, error) {
	launcher, err := m.awaitRoom(ctx)
	if err != nil {
		return nil, err
	}
	vm, err := launcher.Restore(ctx, m.spec(uid, size, tap), qemu.Restoration{Manifest: from.Manifest, Images: from.Images, Sole: !from.Fork})
	if err != nil {
		return nil, err
	}
	return m.kindOf(vm.IsPC()).adopt(vm, true), nil
}

func (m *machines) Receive(ctx context.Context, uid string, size *podv1.Machine, tap *os.File, from worker.Restoration, stream io.ReadWriteCloser) (worker.VM, error) {
	launcher, err := m.awaitRoom(ctx)
	if err != nil {
		return nil, err
	}
	return m.adapt(launcher.Receive(ctx, m.spec(uid, size, tap), qemu.Restoration{Manifest: from.Manifest, Images: from.Images}, stream))
}

func (m *machines) exportTemplate(ctx context.Context, lease *snapshot.Lease, shape *snapshotv1.TemplateShape) (snapshot.Digest, error) {
	launcher, err := m.awaitReady(ctx)
	if err != nil {
		return snapshot.Digest{}, err
	}
	return launcher.ExportTemplate(ctx, lease, shape)
}

func (m *machines) Attach(ctx context.Context, uid string) (worker.VM, error) {
	if launcher, err := m.ready(); err == nil {
		return m.adapt(launcher.Attach(ctx, vmDir(m.config.StateDir, uid)))
	}
	return m.adapt(qemu.Attach(vmDir(m.config.StateDir, uid), m.config.Logger))
}

func (m *machines) Destroy(ctx context.Context, uid string) error {
	if launcher, err := m.ready(); err == nil {
		return launcher.Destroy(ctx, vmDir(m.config.StateDir, uid))
	}
	return qemu.Destroy(ctx, m.config, vmDir(m.config.StateDir, uid))
}

func (m *machines) adapt(vm *qemu.VM, err error) (worker.VM, error) {
	switch {
	case errors.Is(err, qemu.ErrNotRunning):
		return nil, fmt.Errorf("%w: %w", worker.ErrNotRunning, err)
	case err != nil:
		return nil, err
	default:
		return m.kindOf(vm.IsPC()).adopt(vm, false), nil
	}
}

type qemuVM struct {
	*qemu.VM
	machines *machines
}

func (vm qemuVM) Capture(ctx context.Context) (worker.Capture, error) {
	launcher, err := vm.machines.awaitReady(ctx)
	if err != nil {
		return nil, err
	}
	capture, err := launcher.Capture(ctx, vm.VM)
	if err != nil {
		return nil, err
	}
	return qemuCapture{capture}, nil
}

type qemuCapture struct{ *qemu.Capture }

func (c qemuCapture) Put(ctx context.Context, lease *snapshot.Lease, previous snapshot.Digest) (worker.Captured, error) {
	saved, err := c.Capture.Put(ctx, lease, previous)
	return worker.Captured{Files: saved.Files, Requires: saved.Requires, Platform: saved.Platform}, err
}

func (vm qemuVM) Connect(ctx context.Context, _ func() *podv1.Status) (worker.Guest, error) {
	client, err := vm.VM.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return agent{client}, nil
}

func (vm qemuVM) Build() *snapshotv1.Build { return vm.VM.Build(vm.machines.config.StateDir) }

func (vm qemuVM) Usage() (worker.VMUsage, error) {
	usage, err := vm.VM.Usage()
	return worker.VMUsage{CPU: usage.CPU, MemoryBytes: usage.MemoryBytes, DiskBytes: usage.DiskBytes}, err
}

// agent is the guest that runs containers.
type agent struct{ *guestlink.Client }

func (a agent) Stream(ctx context.Context, target *podv1.StreamTarget) (worker.Stream, error) {
	stream, err := a.Client.Stream(ctx, target)
	if err != nil {
		return nil, err
	}
	return stream, nil
}
