//go:build integration

package daemon

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/devcluster"
	devimages "github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/internal/host/config"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

const (
	bundleVariable = "HOSTD_TEST_BUNDLE"
	patience       = 4 * time.Minute
	glance         = 100 * time.Millisecond
)

// isolated runs the test again in a network namespace of its own, and reports whether this is that run.
func isolated(t *testing.T) bool {
	if os.Getenv(bundleVariable) != "" {
		loopback, err := netlink.LinkByName("lo")
		require.NoError(t, err)
		require.NoError(t, netlink.LinkSetUp(loopback))
		return true
	}
	// Whatever has to be downloaded is cached while there is still a network.
	_, err := devimages.Busybox(t.Context())
	require.NoError(t, err)
	again := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	again.Env = append(os.Environ(), bundleVariable+"="+qemutest.Bundle(t))
	again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	output, err := again.CombinedOutput()
	t.Log(string(output))
	require.NoError(t, err)
	return false
}

// rig is a daemon on real VMs, images and network, with the test for its leader. No controller
// answers, so the daemon never joins, and its API is served on loopback without TLS.
type rig struct {
	t        *testing.T
	settings *config.Settings
	logger   *slog.Logger
	image    string
	client   hostv1.HostClient
	stop     func()
	sequence uint64

	mu      sync.Mutex
	reports map[string]*hostv1.PodReport
}

func newRig(t *testing.T) *rig {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	r := &rig{t: t, settings: config.New(), logger: slog.New(slog.NewTextHandler(t.Output(), nil)), image: server.Listener.Addr().String() + "/busybox:1"}
	busybox, err := devimages.Busybox(t.Context())
	require.NoError(t, err)
	reference, err := name.ParseReference(r.image)
	require.NoError(t, err)
	require.NoError(t, remote.Write(reference, busybox))

	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "token"), []byte("token"), 0o600))
	require.NoError(t, r.settings.Flags().Parse([]string{
		"--config=/dev/null", "--name=host-1", "--address=127.0.0.1", "--controllers=127.0.0.1:7444",
		"--join-token-file=" + dir + "/token", "--ca-fingerprint=sha256:" + strings.Repeat("0", 64),
		"--state-dir=" + dir + "/state", "--log-dir=" + dir + "/pods", "--log-max-size=64Ki", "--log-max-files=100",
		"--cpu=4", "--memory=2Gi", "--disk=10Gi", "--insecure-registry=" + server.Listener.Addr().String(),
		"--bundle=" + os.Getenv(bundleVariable), "--cgroup-parent=" + qemutest.CgroupParent, "--allow-emulation", "--warm-vms=1",
	}))
	require.NoError(t, r.settings.Load(func(string) (string, bool) { return "", false }))
	t.Cleanup(func() {
		r.stop()
		assert.NoError(t, Cleanup(context.Background(), r.settings, r.logger))
	})
	r.start()
	return r
}

func (r *rig) start() {
	ctx, cancel := context.WithCancel(context.Background())
	d, server := newDaemon(r.settings, r.logger), grpc.NewServer(grpc.WaitForHandlers(true))
	var running sync.WaitGroup
	r.stop = func() { server.Stop(); cancel(); running.Wait() }
	failed := make(chan error, 1)
	running.Go(func() { failed <- d.run(ctx) })
	for !errors.Is(d.ready.get(), errNotJoined) {
		select {
		case err := <-failed:
			require.FailNow(r.t, "the daemon stopped", "%v", err)
		case <-time.After(glance):
		}
	}
	<-d.machines.tried
	require.Empty(r.t, d.info().Problem)
	d.host.SetInfo(d.info())

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(r.t, err)
	hostv1.RegisterHostServer(server, d.host)
	running.Go(func() { _ = server.Serve(listener) })
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	require.NoError(r.t, err)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	r.client, r.reports = hostv1.NewHostClient(conn), map[string]*hostv1.PodReport{}
	watch, err := r.client.Watch(ctx, &hostv1.WatchRequest{Epoch: 1})
	require.NoError(r.t, err)
	running.Go(func() {
		for page, err := watch.Recv(); err == nil; page, err = watch.Recv() {
			r.mu.Lock()
			for _, report := range page.Pods {
				r.reports[report.Uid] = report
			}
			r.mu.Unlock()
		}
	})
}

