package daemon

import (
	"context"
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"sync/atomic"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host"
	"github.com/vmpool/vmpool/internal/host/stock"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/qemu"
)

// warmVMs is the stock as workers use it.
type warmVMs struct {
	*stock.Stock[warmVM]
	machines *machines
	network  *network.Network
	// host is nil until it knows all its pods, and so what memory is free.
	host atomic.Pointer[host.Host]
	// removed says that the host has left its pool, and will get no pod.
	removed atomic.Bool
}

type warmVM struct {
	*qemu.WarmVM
	tap network.Spare
}

func newWarmVMs(m *machines, n *network.Network, perSize int) *warmVMs {
	w := &warmVMs{machines: m, network: n}
	w.Stock = stock.New(stock.Config[warmVM]{
		PerSize: perSize, Make: w.make, Unclaimed: w.unclaimed, Logger: m.config.Logger, Registerer: m.config.Registerer,
	})
	return w
}

func (w *warmVMs) unclaimed() int64 {
	h := w.host.Load()
	if h == nil || w.removed.Load() {
		return 0
	}
	capacity := h.Capacity()
	return capacity.Offered.MemoryBytes - capacity.Used.MemoryBytes
}

func (w *warmVMs) make(ctx context.Context, size *podv1.Machine) (warmVM, error) {
	launcher, err := w.machines.awaitReady(ctx)
	if err != nil {
		return warmVM{}, err
	}
	spare, tap, err := network.NewSpare()
	if err != nil {
		return warmVM{}, err
	}
	defer tap.Close()
	vm, err := launcher.Warm(ctx, size, tap)
	return warmVM{vm, spare}, err
}

func (w *warmVMs) Take(ctx context.Context, uid string, size *podv1.Machine, address netip.Addr, policy *podv1.NetworkPolicy) (worker.VM, error) {
	if !w.machines.kindOf(size.DiskBoot != nil).stocked() {
		return nil, nil
	}
	spec := w.machines.spec(uid, size, nil)
	// A pod that has had a VM here goes on with its disk.
	if _, err := os.Lstat(spec.Dir); !errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	vm, found := w.Stock.Take(size)
	if !found {
		return nil, nil
	}
	w.MakeRoom()
	// The tap comes first: a restarted hostd takes a VM in the pod's directory to be plugged.
	if err := w.network.PlugSpare(vm.tap, address, policy); err != nil {
		return nil, errors.Join(err, vm.Discard())
	}
	return w.machines.adapt(vm.Assign(ctx, spec))
}
