// Package host is the heart of hostd. It fences and admits the leader's orders, keeps one worker
// for each pod, and serves the host's API.
package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/capacity"
	"github.com/vmpool/vmpool/internal/host/feed"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/host/worker"
	"github.com/vmpool/vmpool/internal/tracing"
)

// settleTimeout bounds how long one VM that is hard to reattach to delays the host's start.
const settleTimeout = 5 * time.Second

// Config is what a Host stands on.
type Config struct {
	Workers *worker.Environment
	Offered *podv1.Resources
	// DiskReserve is the part of the file system that is not set aside for VMs.
	DiskReserve    int64
	DiskOvercommit float64
	// Info describes the host until SetInfo is called.
	Info   *hostv1.HostInfo
	Fabric Fabric
	// StateFilesystem measures the file system of the state directory.
	StateFilesystem func() (*podv1.FilesystemUsage, error)
	// Caller returns the name of the host that a call comes from.
	Caller     func(context.Context) (string, error)
	Registerer prometheus.Registerer
	// Tracer is nil while tracing is off.
	Tracer *tracing.Tracer
}

// Host implements hostv1.HostServer.
type Host struct {
	hostv1.UnimplementedHostServer

	config    Config
	logger    *slog.Logger
	records   *records.Store
	snapshots *snapshots.Holder
	fence     *fence
	ledger    *capacity.Ledger
	feed      *feed.Feed
	metrics   *metrics
	meter     cpuMeter
	readers   logReaders
	// orders lets one order at a time work on a pod's records.
	orders podLocks

	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	routes, cluster sequencer

	// promising lets one pod at a time take disk for its volumes.
	promising sync.Mutex
	// mirroring is held while a running VM's volume is copied.
	mirroring chan struct{}
	// describing guards info, which lacks the volumes.
	describing sync.Mutex
	info       *hostv1.HostInfo

	mu      sync.Mutex
	pods    map[string]*pod
	problem string
}

// pod is an admitted pod. It has a worker unless its records are damaged.
type pod struct {
	worker *worker.Worker
	damage error
	// removed is closed once nothing is left of the pod.
	removed chan struct{}
}

// Start reads the records and reattaches to the VMs that are still running.
func Start(config Config) (*Host, error) {
	store, logger := config.Workers.Records, config.Workers.Logger
	fence, err := openFence(store, logger)
	if err != nil {
		return nil, err
	}
	stored, err := store.Pods()
	if err != nil {
		return nil, fmt.Errorf("read the pods' records: %w", err)
	}
	h := &Host{config: config, logger: logger, records: store, snapshots: config.Workers.Snapshots, fence: fence, pods: map[string]*pod{}}
	h.ctx, h.cancel = context.WithCancel(context.Background())
	h.mirroring = make(chan struct{}, 1)
	h.ledger = capacity.NewLedger(config.Offered, fence.firstVersion())
	h.feed = feed.New(fence.firstVersion(), h.ledger.Capacity)
	h.metrics = newMetrics(h)
	h.chargeStore()
	h.SetInfo(config.Info)
	h.snapshots.Serve(h.feed, h.storeAllowance)
	if volumes := config.Workers.Volumes; volumes != nil {
		volumes.Serve(func() { h.publishInfo(nil) })
	}
	// All come before any worker, which could otherwise tidy away the disk of another.
	for _, record := range stored {
		if !worker.Freed(record.Progress) {
			h.inheritVolumes(record)
		}
	}
	for _, record := range stored {
		h.inherit(record)
	}
	h.awaitSettled()
	h.running.Go(h.sweep)
	h.running.Go(h.keepChargingStore)
	h.running.Go(func() { h.snapshots.Run(h.ctx) })
	return h, nil
}

// Close lets go of every VM, and leaves them running. No call may be in progress.
func (h *Host) Close() {
	h.cancel()
	h.running.Wait()
}

// SetInfo replaces the host's description. While it has a problem, the host admits no pod.
func (h *Host) SetInfo(info *hostv1.HostInfo) {
	h.mu.Lock()
	h.problem = info.GetProblem()
	h.mu.Unlock()
	h.publishInfo(info)
}

// Capacity returns the host's offer and its use.
func (h *Host) Capacity() *hostv1.Capacity { return h.ledger.Capacity() }

