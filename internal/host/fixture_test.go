package host

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/volumes"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/tracing/tracingtest"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	starting = hostv1.VMState_VM_STATE_STARTING
	running  = hostv1.VMState_VM_STATE_RUNNING
	down     = hostv1.VMState_VM_STATE_DOWN
	gone     = hostv1.VMState_VM_STATE_GONE
	never    = podv1.RestartPolicy_RESTART_POLICY_NEVER
)

// fixture is a host on fake VMs and a fake clock, with real records and logs.
type fixture struct {
	*world
	t        *testing.T
	dir      string
	process  *process
	host     *Host
	registry *prometheus.Registry
	order    records.Order
	lease    worker.Lease
	spans    tracingtest.Recorder
	// keepsVolumes counts from the next start.
	keepsVolumes bool
}

func withHost(t *testing.T, test func(*testing.T, *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		defer f.close()
		test(t, f)
	})
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, dir: t.TempDir(), order: records.Order{Epoch: 1}, spans: tracingtest.NewRecorder(), world: &world{
		changed:     make(chan struct{}),
		vms:         map[string]*fakeVM{},
		boots:       map[string]int{},
		starts:      map[string]int{},
		taps:        map[netip.Addr]*podv1.NetworkPolicy{},
		pins:        map[string]bool{},
		thaws:       map[string]int{},
		freeBytes:   10 << 30,
		diskReserve: 1 << 30,
	}}
	var err error
	f.elsewhere, err = snapshot.Open(t.TempDir(), snapshot.Options{})
	require.NoError(t, err)
	f.start()
	return f
}

func (f *fixture) close() {
	f.kill()
	require.NoError(f.t, f.elsewhere.Close())
}

func (f *fixture) start() {
	store, err := records.Open(filepath.Join(f.dir, "state"))
	require.NoError(f.t, err)
	f.process, f.registry = &process{world: f.world, stepsLeft: -1, reaped: make(chan struct{})}, prometheus.NewRegistry()
	holder, err := snapshots.Open(snapshots.Config{
		Limits:     snapshots.Limits{MaxSaves: 1, MaxFetches: 1, MinFreeBytes: 512 << 20, ScrubInterval: time.Hour, CollectInterval: 10 * time.Minute},
		Dir:        filepath.Join(f.dir, "state", "store"),
		Records:    store,
		Transfers:  f.process,
		FreeBytes:  f.process.FreeBytes,
		Logger:     slog.New(slog.DiscardHandler),
		Registerer: f.registry,
	})
	require.NoError(f.t, err)
	f.process.store = holder.Store()
	var disks *volumes.Store
	if f.keepsVolumes {
		disks, err = volumes.Open(volumes.Config{Records: store, Snapshots: holder, Logger: slog.New(slog.DiscardHandler)})
		require.NoError(f.t, err)
	}
	f.host, err = Start(Config{
		Workers: &worker.Environment{
			Machines: f.process, Images: f.process, Network: f.process, Records: store, Snapshots: holder,
			Stock:             f.process,
			Volumes:           disks,
			Lease:             &f.lease,
			Logs:              podlog.Layout{Dir: filepath.Join(f.dir, "pods"), LinkDir: filepath.Join(f.t.TempDir(), "containers"), MaxFileBytes: 1 << 20, MaxFiles: 3},
			LogBytesPerSecond: 64 << 10,
			Resolver:          func() (*podv1.Resolver, error) { return &podv1.Resolver{Nameservers: []string{"192.0.2.53"}}, nil },
			DialTarget:        f.process.dialTarget,
			Metrics:           worker.NewMetrics(f.registry),
			Logger:            slog.New(slog.DiscardHandler),
		},
		Offered:         &podv1.Resources{MilliCpu: 4000, MemoryBytes: 1 << 30, DiskBytes: 10 << 30, Pods: 3},
		DiskReserve:     f.diskReserve,
		DiskOvercommit:  1,
		Info:            &hostv1.HostInfo{Name: "host-1"},
		Caller:          callerOf,
		Fabric:          f.process,
		StateFilesystem: func() (*podv1.FilesystemUsage, error) { return &podv1.FilesystemUsage{}, nil },
		Registerer:      f.registry,
		Tracer:          f.spans.Tracer,
	})
	require.NoError(f.t, err)
	f.process.stopServing = f.process.serve(f.host)
	f.settle()
}

