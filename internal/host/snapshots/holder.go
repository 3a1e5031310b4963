// Package snapshots keeps the snapshots that a host holds: it makes and fetches them within the
// host's limits, reports them, watches them for damage, and collects what nothing needs.
package snapshots

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	// pinPrefix tells this package's pins from those of bundles, templates and images.
	pinPrefix      = "snapshot-"
	maxDamageBytes = 1024
)

// Errors that callers tell apart.
var (
	ErrInvalid = errors.New("invalid order")
	ErrNotHeld = errors.New("the host does not hold the snapshot")
	ErrDropped = errors.New("the snapshot has been dropped from this host")
	ErrNoRoom  = errors.New("the host's disk has no room for the snapshot")
)

var idPattern = regexp.MustCompile(`^[a-z0-9][-a-z0-9]{0,127}$`)

// Limits is what an operator can set.
type Limits struct {
	// MaxSaves is how many saves run at a time. MaxFetches counts copies, restores and pushes, each
	// on their own, so that a wake never waits behind a copy.
	MaxSaves, MaxFetches int64
	// MinFreeBytes is the disk that a save or a copy must leave.
	MinFreeBytes int64
	// ScrubInterval is how often each snapshot is read through.
	ScrubInterval time.Duration
	// CollectInterval is the longest that unneeded chunks stay. Until then they serve the next fork.
	CollectInterval time.Duration
}

// Transfers moves snapshots between this host and elsewhere.
type Transfers interface {
	// Fetch makes the source's subject whole in the store, and holds it in the lease.
	Fetch(context.Context, *snapshot.Lease, *snapshotv1.Source) (snapshot.Digest, snapshot.FetchStats, error)
	Push(context.Context, snapshot.Digest, *snapshotv1.Artifact) (reference string, err error)
}

// Reporter hears what the host holds. Its methods must not block or call the Holder.
type Reporter interface {
	PutSnapshot(*hostv1.SnapshotReport)
	RemoveSnapshot(id string)
}