func (r *rig) pod(number int, policy podv1.RestartPolicy, script string) *podv1.Pod {
	// The size of the trial guest, whose template is there already.
	machine := &podv1.Machine{Vcpus: 1, MemoryBytes: 384 << 20, DiskBytes: 1 << 30}
	machine.Charge = &podv1.Resources{MilliCpu: 1000, MemoryBytes: machine.MemoryBytes + 128<<20, Pods: 1}
	return &podv1.Pod{
		Uid: fmt.Sprintf("%08x-0000-0000-0000-%012x", os.Getpid(), number), Namespace: "default", Name: fmt.Sprint("pod-", number),
		Machine: machine, RestartPolicy: policy,
		Network: &podv1.Network{Address: fmt.Sprint("10.208.0.", number), Hostname: "pod"},
		Volumes: []*podv1.Volume{{Name: "data", Source: &podv1.Volume_EmptyDir{EmptyDir: &podv1.EmptyDir{}}}},
		Containers: []*podv1.Container{{
			Name: "main", Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR,
			Image:   &podv1.Image{Reference: r.image, PullPolicy: podv1.PullPolicy_PULL_POLICY_ALWAYS},
			Command: []string{"sh", "-c", script},
			Mounts:  []*podv1.Mount{{Volume: "data", Path: "/data"}},
		}},
	}
}

func (r *rig) ensure(pod *podv1.Pod) {
	r.sequence++
	_, err := r.client.EnsurePod(r.t.Context(), &hostv1.EnsurePodRequest{Order: &hostv1.Order{Epoch: 1, Sequence: r.sequence}, Generation: 1, Pod: pod})
	require.NoError(r.t, err)
}

func (r *rig) awaitState(pod *podv1.Pod, state hostv1.VMState) (report *hostv1.PodReport) {
	r.t.Helper()
	require.EventuallyWithT(r.t, func(t *assert.CollectT) {
		r.mu.Lock()
		defer r.mu.Unlock()
		report = r.reports[pod.Uid]
		assert.Equal(t, state, report.GetVmState(), "%v", report)
	}, patience, glance)
	return report
}

func (r *rig) log(pod *podv1.Pod, run uint32) (string, error) {
	stream, err := r.client.ReadLog(r.t.Context(), &hostv1.ReadLogRequest{Uid: pod.Uid, Container: "main", Run: run})
	var text strings.Builder
	for err == nil {
		var piece *hostv1.ReadLogResponse
		piece, err = stream.Recv()
		text.Write(piece.GetText())
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return text.String(), err
}

func (r *rig) awaitLog(pod *podv1.Pod, run uint32, want string) {
	r.t.Helper()
	require.EventuallyWithT(r.t, func(t *assert.CollectT) {
		text, err := r.log(pod, run)
		require.NoError(t, err)
		assert.True(t, strings.Contains(text, want), "the log lacks %q", want)
	}, patience, glance)
}

// exec returns the exit code of a script.
func (r *rig) exec(pod *podv1.Pod, script string) (int32, error) {
	stream, err := r.client.Stream(r.t.Context())
	require.NoError(r.t, err)
	target := &podv1.StreamTarget{Kind: &podv1.StreamTarget_Exec_{Exec: &podv1.StreamTarget_Exec{Container: "main", Command: []string{"sh", "-c", script}}}}
	require.NoError(r.t, stream.Send(&hostv1.StreamRequest{Kind: &hostv1.StreamRequest_Open_{Open: &hostv1.StreamRequest_Open{Uid: pod.Uid, Target: target}}}))
	for {
		output, err := stream.Recv()
		if _, exited := output.GetKind().(*podv1.StreamOutput_ExitCode); exited || err != nil {
			return output.GetExitCode(), err
		}
	}
}

// vmm returns the process ID of a pod's QEMU, or zero.
func vmm(pod *podv1.Pod) int {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if vm, _ := devcluster.VMAt(dir); string(vm.Pod) == pod.Uid {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			return pid
		}
	}
	return 0
}

func (r *rig) signal(pod *podv1.Pod, signal syscall.Signal) {
	pid := vmm(pod)
	require.NotZero(r.t, pid)
	require.NoError(r.t, syscall.Kill(pid, signal))
}