// kill ends hostd as SIGKILL would: the next one sees nothing that it does from here on.
func (f *fixture) kill() {
	f.settle()
	f.do(func() { f.process.stepsLeft = 0 })
	f.settle()
	survivor := f.t.TempDir()
	require.NoError(f.t, os.RemoveAll(filepath.Join(f.dir, "state", "ballast")))
	require.NoError(f.t, os.CopyFS(survivor, os.DirFS(f.dir)))
	f.dir = survivor
	f.host.cancel()
	close(f.process.reaped)
	f.process.stopServing()
	f.host.Close()
	require.NoError(f.t, f.host.snapshots.Close())
	require.NoError(f.t, f.host.records.Close())
}

func (f *fixture) restart() {
	f.kill()
	f.start()
}

// change alters the world, and lets the host react.
func (f *fixture) change(change func()) {
	f.do(change)
	f.settle()
}

func (f *fixture) pass(duration time.Duration) {
	// A timer orders nothing, so the lock puts the test's reads so far before what the timers do.
	f.change(func() {})
	time.Sleep(duration)
	f.settle()
}

func testPod(number int) *podv1.Pod {
	return &podv1.Pod{
		Uid: fmt.Sprint("uid-", number), Namespace: "default", Name: fmt.Sprint("pod-", number),
		Machine:       &podv1.Machine{Vcpus: 1, MemoryBytes: 256 << 20, DiskBytes: 1 << 30, Charge: &podv1.Resources{MilliCpu: 1000, MemoryBytes: 300 << 20, DiskBytes: 1 << 30, Pods: 1}},
		Network:       &podv1.Network{Address: fmt.Sprint("10.208.0.", number)},
		RestartPolicy: podv1.RestartPolicy_RESTART_POLICY_ALWAYS,
		Containers:    []*podv1.Container{{Name: "main", Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR, Image: &podv1.Image{Reference: "busybox"}}},
	}
}

func stopping(pod *podv1.Pod, grace time.Duration) *podv1.Pod {
	pod = proto.CloneOf(pod)
	pod.Stop = &podv1.Stop{GracePeriod: durationpb.New(grace)}
	return pod
}

func (f *fixture) nextOrder() *hostv1.Order {
	f.order.Sequence++
	return &hostv1.Order{Epoch: f.order.Epoch, Sequence: f.order.Sequence}
}

func (f *fixture) send(order *hostv1.Order, generation uint64, pod *podv1.Pod) error {
	_, err := f.host.EnsurePod(f.t.Context(), &hostv1.EnsurePodRequest{Order: order, Generation: generation, Pod: proto.CloneOf(pod)})
	f.settle()
	return err
}

func (f *fixture) ensure(pod *podv1.Pod) {
	f.t.Helper()
	require.NoError(f.t, f.send(f.nextOrder(), 1, pod))
}

func (f *fixture) tryRemove(uid string, generation uint64) error {
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Second)
	defer cancel()
	_, err := f.host.RemovePod(ctx, &hostv1.RemovePodRequest{Order: f.nextOrder(), Uid: uid, Generation: generation})
	return err
}

func (f *fixture) remove(uid string) {
	f.t.Helper()
	require.NoError(f.t, f.tryRemove(uid, 1))
}

func (f *fixture) refused(err error, reason hostv1.Refusal_Reason) *hostv1.Refusal {
	f.t.Helper()
	require.Equal(f.t, codes.FailedPrecondition, status.Code(err), "got %v", err)
	refusal := status.Convert(err).Details()[0].(*hostv1.Refusal)
	require.Equal(f.t, reason, refusal.Reason, refusal.Message)
	return refusal
}

