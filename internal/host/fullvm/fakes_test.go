package fullvm

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/snapshot"
)

// fakePC is a PC and the network to it.
type fakePC struct {
	worker.VM
	worker.DiskCopier
	dir string
	off chan qemu.Power
	say func([]byte)

	powerUps, presses, cuts, resumes atomic.Int64
	silent, stopped                  atomic.Bool
}

func (p *fakePC) Dir() string                         { return p.dir }
func (p *fakePC) Build() *snapshotv1.Build            { return nil }
func (p *fakePC) Platform() *snapshotv1.Platform      { return nil }
func (p *fakePC) Done() <-chan struct{}               { return nil }
func (p *fakePC) Detach()                             {}
func (p *fakePC) Pause(context.Context) error         { return nil }
func (p *fakePC) Resume(context.Context) error        { return count(&p.resumes) }
func (p *fakePC) Stopped() bool                       { return p.stopped.Load() }
func (p *fakePC) ListenToConsole(listen func([]byte)) { p.say = listen }
func (p *fakePC) TypeOnConsole([]byte) error          { return nil }
func (p *fakePC) Images() []string                    { return nil }

func count(calls *atomic.Int64) error {
	calls.Add(1)
	return nil
}

func (p *fakePC) PowerUp(context.Context) error          { return count(&p.powerUps) }
func (p *fakePC) PressPowerButton(context.Context) error { return count(&p.presses) }
func (p *fakePC) CutPower(context.Context) error         { return count(&p.cuts) }

func (p *fakePC) AwaitOff(ctx context.Context) (qemu.Power, error) {
	select {
	case power := <-p.off:
		return power, nil
	case <-ctx.Done():
		return qemu.PowerOn, ctx.Err()
	}
}

func (p *fakePC) Offer(context.Context, *snapshot.Lease) (worker.Sender, worker.Captured, error) {
	return p, worker.Captured{}, nil
}

func (p *fakePC) Send(ctx context.Context, _ io.ReadWriteCloser, hooks worker.SendHooks) (int64, error) {
	hooks.Progress(0, 0, false)
	return 0, hooks.BeforePause(ctx)
}

func (p *fakePC) ServeGuest(ctx context.Context, _ netip.Addr, _ func() network.GuestConfig, _ func()) error {
	<-ctx.Done()
	return ctx.Err()
}

var errSilent = errors.New("no answer")

func (p *fakePC) DialGuest(context.Context, netip.Addr, uint16) (net.Conn, error) {
	return nil, errSilent
}

func (p *fakePC) Traffic(netip.Addr) (received, sent uint64, err error) { return 0, 0, nil }

func (p *fakePC) PingGuest(netip.Addr, time.Duration) error {
	if p.silent.Load() {
		return errSilent
	}
	return nil
}

// bench is a VM that has come to this hostd. It needs a synctest bubble.
type bench struct {
	t     *testing.T
	pc    *fakePC
	vm    worker.VM
	guest worker.Guest

	mu      sync.Mutex
	status  *podv1.Status
	reasons []string
}

func testPod() *podv1.Pod {
	return &podv1.Pod{
		Uid: "uid-1", RestartPolicy: podv1.RestartPolicy_RESTART_POLICY_ALWAYS, GracePeriod: durationpb.New(30 * time.Second),
		Machine: &podv1.Machine{DiskBoot: &podv1.DiskBoot{SshUser: "root"}}, Network: &podv1.Network{Address: "10.208.0.5", Hostname: "web"},
		Containers: []*podv1.Container{{Name: "main", Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR, Image: &podv1.Image{Reference: "debian:12"}}},
	}
}

func newBench(t *testing.T, pod *podv1.Pod, last *podv1.Status) *bench {
	b := &bench{t: t, pc: &fakePC{dir: t.TempDir(), off: make(chan qemu.Power)}}
	own, err := os.ReadFile("testdata/v1/notes.json")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(b.pc.dir, qemu.NotesFile), own, 0o600))
	b.vm = NewHost(b.pc, slog.New(slog.DiscardHandler), prometheus.NewRegistry()).Adopt(b.pc, false)
	t.Cleanup(b.vm.Detach)
	b.guest, err = b.vm.Connect(t.Context(), func() *podv1.Status { return last })
	require.NoError(t, err)
	go func() {
		_ = b.guest.Watch(t.Context(), func(update *guestv1.Update) error {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.status = update.Status
			for _, event := range update.Events {
				b.reasons = append(b.reasons, event.Reason)
			}
			return nil
		})
	}()
	b.describe(pod)
	return b
}

func (b *bench) describe(pod *podv1.Pod) {
	require.NoError(b.t, b.guest.Sync(b.t.Context(), &guestv1.Sync{Pod: pod}))
	synctest.Wait()
}

// after returns the status once this much time has passed.
func (b *bench) after(wait time.Duration) (*podv1.Status, *podv1.ContainerStatus) {
	time.Sleep(wait)
	synctest.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.status, b.status.Containers[0]
}
