package host

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/worker"
)

const usageTimeout = 3 * time.Second

// ReadUsage implements hostv1.HostServer.
func (h *Host) ReadUsage(ctx context.Context, _ *hostv1.ReadUsageRequest) (*hostv1.ReadUsageResponse, error) {
	filesystem, err := h.config.StateFilesystem()
	if err != nil {
		return nil, status.Error(codes.Internal, err.Error())
	}
	workers := h.workers()
	response := &hostv1.ReadUsageResponse{Pods: map[string]*podv1.Usage{}, Vms: h.meter.measure(workers), StateFilesystem: filesystem}
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	var (
		mu     sync.Mutex
		asking sync.WaitGroup
	)
	for _, w := range workers {
		asking.Go(func() {
			if usage, err := w.ReadUsage(ctx); err == nil {
				mu.Lock()
				defer mu.Unlock()
				response.Pods[w.Desired().Pod.Message.Uid] = usage
			}
		})
	}
	asking.Wait()
	return response, nil
}

// cpuMeter sums the VMs' use so that CPU time never falls when one of them goes.
type cpuMeter struct {
	mu    sync.Mutex
	last  map[*worker.Worker]time.Duration
	total time.Duration
}

func (m *cpuMeter) measure(workers []*worker.Worker) *podv1.ComputeUsage {
	m.mu.Lock()
	defer m.mu.Unlock()
	var memory uint64
	current := map[*worker.Worker]time.Duration{}
	for _, w := range workers {
		current[w] = m.last[w]
		cost, err := w.Cost()
		if err != nil {
			continue
		}
		if rebooted := cost.CPU < current[w]; rebooted {
			current[w] = 0
		}
		m.total += cost.CPU - current[w]
		current[w] = cost.CPU
		memory += uint64(cost.MemoryBytes)
	}
	m.last = current
	return &podv1.ComputeUsage{CpuNanoseconds: uint64(m.total), MemoryBytes: memory, WorkingSetBytes: memory, RssBytes: memory}
}
