package host

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/test/bufconn"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/transit"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

// wiring is how a world reaches its neighbour, and where its pod's traffic goes.
type wiring struct {
	name      string
	neighbour *world
	// These belong to the hostd that is running.
	listener *bufconn.Listener
	serving  *Host

	standby, diverted bool
	connections       *hostv1.Connections
	frames            *hostv1.Frames
	// unplugs counts the times that a pod's connections were cut.
	unplugs int

	slowSend, slowLoad bool
	receiveError       error
}

// serve answers the neighbour until stop is called. Each message that is sent is a step.
func (p *process) serve(host *Host) (stop func()) {
	listener := bufconn.Listen(1 << 16)
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.StreamInterceptor(func(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		return next(server, steppingServer{stream, p})
	}))
	hostv1.RegisterMoveServer(server, host.Moves())
	go func() { _ = server.Serve(listener) }()
	p.do(func() { p.listener, p.serving = listener, host })
	return server.Stop
}

type steppingServer struct {
	grpc.ServerStream
	p *process
}

func (s steppingServer) SendMsg(message any) error {
	if err := s.p.step(nothing); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(message)
}

type steppingClient struct {
	grpc.ClientStream
	p *process
}

func (s steppingClient) SendMsg(message any) error {
	if err := s.p.step(nothing); err != nil {
		return err
	}
	return s.ClientStream.SendMsg(message)
}

func (p *process) dialTarget(*snapshotv1.PeerAddress) (*transit.Target, error) {
	named := func(ctx context.Context) context.Context {
		return metadata.AppendToOutgoingContext(ctx, "caller", p.name)
	}
	return transit.Dial("neighbour",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			var listener *bufconn.Listener
			p.neighbour.do(func() { listener = p.neighbour.listener })
			return listener.DialContext(ctx)
		}),
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
			if err := p.step(nothing); err != nil {
				return err
			}
			return next(named(ctx), method, request, reply, conn, options...)
		}),
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, next grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
			stream, err := next(named(ctx), desc, conn, method, options...)
			return steppingClient{stream, p}, err
		}),
	)
}

func callerOf(ctx context.Context) (string, error) {
	return metadata.ValueFromIncomingContext(ctx, "caller")[0], nil
}

func (p *process) fetchMoving(ctx context.Context, lease *snapshot.Lease, uid string) (snapshot.Digest, snapshot.FetchStats, error) {
	var source *Host
	p.neighbour.do(func() { source = p.neighbour.serving })
	manifest, moving := source.Outbound(uid)
	if !moving {
		return manifest, snapshot.FetchStats{}, errors.New("the pod is not moving")
	}
	stats, err := lease.Fetch(ctx, manifest, []snapshot.Remote{source.snapshots.Store().AsRemote()}, snapshot.FetchOptions{})
	return manifest, stats, err
}

type fakeSender struct {
	handle
	disks []string
}

func (h handle) Offer(ctx context.Context, lease *snapshot.Lease) (worker.Sender, worker.Captured, error) {
	s := &fakeSender{handle: h}
	file, err := lease.PutBytes(ctx, "machine", []byte("microvm"))
	return s, worker.Captured{Files: []*snapshotv1.File{file}}, errors.Join(err, h.p.step(func() error { s.disks = slices.Clone(h.vm.disks); return nil }))
}

func (s *fakeSender) Images() []string { return s.disks }

func (s *fakeSender) Send(ctx context.Context, stream io.ReadWriteCloser, hooks worker.SendHooks) (int64, error) {
	hooks.Progress(1, 2, false)
	if err := s.p.await(ctx, func() bool { return !s.p.slowSend }); err != nil {
		return 0, err
	}
	hooks.Progress(2, 1, true)
	if err := hooks.BeforePause(ctx); err != nil {
		return 0, err
	}
	var state *fakeCapture
	if err := s.p.step(func() error { s.vm.paused, state = true, s.vm.state(); return nil }); err != nil {
		return 0, err
	}
	hooks.Paused()
	return 3, json.NewEncoder(stream).Encode(state)
}

func (p *process) Receive(ctx context.Context, uid string, _ *podv1.Machine, _ *os.File, from worker.Restoration, stream io.ReadWriteCloser) (worker.VM, error) {
	var state fakeCapture
	if err := json.NewDecoder(stream).Decode(&state); err != nil {
		return nil, err
	}
	if err := p.await(ctx, func() bool { return !p.slowLoad }); err != nil {
		return nil, err
	}
	vm := state.load(p.world, uid, from.Images)
	vm.sync = state.Sync.Message
	if err := p.step(func() error {
		if p.receiveError == nil {
			p.vms[uid] = vm
		}
		return p.receiveError
	}); err != nil {
		return nil, err
	}
	return handle{vm, p}, nil
}

func (p *process) Standby(address netip.Addr, policy *podv1.NetworkPolicy) (*os.File, error) {
	if err := p.step(func() error { p.taps[address], p.standby = policy, true; return nil }); err != nil {
		return nil, err
	}
	return os.Open(os.DevNull)
}

func (p *process) Attract(_ netip.Addr, connections *hostv1.Connections) error {
	return p.step(func() error {
		if p.standby = false; connections != nil {
			p.connections = connections
		}
		return nil
	})
}

func (p *process) Deliver(_ netip.Addr, frames *hostv1.Frames) error {
	return p.step(func() error { p.frames = frames; return nil })
}

func (p *process) Undivert(netip.Addr) error {
	return p.step(func() error { p.diverted = false; return nil })
}

func (p *process) Leave(address netip.Addr) error {
	return p.step(func() error { delete(p.taps, address); p.diverted, p.connections = false, nil; return nil })
}

type fakeDiversion struct{ p *process }

func (p *process) Depart(netip.Addr, netip.Addr) (worker.Diversion, error) {
	return fakeDiversion{p}, nil
}

func (fakeDiversion) Close() {}

func (fakeDiversion) Connections() (*hostv1.Connections, error) {
	return &hostv1.Connections{Connections: []*hostv1.Connection{{Protocol: 6}}}, nil
}

func (d fakeDiversion) Divert() (*hostv1.Frames, error) {
	return &hostv1.Frames{Frames: [][]byte{[]byte("late")}}, d.p.step(func() error { d.p.diverted = true; return nil })
}