func (f *fixture) report(uid string) *hostv1.PodReport { return f.host.feed.Report(uid) }

func (f *fixture) main(uid string) *podv1.ContainerStatus {
	f.t.Helper()
	require.NotEmpty(f.t, f.report(uid).GetStatus().GetContainers())
	return f.report(uid).Status.Containers[0]
}

func (f *fixture) requireState(uid string, state hostv1.VMState, phase podv1.Phase) {
	f.t.Helper()
	require.Equal(f.t, fmt.Sprint(state, " ", phase), fmt.Sprint(f.report(uid).GetVmState(), " ", f.report(uid).GetStatus().GetPhase()))
}

func (f *fixture) requireAllFreed() {
	f.t.Helper()
	require.Empty(f.t, f.vms)
	require.Empty(f.t, f.taps)
	require.Empty(f.t, f.pins)
	require.Zero(f.t, proto.Size(f.host.Capacity().Used))
}

// pipe is the server's end of a streaming call.
type pipe[Request, Response any] struct {
	grpc.ServerStream
	ctx      context.Context
	requests chan *Request
	sent     chan *Response
}

func newPipe[Request, Response any](ctx context.Context) *pipe[Request, Response] {
	return &pipe[Request, Response]{ctx: ctx, requests: make(chan *Request, 8), sent: make(chan *Response, 1000)}
}

func (p *pipe[_, _]) Context() context.Context { return p.ctx }

func (p *pipe[_, Response]) Send(response *Response) error {
	p.sent <- response
	return nil
}

func (p *pipe[Request, _]) Recv() (*Request, error) {
	if request, open := <-p.requests; open {
		return request, nil
	}
	return nil, io.EOF
}

func (f *fixture) log(uid string, run uint32) string {
	f.t.Helper()
	text, err := f.readLog(&hostv1.ReadLogRequest{Uid: uid, Container: "main", Run: run})
	require.NoError(f.t, err)
	return text
}

func (f *fixture) readLog(request *hostv1.ReadLogRequest) (string, error) {
	call := newPipe[hostv1.ReadLogRequest, hostv1.ReadLogResponse](f.t.Context())
	err := f.host.ReadLog(request, call)
	close(call.sent)
	var text strings.Builder
	for piece := range call.sent {
		text.Write(piece.Text)
	}
	return text.String(), err
}

// events returns the reasons of the events since the last call.
func (f *fixture) events() (reasons []string) {
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Nanosecond)
	defer cancel()
	_ = f.host.feed.Watch(ctx, func(page *hostv1.WatchResponse) error {
		for _, event := range page.Events {
			reasons = append(reasons, event.Event.Reason)
		}
		return nil
	})
	return reasons
}

// echo is a command that copies its input and then exits with 7.
type echo struct {
	ctx    context.Context
	inputs chan *podv1.StreamInput
	exited bool
}

func (*echo) Close() error { return nil }

func (e *echo) Send(input *podv1.StreamInput) error {
	e.inputs <- input
	return nil
}

func (e *echo) Recv() (*podv1.StreamOutput, error) {
	if e.exited {
		return nil, io.EOF
	}
	select {
	case <-e.ctx.Done():
		return nil, e.ctx.Err()
	case input := <-e.inputs:
		if e.exited = input.GetCloseStdin(); e.exited {
			return &podv1.StreamOutput{Kind: &podv1.StreamOutput_ExitCode{ExitCode: 7}}, nil
		}
		return &podv1.StreamOutput{Kind: &podv1.StreamOutput_Stdout{Stdout: input.GetStdin()}}, nil
	}
}

// settle returns once the hosts have done all that they can. The race detector does not see a
// goroutine come to rest in a WaitGroup, so the locks put what it did before the test's reads.
func (f *fixture) settle() {
	synctest.Wait()
	f.mu.Lock()
	neighbour := f.neighbour
	f.mu.Unlock()
	if neighbour != nil {
		neighbour.mu.Lock()
		defer neighbour.mu.Unlock()
	}
}
