// Package fullvm runs pods whose guests boot their own system. Such a guest has no agent, so this
// package does the agent's part from outside: to a worker, its VMs and sessions are like any other.
package fullvm

import (
	"context"
	"log/slog"
	"net"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/qemu"
)

// PC is a running QEMU, whose guest may be on or off.
type PC interface {
	worker.VM
	worker.DiskCopier
	Dir() string
	PowerUp(context.Context) error
	PressPowerButton(context.Context) error
	CutPower(context.Context) error
	AwaitOff(context.Context) (qemu.Power, error)
	// Stopped reports whether the keeper has paused it.
	Stopped() bool
	ListenToConsole(func([]byte))
	TypeOnConsole([]byte) error
}

// Blueprint stands for a PC until its image has been pulled.
type Blueprint struct {
	Dir      string
	Build    *snapshotv1.Build
	Platform *snapshotv1.Platform
	// Launch returns a PC that is off. It is called until it succeeds.
	Launch func(ctx context.Context, hardware qemu.PC, imagePath, filesystem string) (PC, error)
	// Release frees what Launch needs.
	Release func()
}

// Network reaches the guests of this host.
type Network interface {
	ServeGuest(ctx context.Context, address netip.Addr, config func() network.GuestConfig, answered func()) error
	DialGuest(ctx context.Context, address netip.Addr, port uint16) (net.Conn, error)
	PingGuest(address netip.Addr, timeout time.Duration) error
	Traffic(netip.Addr) (received, sent uint64, err error)
}

// Host is what the full VMs of one host share.
type Host struct {
	network Network
	logger  *slog.Logger

	boots, dhcpReplies prometheus.Counter
	powerOffs, logins  *prometheus.CounterVec
}

// NewHost registers the metrics of full VMs.
func NewHost(network Network, logger *slog.Logger, registerer prometheus.Registerer) *Host {
	factory := promauto.With(registerer)
	return &Host{
		network: network, logger: logger,
		boots:       factory.NewCounter(prometheus.CounterOpts{Name: "vmpool_fullvm_boots_total", Help: "Times that a full VM was powered on."}),
		dhcpReplies: factory.NewCounter(prometheus.CounterOpts{Name: "vmpool_fullvm_dhcp_replies_total", Help: "Answers to full VMs' DHCP requests."}),
		powerOffs: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_fullvm_power_offs_total", Help: "Times that a full VM went off, by cause.",
		}, []string{"cause"}),
		logins: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "vmpool_fullvm_ssh_logins_total", Help: "Logins to full VMs for an exec or a forwarded port, by result.",
		}, []string{"result"}),
	}
}

// Plan returns a VM that gets its QEMU once its pod's image is there.
func (h *Host) Plan(blueprint Blueprint) worker.VM {
	vm := h.newVM(blueprint.Dir)
	vm.blueprint = blueprint
	return vm
}

// Adopt returns the VM of a PC that an earlier hostd has left, or that was restored or has moved
// here. It does nothing to the guest until it is told of the pod.
func (h *Host) Adopt(pc PC, frozen bool) worker.VM {
	vm := h.newVM(pc.Dir())
	vm.blueprint = Blueprint{Dir: pc.Dir(), Build: pc.Build(), Platform: pc.Platform(), Release: func() {}}
	vm.frozen.Store(frozen)
	vm.take(pc)
	return vm
}
