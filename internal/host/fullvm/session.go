package fullvm

import (
	"context"
	"net/netip"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
)

// session answers the calls that a worker would make to an agent.
type session struct {
	*vm
	last func() *podv1.Status
	// open ends with the session, and so do its calls.
	open  context.Context
	close context.CancelFunc
}

func (s *session) Close() error {
	s.close()
	return nil
}

func (s *session) within(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(s.open, cancel)
	return ctx, func() { stop(); cancel() }
}

func (s *session) Hello(context.Context) (*guestv1.HelloReply, error) {
	return &guestv1.HelloReply{ProtocolVersion: guestlink.ProtocolVersion, Frozen: s.frozen.Load()}, nil
}

// Prepare has nothing to give: the guest asks for its address, and keeps its own clock.
func (s *session) Prepare(context.Context, *guestv1.Prepare) error { return nil }

func (s *session) Sync(_ context.Context, desired *guestv1.Sync) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	first := s.desired == nil
	s.desired = desired
	if first && s.attended.Err() == nil {
		last := s.last()
		s.running.Go(s.serveNetwork)
		s.running.Go(func() { s.attend(last) })
	}
	s.lookAgain()
	return nil
}

func (s *session) Freeze(context.Context) (*guestv1.Frozen, error) {
	if _, err := s.booted(); err != nil {
		return nil, guestlink.Errorf(guestv1.Error_CODE_INVALID, "%v", err)
	}
	s.set(&s.frozen, true)
	status := s.feed.current()
	if status == nil {
		status = s.last()
	}
	return &guestv1.Frozen{Status: status, Logs: s.console.ends()}, nil
}

func (s *session) Thaw(ctx context.Context, thaw *guestv1.Thaw) error {
	if err := s.release(ctx, &s.frozen, &s.held); err != nil || thaw.Sync == nil {
		return err
	}
	return s.Sync(ctx, thaw.Sync)
}

func (s *session) Watch(ctx context.Context, send func(*guestv1.Update) error) error {
	ctx, cancel := s.within(ctx)
	defer cancel()
	return s.feed.watch(ctx, send)
}

func (s *session) ReadLog(ctx context.Context, request *guestv1.ReadLog, send func(*guestv1.LogChunk) error) error {
	ctx, cancel := s.within(ctx)
	defer cancel()
	return s.console.follow(ctx, request, send)
}

// ReadUsage gives what the VM takes of its host, for want of the guest's own view.
func (s *session) ReadUsage(context.Context) (*podv1.Usage, error) {
	used, err := s.Usage()
	if err != nil {
		return nil, err
	}
	pod := s.pod()
	if pod == nil {
		return nil, errNotBooted
	}
	memory, size := uint64(used.MemoryBytes), pod.Machine.DiskBytes
	compute := &podv1.ComputeUsage{CpuNanoseconds: uint64(used.CPU), MemoryBytes: memory, WorkingSetBytes: memory, RssBytes: memory}
	disk := &podv1.FilesystemUsage{UsedBytes: uint64(used.DiskBytes), CapacityBytes: uint64(size), AvailableBytes: uint64(max(size-used.DiskBytes, 0))}
	usage := &podv1.Usage{Total: compute, WritableDisk: disk}
	for _, container := range s.feed.current().GetContainers() {
		if running := container.GetRunning(); running != nil {
			usage.Containers = append(usage.Containers, &podv1.ContainerUsage{Name: container.Name, StartedAt: running.StartedAt, Compute: compute, WritableLayer: disk})
		}
	}
	usage.ReceivedBytes, usage.SentBytes, err = s.host.network.Traffic(s.address())
	return usage, err
}

// pod returns nil before the first Sync.
func (v *vm) pod() *podv1.Pod {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.desired.GetPod()
}

func (v *vm) address() netip.Addr {
	address, _ := netip.ParseAddr(v.pod().GetNetwork().GetAddress()) // The host has checked it.
	return address
}