func (h *Host) inherit(record records.Pod) {
	if record.Damage != nil {
		h.inheritDamaged(record)
		return
	}
	if !worker.Freed(record.Progress) {
		h.ledger.Restore(record.UID, claimOf(record.Desired.Pod.Message))
	}
	w := worker.Inherit(h.config.Workers, observer{h}, record)
	if tombstone, err := h.records.Tombstone(record.UID); err == nil && tombstone.Covers(record.Desired.Generation) {
		w.Remove()
	}
	h.run(record.UID, w)
}

// inheritDamaged reports what is known of a pod, so that the leader does not take it for absent
// while its VM may be running. Its files and its VM are left alone.
func (h *Host) inheritDamaged(record records.Pod) {
	h.logger.Error("a pod's records cannot be used; its VM is left alone", "uid", record.UID, "error", record.Damage)
	report, awaited := record.Progress.Report.Message, worker.Awaited(record)
	if report.GetUid() != record.UID {
		report = worker.Describe(record.Desired, hostv1.VMState_VM_STATE_DOWN, &podv1.Status{Phase: podv1.Phase_PHASE_PENDING})
		report.Uid = record.UID
	}
	if !worker.Freed(record.Progress) {
		// The leader takes any other state of a move's target for proof that the pod is there.
		if report.VmState = hostv1.VMState_VM_STATE_DOWN; awaited {
			report.VmState = hostv1.VMState_VM_STATE_INCOMING
		}
		for _, container := range report.GetStatus().GetContainers() {
			container.Ready = false
		}
		h.ledger.Restore(record.UID, capacity.Claim{Charge: report.Charge, Address: report.Address})
	}
	h.setPod(record.UID, &pod{damage: record.Damage, removed: make(chan struct{})})
	h.feed.Put(report)
	h.feed.Event(&hostv1.PodEvent{Uid: record.UID, Event: &podv1.Event{
		Warning: true,
		Reason:  "RecordDamaged",
		Message: fmt.Sprintf("The host cannot manage the pod's VM: %v", record.Damage),
	}})
}

func (h *Host) awaitSettled() {
	timeout := time.After(settleTimeout)
	for _, w := range h.workers() {
		select {
		case <-w.Settled():
		case <-timeout:
			return
		}
	}
}

func (h *Host) run(uid string, w *worker.Worker) {
	p := &pod{worker: w, removed: make(chan struct{})}
	h.setPod(uid, p)
	h.running.Go(func() {
		if w.Run(h.ctx) == nil {
			h.forget(uid, p)
		}
	})
}

func (h *Host) forget(uid string, p *pod) {
	h.releaseVolumes(uid)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ledger.Release(uid)
	h.feed.Remove(uid)
	delete(h.pods, uid)
	close(p.removed)
	h.logger.Info("pod removed", "uid", uid)
}

func (h *Host) setPod(uid string, p *pod) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.pods[uid] = p
}

func (h *Host) pod(uid string) *pod {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.pods[uid]
}

func (h *Host) workers() []*worker.Worker {
	h.mu.Lock()
	defer h.mu.Unlock()
	var workers []*worker.Worker
	for _, uid := range slices.Sorted(maps.Keys(h.pods)) {
		if w := h.pods[uid].worker; w != nil {
			workers = append(workers, w)
		}
	}
	return workers
}

func claimOf(pod *podv1.Pod) capacity.Claim {
	return capacity.Claim{Charge: pod.GetMachine().GetCharge(), Address: pod.GetNetwork().GetAddress()}
}

// observer passes what workers report to the ledger and the feed.
type observer struct{ *Host }

func (o observer) Report(report *hostv1.PodReport) {
	if worker.IsFinal(report.VmState) {
		o.ledger.Release(report.Uid)
	}
	o.feed.Put(report)
}

func (o observer) Event(event *hostv1.PodEvent) { o.feed.Event(event) }

// Watch implements hostv1.HostServer.
func (h *Host) Watch(request *hostv1.WatchRequest, stream hostv1.Host_WatchServer) error {
	term, release, err := h.fence.enter(request.Epoch)
	if err != nil {
		return h.fail(err)
	}
	release()
	h.fence.noteWatch(records.Order{Epoch: request.Epoch, Sequence: request.Sequence})
	ctx, cancel := context.WithCancelCause(stream.Context())
	defer cancel(nil)
	defer context.AfterFunc(term, func() { cancel(errStaleEpoch) })()
	if err = h.feed.Watch(ctx, speaking(request.ProtocolVersion, stream.Send)); errors.Is(err, errStaleEpoch) {
		return h.fail(err)
	}
	return err
}

// HoldsImages reports whether a pod is on the host and may still need its images.
func (h *Host) HoldsImages(uid string) bool { return h.pod(uid) != nil && !h.isFreed(uid) }