// Config is what a Holder stands on.
type Config struct {
	Limits
	// Dir is the store's.
	Dir       string
	Records   *records.Store
	Transfers Transfers
	// FreeBytes measures the store's file system.
	FreeBytes  func() (uint64, error)
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Holder owns the host's store. It is safe for concurrent use.
type Holder struct {
	config    Config
	store     *snapshot.Store
	metrics   *metrics
	allowance func() int64

	saves, copies, restores, pushes *semaphore.Weighted
	// damaged and littered wake the upkeep.
	damaged, littered chan struct{}
	working           sync.WaitGroup

	// mu also orders the writes of records and pins. A snapshot is pinned before it is recorded,
	// and unpinned after it is dropped.
	mu       sync.Mutex
	entries  map[string]records.Snapshot
	jobs     map[string]*Job
	reporter Reporter
	// unreadable says why a snapshot's record cannot be used. Its pin stays.
	unreadable map[string]error
}

// Open opens the store, and brings its pins in line with the records.
func Open(config Config) (*Holder, error) {
	h := &Holder{
		config:     config,
		saves:      semaphore.NewWeighted(config.MaxSaves),
		copies:     semaphore.NewWeighted(config.MaxFetches),
		restores:   semaphore.NewWeighted(config.MaxFetches),
		pushes:     semaphore.NewWeighted(config.MaxFetches),
		damaged:    make(chan struct{}, 1),
		littered:   make(chan struct{}, 1),
		entries:    map[string]records.Snapshot{},
		jobs:       map[string]*Job{},
		unreadable: map[string]error{},
	}
	ids, err := config.Records.SnapshotIDs()
	if err != nil {
		return nil, fmt.Errorf("read the snapshots' records: %w", err)
	}
	if h.store, err = snapshot.Open(config.Dir, snapshot.Options{OnDamage: func() { raise(h.damaged) }}); err != nil {
		return nil, err
	}
	for _, id := range ids {
		entry, err := config.Records.Snapshot(id)
		if err == nil && !entry.Dropped && entry.Report.Message.GetName().GetId() != id {
			err = fmt.Errorf("%w: it describes another snapshot", records.ErrCorrupt)
		}
		if err != nil {
			config.Logger.Error("a snapshot's record cannot be used; its data is kept", "snapshot", id, "error", err)
			h.unreadable[id] = err
			continue
		}
		h.entries[id] = entry
	}
	h.mendPins()
	h.metrics = newMetrics(h)
	return h, nil
}

func (h *Holder) mendPins() {
	pinned := map[string]bool{}
	for _, pin := range h.store.Pins() {
		id, own := strings.CutPrefix(pin.Name, pinPrefix)
		if !own || h.unreadable[id] != nil {
			continue
		}
		if pinned[id] = pin.Err == nil; h.held(id) == nil {
			h.unpin(id)
		}
	}
	for id := range h.entries {
		if report := h.held(id); report != nil && !pinned[id] {
			if err := h.store.Pin(pinPrefix+id, manifestOf(report), nil); err != nil {
				h.config.Logger.Error("cannot pin a snapshot again", "snapshot", id, "error", err)
			}
		}
	}
}

// unpin leaves a failure to the next start of hostd.
func (h *Holder) unpin(id string) {
	if err := h.store.Unpin(pinPrefix + id); err != nil {
		h.config.Logger.Error("cannot unpin a snapshot", "snapshot", id, "error", err)
	}
}

// Close waits for the jobs, whose contexts must have ended, and closes the store.
func (h *Holder) Close() error {
	h.working.Wait()
	return h.store.Close()
}

// Store returns the store, which bundles, templates and images share.
func (h *Holder) Store() *snapshot.Store { return h.store }

// Serve reports every snapshot, and then every change. allowance says by how much the store may
// grow before it takes disk that VMs are promised. Serve comes before any order.
func (h *Holder) Serve(reporter Reporter, allowance func() int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.reporter, h.allowance = reporter, allowance
	for id := range h.entries {
		if report := h.held(id); report != nil {
			reporter.PutSnapshot(report)
		}
	}
	h.reportUnreadable()
}

// CheckName says what is wrong with a snapshot's name.
func CheckName(name *hostv1.SnapshotName) error {
	if err := checkID(name.GetId()); err != nil {
		return err
	}
	if name.Namespace == "" {
		return fmt.Errorf("%w: the snapshot's name has no namespace", ErrInvalid)
	}
	return nil
}

func checkID(id string) error {
	if !idPattern.MatchString(id) {
		return fmt.Errorf("%w: the snapshot ID %.140q is not up to 128 lower-case letters, digits and dashes", ErrInvalid, id)
	}
	return nil
}

// held returns the report of a snapshot that the host holds, or nil. It needs the lock.
func (h *Holder) held(id string) *hostv1.SnapshotReport {
	if entry := h.entries[id]; !entry.Dropped {
		return entry.Report.Message
	}
	return nil
}

func (h *Holder) report(id string) *hostv1.SnapshotReport {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.held(id)
}

// manifestOf relies on the report being this package's own.
func manifestOf(report *hostv1.SnapshotReport) snapshot.Digest {
	digest, _ := snapshot.ParseDigest(report.GetManifest())
	return digest
}

// Knows reports whether the host holds, is getting or has dropped a snapshot.
func (h *Holder) Knows(id string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, known := h.entries[id]
	return known || h.unreadable[id] != nil || h.jobs[id] != nil
}

// Drop lets go of a snapshot and ends the work on it, unless a later order has asked for it. It
// works on a full disk.
func (h *Holder) Drop(order records.Order, id string) error {
	if err := checkID(id); err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.unreadable[id]; errors.Is(err, records.ErrNewer) {
		return err
	}
	job := h.jobs[id]
	if order.Before(h.entries[id].Order) || job != nil && order.Before(job.order) {
		return nil
	}
	dropped := records.Snapshot{Order: order, Dropped: true, Checked: time.Now()}
	if err := h.config.Records.PutSnapshot(id, dropped); err != nil {
		h.config.Logger.Error("cannot record that a snapshot was dropped", "snapshot", id, "error", err)
		if err := h.config.Records.DeleteSnapshot(id); err != nil {
			return err
		}
	}
	if job != nil {
		job.cancel(ErrDropped)
		delete(h.jobs, id)
	}
	if h.held(id) != nil || h.unreadable[id] != nil {
		h.reporter.RemoveSnapshot(id)
		h.config.Logger.Info("snapshot dropped", "snapshot", id)
	}
	h.entries[id] = dropped
	delete(h.unreadable, id)
	h.unpin(id)
	raise(h.littered)
	return nil
}

// LatestDrop returns the latest order among the drops made before a time.
func (h *Holder) LatestDrop(before time.Time) (latest records.Order) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, entry := range h.entries {
		if entry.Dropped && entry.Checked.Before(before) {
			latest = latest.Later(entry.Order)
		}
	}
	return latest
}

// ForgetDrops forgets the drops made before a time. The caller now holds off orders up to LatestDrop.
func (h *Holder) ForgetDrops(before time.Time) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id, entry := range h.entries {
		if entry.Dropped && entry.Checked.Before(before) {
			if err := h.config.Records.DeleteSnapshot(id); err != nil {
				return err
			}
			delete(h.entries, id)
		}
	}
	return nil
}

// setDamage reports what is wrong with a copy, or that nothing is. It needs the lock.
func (h *Holder) setDamage(id string, damage error) {
	last := h.held(id)
	if last == nil || (last.Damage != "") == (damage != nil) {
		return
	}
	report := proto.CloneOf(last)
	if report.Damage = ""; damage != nil {
		report.Damage = damageText(damage)
		h.config.Logger.Error("a snapshot is damaged", "snapshot", id, "error", damage)
	}
	entry := h.entries[id]
	entry.Report = records.WireOf(report)
	h.entries[id] = entry
	h.reporter.PutSnapshot(report)
}

func raise(signal chan<- struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}
