package worker

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/netip"
	"os"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/transit"
	"github.com/vmpool/vmpool/internal/host/volumes"
	"github.com/vmpool/vmpool/snapshot"
)

// Errors that the parts of an Environment return.
var (
	ErrNotRunning       = errors.New("the VM is not running")
	ErrInvalidImageName = errors.New("invalid image name")
	ErrNeverPull        = errors.New("the image is absent and may not be pulled")
)

// Environment is what the workers of one host share.
type Environment struct {
	Machines Machines
	// Stock is nil on a host that keeps no warm VMs.
	Stock     Stock
	Lease     *Lease
	Images    Images
	Network   Network
	Records   *records.Store
	Snapshots *snapshots.Holder
	// Volumes is nil on a host that keeps no persistent volumes.
	Volumes *volumes.Store
	Logs    podlog.Layout
	// LogBytesPerSecond caps how fast one pod's logs are read from its guest.
	LogBytesPerSecond int64
	// Resolver returns the host's own DNS settings.
	Resolver func() (*podv1.Resolver, error)
	// DialTarget connects to the host that a pod is to move to.
	DialTarget func(*snapshotv1.PeerAddress) (*transit.Target, error)
	Metrics    *Metrics
	Logger     *slog.Logger
}

// Observer hears from a worker. Its methods must not block or call the worker.
type Observer interface {
	Report(*hostv1.PodReport)
	Event(*hostv1.PodEvent)
	// Freed says that the pod will never have a VM again. It is called with no lock held.
	Freed(uid string)
}

// Machines starts and ends VMs, each known by its pod's UID.
type Machines interface {
	// Start boots a VM, on the writable disk of the pod's last one if there was one.
	Start(ctx context.Context, uid string, size *podv1.Machine, tap *os.File, shared []*snapshotv1.Source) (VM, error)
	// Restore makes a paused VM from a snapshot that is whole in the store.
	Restore(ctx context.Context, uid string, size *podv1.Machine, tap *os.File, from Restoration) (VM, error)
	// Receive makes a paused VM, with its disk flushed, from what another host's Sender sends.
	Receive(ctx context.Context, uid string, size *podv1.Machine, tap *os.File, from Restoration, stream io.ReadWriteCloser) (VM, error)
	// Attach finds a VM that an earlier hostd started, paused or not, or returns ErrNotRunning.
	Attach(ctx context.Context, uid string) (VM, error)
	// Destroy ends the VM and frees all that it had. Repeating it is harmless.
	Destroy(ctx context.Context, uid string) error
}

// Stock has VMs that run already, and wait for a pod.
type Stock interface {
	// Take stands for Network.Plug and Machines.Start. It returns nil if it has no VM for the pod.
	// After an error the two may still be called.
	Take(ctx context.Context, uid string, size *podv1.Machine, address netip.Addr, policy *podv1.NetworkPolicy) (VM, error)
}

// Restoration is what a VM is restored from.
type Restoration struct {
	Manifest snapshot.Digest
	// Images are the paths of its image disks, in the order that its Capture gave.
	Images []string
	Fork   bool
}

// Capture is a VM's state at one moment. It does not depend on the VM any more.
type Capture interface {
	// Images returns the paths of the VM's image disks.
	Images() []string
	// Put stores the state. previous is an earlier snapshot of the VM that the lease holds, or zero.
	Put(ctx context.Context, lease *snapshot.Lease, previous snapshot.Digest) (Captured, error)
	Close()
}

// Captured is a VM's part of a manifest.
type Captured struct {
	Files    []*snapshotv1.File
	Requires []*snapshotv1.Dependency
	Platform *snapshotv1.Platform
}

// Sender sends a VM to another host while it runs.
type Sender interface {
	// Images returns the paths of the VM's image disks.
	Images() []string
	// Send returns once all is sent, with the VM paused. After a failure, Resume undoes what is left.
	Send(ctx context.Context, stream io.ReadWriteCloser, hooks SendHooks) (sentBytes int64, err error)
}

// SendHooks are called by Send.
type SendHooks struct {
	Progress func(sent, remaining int64, throttled bool)
	// BeforePause may fail the move. Paused must not block.
	BeforePause func(context.Context) error
	Paused      func()
}

