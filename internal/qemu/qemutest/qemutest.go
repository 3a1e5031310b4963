// Package qemutest boots this checkout's guest in real VMs, for integration tests. It needs root.
package qemutest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/bundle/assemble"
	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/snapshot"
)

// CgroupParent is relative, so that VMs stay within the limits of whatever runs the tests.
const CgroupParent = "vmpool-test"

// Address is the guest's address after Prepare.
const Address = "10.208.0.2"

// workspace returns a directory in the cache for the package under test, which keeps its bundle
// and templates from one run to the next. It stays locked until the process ends.
var workspace = sync.OnceValues(func() (string, error) {
	cache, err := debs.CacheDir()
	if err != nil {
		return "", err
	}
	pkg, err := os.Getwd()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "qemutest", fmt.Sprintf("%.8x", sha256.Sum256([]byte(pkg))))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	lock, err := unix.Open(dir, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	return dir, unix.Flock(lock, unix.LOCK_EX)
})

var buildBundle = sync.OnceValues(func() (string, error) {
	dir, err := workspace()
	if err != nil {
		return "", err
	}
	options := assemble.Options{Guest: filepath.Join(dir, "guest"), Out: filepath.Join(dir, "bundle")}
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", options.Guest, "github.com/vmpool/vmpool/cmd/guest")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build the guest: %w: %s", err, strings.TrimSpace(string(out)))
	}
	_, err = assemble.Build(context.Background(), options)
	return options.Out, err
})

// Bundle returns the directory of a bundle with this checkout's guest.
func Bundle(t testing.TB) string {
	t.Helper()
	dir, err := buildBundle()
	require.NoError(t, err)
	return dir
}

var openStore = sync.OnceValues(func() (*snapshot.Store, error) {
	dir, err := workspace()
	if err != nil {
		return nil, err
	}
	store, err := snapshot.Open(filepath.Join(dir, "store"), snapshot.Options{})
	if err != nil {
		return nil, err
	}
	return store, store.Collect(context.Background())
})

// Store returns the store of the shared launcher. What is not pinned there goes at the next run.
func Store(t testing.TB) *snapshot.Store {
	t.Helper()
	store, err := openStore()
	require.NoError(t, err)
	return store
}

var openLauncher = sync.OnceValues(func() (*qemu.Launcher, error) {
	bundle, err := buildBundle()
	if err != nil {
		return nil, err
	}
	store, err := openStore()
	if err != nil {
		return nil, err
	}
	state := filepath.Join(filepath.Dir(bundle), "state")
	// A run that was killed leaves its VMs.
	if err := qemu.DestroyAll(context.Background(), state); err != nil {
		return nil, err
	}
	return qemu.NewLauncher(context.Background(), qemu.Config{
		StateDir: state, Bundle: bundle, AllowEmulation: true, CgroupParent: CgroupParent, FirstTemplateBytes: Machine().MemoryBytes,
		Store: store,
	})
})

// Launcher returns the launcher that a package's tests share.
func Launcher(t testing.TB) *qemu.Launcher {
	t.Helper()
	launcher, err := openLauncher()
	require.NoError(t, err)
	return launcher
}

// Machine returns the size whose template is always there.
func Machine() *podv1.Machine {
	return &podv1.Machine{Vcpus: 1, MemoryBytes: 256 << 20, DiskBytes: 1 << 30}
}

// Start starts a VM that is destroyed when the test ends. If the test fails, its console is
// logged. Whatever spec leaves empty gets a default.
func Start(t testing.TB, spec qemu.Spec) *qemu.VM {
	t.Helper()
	launcher := Launcher(t)
	if spec.ID == "" {
		spec.ID = t.Name()
	}
	if spec.Dir == "" {
		spec.Dir = t.TempDir()
	}
	if spec.Machine == nil {
		spec.Machine = Machine()
	}
	t.Cleanup(func() { assert.NoError(t, launcher.Destroy(context.Background(), spec.Dir)) })
	vm, err := launcher.Start(t.Context(), spec)
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the guest's console:\n%s", vm.ConsoleTail())
		}
	})
	return vm
}

// Prepare connects to a VM's agent and readies it for its first Sync.
func Prepare(t testing.TB, vm *qemu.VM, hostname string) *guestlink.Client {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	session, err := vm.Connect(ctx)
	require.NoError(t, err)
	t.Cleanup(func() { session.Close() })
	require.NoError(t, session.Prepare(ctx, &guestv1.Prepare{
		Now: timestamppb.Now(), RandomSeed: []byte(rand.Text() + rand.Text()), Hostname: hostname,
		Address: Address, Gateway: network.Gateway, GatewayMac: network.GatewayMAC, Mtu: 1450,
		WritableDisk: vm.WritableDisk(), ModulesDisk: vm.ModulesDisk(),
	}))
	return session
}
