//go:build integration

package qemu_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

const patience = 5 * time.Minute

// sharedState returns the state directory of qemutest's launcher.
func sharedState(t testing.TB) string {
	qemutest.Launcher(t)
	return filepath.Join(filepath.Dir(qemutest.Bundle(t)), "state")
}

const ownStatePrefix = "a long, long=name "

var sweepOnce sync.Once

// sweep removes the VMs and state directories that a killed run left in dir.
func sweep(t testing.TB, dir string) {
	left, err := filepath.Glob(filepath.Join(dir, ownStatePrefix+"*"))
	require.NoError(t, err)
	for _, state := range left {
		require.NoError(t, errors.Join(qemu.DestroyAll(t.Context(), state), os.RemoveAll(state)))
	}
}

// ownState returns the settings for a state directory with an awkward name. To save a copy and a
// boot, it starts with the shared one's bundle, accelerator and smallest template.
func ownState(t testing.TB) qemu.Config {
	shared := sharedState(t)
	sweepOnce.Do(func() { sweep(t, filepath.Dir(shared)) })
	state, err := os.MkdirTemp(filepath.Dir(shared), strings.Repeat(ownStatePrefix, 8))
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, errors.Join(qemu.DestroyAll(context.Background(), state), os.RemoveAll(state)))
	})
	require.NoError(t, os.MkdirAll(state+"/qemu/templates", 0o700))
	dir := t.TempDir()
	require.NoError(t, qemutest.Start(t, qemu.Spec{Dir: dir}).Kill())
	for _, name := range []string{"bundles", "qemu/accelerator.json", "qemu/templates/" + record(t, dir).Template} {
		out, err := exec.Command("cp", "--archive", "--link", filepath.Join(shared, name), filepath.Join(state, name)).CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	return qemu.Config{StateDir: state, Bundle: qemutest.Bundle(t), AllowEmulation: true, CgroupParent: qemutest.CgroupParent}
}

// host is a launcher on a state directory from ownState.
type host struct {
	*qemu.Launcher
	t       testing.TB
	state   string
	metrics *prometheus.Registry
	machine *podv1.Machine
}

func openHost(t testing.TB, config qemu.Config) host {
	metrics := prometheus.NewRegistry()
	config.Registerer = metrics
	launcher, err := qemu.NewLauncher(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(launcher.Close)
	return host{launcher, t, config.StateDir, metrics, qemutest.Machine()}
}

func (h host) spec(id string) qemu.Spec {
	return qemu.Spec{ID: id, Dir: filepath.Join(h.state, "vms", id), Machine: proto.CloneOf(h.machine)}
}

func (h host) start(id string) *qemu.VM {
	vm, err := h.Start(h.t.Context(), h.spec(id))
	require.NoError(h.t, err)
	return vm
}

// count returns a counter's value, or how many observations a histogram has.
func (h host) count(name string) (total int) {
	families, err := h.metrics.Gather()
	require.NoError(h.t, err)
	for _, family := range families {
		for _, metric := range family.Metric {
			if family.GetName() == name {
				total += int(metric.GetCounter().GetValue()) + int(metric.GetHistogram().GetSampleCount())
			}
		}
	}
	return total
}

func record(t testing.TB, dir string) qemu.Record {
	r, err := qemu.ReadRecord(dir)
	require.NoError(t, err)
	return r
}

func procFile(t testing.TB, pid int, name string) string {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	require.NoError(t, err)
	return string(content)
}

func procLink(t testing.TB, pid int, name string) string {
	target, err := os.Readlink(fmt.Sprintf("/proc/%d/%s", pid, name))
	require.NoError(t, err)
	return target
}

func awaitEnd(t testing.TB, vm *qemu.VM) {
	select {
	case <-vm.Done():
	case <-time.After(patience):
		t.Fatal("the VM's end was not noticed")
	}
}

// busyboxDisk returns an image disk with busybox, and whatever else is in root.
func busyboxDisk(t testing.TB, root string) string {
	unpacked, err := debs.Unpack(t.Context(), "busybox-static")
	require.NoError(t, err)
	busybox, err := os.ReadFile(unpacked + "/bin/busybox")
	if err != nil {
		busybox, err = os.ReadFile(unpacked + "/usr/bin/busybox")
	}
	require.NoError(t, err)
	require.NoError(t, errors.Join(os.MkdirAll(root+"/bin", 0o755), os.WriteFile(root+"/bin/busybox", busybox, 0o755), os.Symlink("busybox", root+"/bin/sh")))
	return imagetest.Disk(t, root)
}

var errRunning = errors.New("the container runs")

// runShell starts a privileged container with a disk volume at /data, and returns the session.
func runShell(t testing.TB, vm *qemu.VM, image string) *guestlink.Client {
	session := qemutest.Prepare(t, vm, "test")
	disk, err := vm.AttachDisk(t.Context(), image, imagetest.Filesystem)
	require.NoError(t, err)
	require.NoError(t, session.Sync(t.Context(), &guestv1.Sync{
		Pod: &podv1.Pod{
			Uid: "uid", Name: "test", RestartPolicy: podv1.RestartPolicy_RESTART_POLICY_NEVER, GracePeriod: durationpb.New(time.Second),
			Network: &podv1.Network{Address: qemutest.Address, Hostname: "test"},
			Volumes: []*podv1.Volume{{Name: "data", Source: &podv1.Volume_EmptyDir{EmptyDir: &podv1.EmptyDir{}}}},
			Containers: []*podv1.Container{{
				Name: "main", Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR, Image: &podv1.Image{Reference: "busybox"},
				Command: []string{"/bin/busybox", "sleep", "9999"}, Security: &podv1.Security{Privileged: true},
				Mounts: []*podv1.Mount{{Volume: "data", Path: "/data"}},
			}},
		},
		Images: map[string]*guestv1.ContainerImage{"main": {
			Reference: "busybox", Outcome: &guestv1.ContainerImage_Disk{Disk: &guestv1.ImageDisk{Disk: disk, Name: "busybox", Id: "sha256:0"}},
		}},
	}))
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var last *podv1.Status
	err = session.Watch(ctx, func(update *guestv1.Update) error {
		if last = update.Status; len(last.GetContainers()) == 0 {
			return nil
		}
		if last.Containers[0].GetRunning() != nil {
			return errRunning
		}
		if message := last.Containers[0].GetWaiting().GetMessage(); message != "" {
			return errors.New(message)
		}
		return nil
	})
	require.ErrorIs(t, err, errRunning, "%v", last)
	return session
}

func startScript(t testing.TB, session *guestlink.Client, script string) *guestlink.Stream {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	stream, err := session.Stream(ctx, &podv1.StreamTarget{Kind: &podv1.StreamTarget_Exec_{
		Exec: &podv1.StreamTarget_Exec{Container: "main", Command: []string{"/bin/sh", "-ec", script}},
	}})
	require.NoError(t, err)
	t.Cleanup(func() { stream.Close() })
	return stream
}

// shell runs a script in runShell's container, and returns all that it prints.
func shell(t testing.TB, session *guestlink.Client, script string) string {
	stream := startScript(t, session, script)
	var output []byte
	for {
		piece, err := stream.Recv()
		require.NoError(t, err, "%s", output)
		if exit, ok := piece.Kind.(*podv1.StreamOutput_ExitCode); ok {
			require.Zero(t, exit.ExitCode, "%s", output)
			return string(output)
		}
		output = append(append(output, piece.GetStdout()...), piece.GetStderr()...)
	}
}