// VM is a running VMM.
type VM interface {
	// Connect waits for the guest and starts a new session with it. From the first Sync or Thaw on,
	// last gives the pod's status, for a guest that does not keep its own.
	Connect(ctx context.Context, last func() *podv1.Status) (Guest, error)
	// Build describes what the VM runs on.
	Build() *snapshotv1.Build
	// Platform is the processor that its guest sees.
	Platform() *snapshotv1.Platform
	WritableDisk() *guestv1.Disk
	ModulesDisk() *guestv1.Disk
	// AttachDisk puts a read-only disk in a slot, or finds the slot that has it.
	AttachDisk(ctx context.Context, path, filesystem string) (*guestv1.Disk, error)
	// Pause and Resume stop and start the VM's processors. Repeating either is harmless.
	Pause(context.Context) error
	Resume(context.Context) error
	Running(context.Context) (bool, error)
	// Capture needs the VM paused.
	Capture(context.Context) (Capture, error)
	// Offer puts what the VM runs on in the store, and returns what can send the VM itself.
	Offer(context.Context, *snapshot.Lease) (Sender, Captured, error)
	// Done is closed when the VMM has exited.
	Done() <-chan struct{}
	// Kill returns once the VMM has exited.
	Kill() error
	Usage() (VMUsage, error)
	ConsoleTail() string
	// Detach lets go of the VM without disturbing it.
	Detach()
}

// VMUsage is what a VM costs its host.
type VMUsage struct {
	CPU                    time.Duration
	MemoryBytes, DiskBytes int64
}

// Guest is one session with whatever runs the pod inside a VM. Nothing that it returns is trusted.
type Guest interface {
	Hello(context.Context) (*guestv1.HelloReply, error)
	Prepare(context.Context, *guestv1.Prepare) error
	Sync(context.Context, *guestv1.Sync) error
	Freeze(context.Context) (*guestv1.Frozen, error)
	Thaw(context.Context, *guestv1.Thaw) error
	Watch(context.Context, func(*guestv1.Update) error) error
	ReadLog(context.Context, *guestv1.ReadLog, func(*guestv1.LogChunk) error) error
	Stream(context.Context, *podv1.StreamTarget) (Stream, error)
	ReadUsage(context.Context) (*podv1.Usage, error)
	Close() error
}

// Stream is an exec, an attachment or a forwarded port.
type Stream interface {
	Send(*podv1.StreamInput) error
	// Recv returns io.EOF after the output that has the exit code.
	Recv() (*podv1.StreamOutput, error)
	Close() error
}

// Images pulls images and keeps them for their owners.
type Images interface {
	// Pull calls pulling first if the pull policy sends it to the registry.
	Pull(ctx context.Context, owner string, image *podv1.Image, shared []*snapshotv1.Source, pulling func()) (Pulled, error)
	// Export puts an image disk in the store, and Import makes one from it without a registry.
	Export(ctx context.Context, lease *snapshot.Lease, diskPath string) (*snapshotv1.Dependency, error)
	Import(ctx context.Context, owner string, image *snapshotv1.Dependency) (diskPath string, err error)
	Release(owner string) error
}

// Pulled is an image that is ready to be attached.
type Pulled struct {
	Name, ID             string
	DiskPath, Filesystem string
	Config               *guestv1.ImageConfig
	SizeBytes            int64
}

// Network connects VMs.
type Network interface {
	// Plug makes a tap with the policy in force. The caller closes the file once the VMM has it.
	Plug(netip.Addr, *podv1.NetworkPolicy) (*os.File, error)
	SetPolicy(netip.Addr, *podv1.NetworkPolicy) error
	Unplug(netip.Addr) error
	// Traffic counts the bytes that the VM has received and sent.
	Traffic(netip.Addr) (received, sent uint64, err error)
	Uplink() Uplink

	// Standby is Plug for a pod that runs elsewhere. Nothing reaches the tap until Attract.
	Standby(netip.Addr, *podv1.NetworkPolicy) (*os.File, error)
	Attract(netip.Addr, *hostv1.Connections) error
	Deliver(netip.Addr, *hostv1.Frames) error
	// Depart comes just before a VM is paused to move to the host with the address target.
	Depart(address, target netip.Addr) (Diversion, error)
	Undivert(netip.Addr) error
	// Leave is Unplug for a pod that runs on elsewhere, whose connections must not be cut.
	Leave(netip.Addr) error
}

// Diversion hands a paused VM's traffic to its target.
type Diversion interface {
	Connections() (*hostv1.Connections, error)
	// Divert comes after the target's Attract, and lasts until Undivert or Leave.
	Divert() (*hostv1.Frames, error)
	Close()
}

// Uplink is what a guest needs to know of the network beyond its own address.
type Uplink struct {
	Gateway, GatewayMAC string
	MTU                 uint32
}
