package host

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/snapshot"
)

// world is all that outlives a hostd: VMs with their guests, taps and pinned images.
type world struct {
	mu      sync.Mutex
	changed chan struct{}
	wiring

	vms    map[string]*fakeVM
	boots  map[string]int
	starts map[string]int
	taps   map[netip.Addr]*podv1.NetworkPolicy
	pins   map[string]bool
	pulls  []time.Time
	routes *hostv1.Routes

	// warm is how many warm VMs there are.
	warm int
	// hostBundle is what new VMs run on.
	hostBundle string
	// shared is what the last start and the last pull were told of peers.
	shared [2][]*snapshotv1.Source
	// elsewhere stands for the other hosts and the registry.
	elsewhere   *snapshot.Store
	freeBytes   uint64
	diskReserve int64
	// thaws counts, by pod, the restored VMs in which it has run.
	thaws map[string]int

	startError, pullError, putError, stockError  error
	slowStart, slowPull, mutedBoot               bool
	slowCapture, slowPut, slowFetch, refusesThaw bool
}

// do changes or reads the world.
func (w *world) do(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
	close(w.changed)
	w.changed = make(chan struct{})
}

func (w *world) await(ctx context.Context, condition func() bool) error {
	for ctx.Err() == nil {
		w.mu.Lock()
		met, changed := condition(), w.changed
		w.mu.Unlock()
		if met {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// process is the world as one hostd sees it. After its last step it can no longer touch it.
type process struct {
	*world
	// stepsLeft is negative for a hostd that is not to be killed.
	stepsLeft int
	// isLastStep, if set, is asked before each step.
	isLastStep  func() bool
	reaped      chan struct{}
	stopServing func()
	store       *snapshot.Store
}

var errKilled = errors.New("hostd was killed")

func (p *process) step(effect func() error) (err error) {
	killed := false
	p.do(func() {
		if p.stepsLeft != 0 && p.isLastStep != nil && p.isLastStep() {
			p.stepsLeft = 1
		}
		if p.stepsLeft != 0 {
			p.stepsLeft--
			err = effect()
		}
		killed = p.stepsLeft == 0
	})
	if killed {
		<-p.reaped
		return errKilled
	}
	return err
}

func (p *process) Start(ctx context.Context, uid string, _ *podv1.Machine, _ *os.File, shared []*snapshotv1.Source) (worker.VM, error) {
	if err := p.await(ctx, func() bool { return !p.slowStart }); err != nil {
		return nil, err
	}
	vm := &fakeVM{world: p.world, uid: uid, done: make(chan struct{}), logs: map[podlog.Run][]byte{}, status: &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}}
	if err := p.step(func() error {
		if old := p.vms[uid]; old != nil && !old.dead {
			panic("two VMs for one pod")
		}
		if p.startError == nil {
			vm.hung, vm.bundle, p.shared[0] = p.mutedBoot, p.hostBundle, shared
			p.vms[uid] = vm
			p.boots[uid]++
		}
		return p.startError
	}); err != nil {
		return nil, err
	}
	return handle{vm, p}, nil
}

func (p *process) Attach(_ context.Context, uid string) (found worker.VM, err error) {
	if err := p.step(func() error {
		if vm := p.vms[uid]; vm != nil && !vm.dead {
			found = handle{vm, p}
			return nil
		}
		return worker.ErrNotRunning
	}); err != nil {
		return nil, err
	}
	return found, nil
}

func (p *process) Destroy(_ context.Context, uid string) error {
	return p.step(func() error {
		if vm := p.vms[uid]; vm != nil {
			vm.die()
		}
		delete(p.vms, uid)
		return nil
	})
}

func (p *process) Pull(ctx context.Context, owner string, image *podv1.Image, shared []*snapshotv1.Source, pulling func()) (worker.Pulled, error) {
	pulling()
	if err := p.await(ctx, func() bool { return !p.slowPull }); err != nil {
		return worker.Pulled{}, err
	}
	return worker.Pulled{Name: image.Reference, DiskPath: "/" + image.Reference}, p.step(func() error {
		p.pulls, p.pins[owner], p.shared[1] = append(p.pulls, time.Now()), true, shared
		return p.pullError
	})
}

func (p *process) Release(owner string) error {
	return p.step(func() error { delete(p.pins, owner); return nil })
}

func (p *process) Plug(address netip.Addr, policy *podv1.NetworkPolicy) (*os.File, error) {
	if err := p.SetPolicy(address, policy); err != nil {
		return nil, err
	}
	return os.Open(os.DevNull)
}

func (p *process) SetPolicy(address netip.Addr, policy *podv1.NetworkPolicy) error {
	return p.step(func() error { p.taps[address] = policy; return nil })
}

func (p *process) Unplug(address netip.Addr) error {
	return p.step(func() error { delete(p.taps, address); p.unplugs++; return nil })
}

func (p *process) SetRoutes(routes *hostv1.Routes) error {
	return p.step(func() error { p.routes = routes; return nil })
}

func (*process) UpdateCluster(*hostv1.Cluster, bool) error  { return nil }
func (*process) Traffic(netip.Addr) (uint64, uint64, error) { return 11, 22, nil }
func (*process) Uplink() worker.Uplink                      { return worker.Uplink{MTU: 1400} }

// fakeVM has a guest that starts each container once it has the image, and obeys a stop.
type fakeVM struct {
	*world
	uid  string
	done chan struct{}

	dead, hung, ignoresStop, holdsLogs bool
	paused, frozen, ignoresFreeze      bool
	bundle                             string
	newerAgent                         bool
	ignoresThaw                        bool
	// nonsense is how many of its next answers break the protocol.
	nonsense int
	// restored is set until the first thaw of a restored VM.
	restored bool
	memory   string
	disks    []string
	session  int
	sync     *guestv1.Sync
	status   *podv1.Status
	events   []*podv1.Event
	logs     map[podlog.Run][]byte
}

func (vm *fakeVM) die() {
	if !vm.dead {
		vm.dead = true
		close(vm.done)
	}
}

func (vm *fakeVM) container(name string) *podv1.ContainerStatus {
	for _, container := range vm.status.Containers {
		if container.Name == name {
			return container
		}
	}
	container := &podv1.ContainerStatus{Name: name}
	vm.status.Containers = append(vm.status.Containers, container)
	return container
}

func (vm *fakeVM) print(name, text string) {
	run := podlog.Run{Container: name, Number: vm.container(name).RestartCount}
	vm.logs[run] = fmt.Appendf(vm.logs[run], "2026-01-02T03:04:05.000000006Z stdout F %s\n", text)
}

func (vm *fakeVM) exit(name string, code int32) {
	container := vm.container(name)
	container.Ready = false
	container.State = &podv1.ContainerStatus_Terminated{Terminated: &podv1.Terminated{ExitCode: code, Run: container.RestartCount}}
	if vm.sync.Pod.Stop != nil || vm.sync.Pod.RestartPolicy == podv1.RestartPolicy_RESTART_POLICY_NEVER {
		vm.status.Phase = map[bool]podv1.Phase{true: podv1.Phase_PHASE_SUCCEEDED, false: podv1.Phase_PHASE_FAILED}[code == 0]
	}
	vm.act()
}

func (vm *fakeVM) act() {
	for _, spec := range vm.sync.Pod.Containers {
		container, image := vm.container(spec.Name), vm.sync.Images[spec.Name]
		run := container.RestartCount
		if container.GetTerminated() != nil {
			run++
		}
		switch {
		case vm.status.Phase > podv1.Phase_PHASE_RUNNING:
		case vm.sync.Pod.Stop != nil:
			if !vm.ignoresStop {
				vm.exit(spec.Name, 0)
			}
		case container.GetRunning() != nil:
		case image.GetWaiting() != nil && run == 0:
			container.State = &podv1.ContainerStatus_Waiting{Waiting: image.GetWaiting()}
		case image.GetDisk() != nil && (image.LastRun == nil || run <= *image.LastRun):
			container.LastTermination, container.RestartCount, container.Ready = container.GetTerminated(), run, true
			container.State = &podv1.ContainerStatus_Running{Running: &podv1.Running{}}
			vm.status.Phase, vm.status.Initialized = podv1.Phase_PHASE_RUNNING, true
			vm.starts[vm.uid]++
			vm.print(spec.Name, fmt.Sprint("run ", run))
		}
	}
}

// handle is one hostd's hold on a VM.
type handle struct {
	vm *fakeVM
	p  *process
}

func (handle) WritableDisk() *guestv1.Disk { return &guestv1.Disk{} }
func (handle) ModulesDisk() *guestv1.Disk  { return &guestv1.Disk{Slot: 1} }
func (handle) ConsoleTail() string         { return "" }
func (handle) Detach()                     {}
func (h handle) Done() <-chan struct{}     { return h.vm.done }

func (h handle) Platform() *snapshotv1.Platform { return &snapshotv1.Platform{CpuModel: h.vm.bundle} }

func (h handle) Build() *snapshotv1.Build { return &snapshotv1.Build{Bundle: h.vm.bundle} }

func (handle) Usage() (worker.VMUsage, error) {
	return worker.VMUsage{CPU: time.Second, MemoryBytes: 1000, DiskBytes: 2000}, nil
}

func (h handle) Kill() error { return h.p.step(func() error { h.vm.die(); return nil }) }

func (h handle) AttachDisk(_ context.Context, path, _ string) (*guestv1.Disk, error) {
	return &guestv1.Disk{Slot: 2}, h.p.step(func() error {
		if !slices.Contains(h.vm.disks, path) {
			h.vm.disks = append(h.vm.disks, path)
		}
		return nil
	})
}

func (h handle) Connect(ctx context.Context, _ func() *podv1.Status) (worker.Guest, error) {
	if err := h.p.await(ctx, func() bool { return !h.vm.hung && !h.vm.paused }); err != nil {
		return nil, err
	}
	s := &session{handle: h}
	return s, h.p.step(func() error { h.vm.session++; s.number = h.vm.session; return nil })
}

type session struct {
	handle
	number int
}

// when waits for the guest to be able to answer, and then runs effect.
func (s *session) when(ctx context.Context, condition func() bool, effect func() error) error {
	broken := func() bool { return s.vm.dead || s.vm.session != s.number }
	if err := s.p.await(ctx, func() bool { return broken() || !s.vm.hung && !s.vm.paused && condition() }); err != nil {
		return err
	}
	return s.p.step(func() error {
		if broken() {
			return errors.New("the session has ended")
		}
		return effect()
	})
}

func always() bool   { return true }
func nothing() error { return nil }

func (*session) Close() error { return nil }

func (s *session) Hello(ctx context.Context) (*guestv1.HelloReply, error) {
	reply := &guestv1.HelloReply{}
	return reply, s.when(ctx, always, func() error {
		if reply.Frozen = s.vm.frozen; s.vm.newerAgent {
			return guestlink.ErrNewerAgent
		}
		if s.vm.nonsense > 0 {
			s.vm.nonsense--
			return guestlink.ErrProtocol
		}
		return nil
	})
}

func (s *session) Prepare(ctx context.Context, _ *guestv1.Prepare) error {
	return s.when(ctx, always, s.vm.refuseIfFrozen)
}

func (s *session) Sync(ctx context.Context, sync *guestv1.Sync) error {
	return s.when(ctx, always, func() error {
		if err := s.vm.refuseIfFrozen(); err != nil {
			return err
		}
		if s.vm.sync == nil && sync.Previous != nil {
			s.vm.status = proto.CloneOf(sync.Previous)
		}
		s.vm.sync = proto.CloneOf(sync)
		s.vm.act()
		return nil
	})
}

func (s *session) Watch(ctx context.Context, handle func(*guestv1.Update) error) error {
	for update := (&guestv1.Update{}); ; {
		err := s.when(ctx, func() bool { return !proto.Equal(update.Status, s.vm.status) || len(s.vm.events) > 0 }, func() error {
			update, s.vm.events = &guestv1.Update{Status: proto.CloneOf(s.vm.status), Events: s.vm.events}, nil
			return nil
		})
		if err == nil {
			err = handle(update)
		}
		if err != nil {
			return err
		}
	}
}

func (s *session) ReadLog(ctx context.Context, request *guestv1.ReadLog, handle func(*guestv1.LogChunk) error) error {
	run := podlog.Run{Container: request.Container, Number: request.Run}
	for offset := request.Offset; ; {
		var lines []byte
		err := s.when(ctx, func() bool {
			container := s.vm.container(run.Container)
			return !s.vm.holdsLogs && (uint64(len(s.vm.logs[run])) > offset || container.GetRunning() == nil || container.RestartCount != run.Number)
		}, func() error {
			if s.vm.logs[run] == nil {
				return guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "no such run")
			}
			lines = s.vm.logs[run][offset:]
			for end := podlog.MaxChunkBytes; len(lines) > end; end-- {
				if lines[end-1] == '\n' {
					lines = lines[:end]
					break
				}
			}
			return nil
		})
		if err != nil || len(lines) == 0 {
			return err
		}
		if err := handle(&guestv1.LogChunk{Offset: offset, Lines: lines}); err != nil {
			return err
		}
		offset += uint64(len(lines))
	}
}

func (s *session) ReadUsage(ctx context.Context) (*podv1.Usage, error) {
	return &podv1.Usage{Processes: 3}, s.when(ctx, always, nothing)
}

func (s *session) Stream(ctx context.Context, target *podv1.StreamTarget) (worker.Stream, error) {
	if target.GetExec().GetContainer() != "main" {
		return nil, guestlink.Errorf(guestv1.Error_CODE_NOT_FOUND, "no such container \xff")
	}
	return &echo{ctx: ctx, inputs: make(chan *podv1.StreamInput, 8)}, nil
}
