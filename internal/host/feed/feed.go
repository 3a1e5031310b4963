// Package feed carries a host's reports to those who watch it. Writers never wait for a reader:
// a reader that falls behind gets only the newest report of each pod, and loses the oldest events.
package feed

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

const (
	// heartbeat is just under the two seconds that the protocol promises. A leader hears every host's.
	heartbeat = 1900 * time.Millisecond
	// A page is closed once it passes pageBytes, well under gRPC's limit of 4 MiB.
	pageBytes     = 512 << 10
	eventsPerPage = 128
	eventBacklog  = 1024
)

// Feed is the newest report of each pod and snapshot. Messages handed to it must not be changed afterwards.
type Feed struct {
	capacity func() *hostv1.Capacity

	mu        sync.Mutex
	version   uint64
	info      *hostv1.HostInfo
	reports   map[string]*hostv1.PodReport
	snapshots map[string]*hostv1.SnapshotReport
	watchers  map[*watcher]struct{}
	// unseen are the events from while nobody watched.
	unseen []*hostv1.PodEvent
}

// subject is a pod by its UID, or a snapshot by its ID.
type subject struct {
	id       string
	snapshot bool
}

// watcher is what one reader has yet to be sent.
type watcher struct {
	wake chan struct{}
	// queue holds each subject of queued once, oldest change first.
	queue  []subject
	queued map[subject]bool
	// inventory counts the subjects at the head of the queue that belong to the inventory.
	inventory int
	complete  bool
	events    []*hostv1.PodEvent
	info      *hostv1.HostInfo
}

// New returns an empty feed whose reports have versions above firstVersion.
func New(firstVersion uint64, capacity func() *hostv1.Capacity) *Feed {
	return &Feed{
		capacity:  capacity,
		version:   firstVersion,
		reports:   map[string]*hostv1.PodReport{},
		snapshots: map[string]*hostv1.SnapshotReport{},
		watchers:  map[*watcher]struct{}{},
	}
}

// SetInfo replaces the host's description.
func (f *Feed) SetInfo(info *hostv1.HostInfo) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if proto.Equal(f.info, info) {
		return
	}
	f.info = info
	for w := range f.watchers {
		w.signal()
	}
}

// Put gives a report its version and replaces the pod's last one, unless nothing has changed.
func (f *Feed) Put(report *hostv1.PodReport) {
	f.mu.Lock()
	defer f.mu.Unlock()
	last := f.reports[report.Uid]
	if report.Version = last.GetVersion(); proto.Equal(last, report) {
		return
	}
	f.version++
	report.Version = f.version
	f.reports[report.Uid] = report
	f.changed(subject{id: report.Uid})
}

// Remove says that the host has nothing left of a pod.
func (f *Feed) Remove(uid string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.reports, uid)
	f.changed(subject{id: uid})
}

// PutSnapshot replaces the report of a snapshot that the host holds.
func (f *Feed) PutSnapshot(report *hostv1.SnapshotReport) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if id := report.Name.GetId(); !proto.Equal(f.snapshots[id], report) {
		f.snapshots[id] = report
		f.changed(subject{id: id, snapshot: true})
	}
}

// RemoveSnapshot says that the host no longer holds a snapshot.
func (f *Feed) RemoveSnapshot(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.snapshots, id)
	f.changed(subject{id: id, snapshot: true})
}

func (f *Feed) changed(what subject) {
	for w := range f.watchers {
		w.enqueue(what)
		w.signal()
	}
}

func (w *watcher) enqueue(what subject) {
	if !w.queued[what] {
		w.queued[what] = true
		w.queue = append(w.queue, what)
	}
}

// Event sends an event to every watcher, or else to the next one.
func (f *Feed) Event(event *hostv1.PodEvent) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.watchers) == 0 {
		f.unseen = appendEvent(f.unseen, event)
	}
	for w := range f.watchers {
		w.events = appendEvent(w.events, event)
		w.signal()
	}
}

func appendEvent(events []*hostv1.PodEvent, event *hostv1.PodEvent) []*hostv1.PodEvent {
	if len(events) == eventBacklog {
		events = events[1:]
	}
	return append(events, event)
}

// Report returns a pod's newest report, or nil.
func (f *Feed) Report(uid string) *hostv1.PodReport {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.reports[uid]
}

// Reports returns the newest report of every pod.
func (f *Feed) Reports() []*hostv1.PodReport {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Values(f.reports))
}

// Watch sends the inventory and then every change, until ctx ends or send fails.
func (f *Feed) Watch(ctx context.Context, send func(*hostv1.WatchResponse) error) error {
	w := f.subscribe()
	defer f.unsubscribe(w)
	timer := time.NewTimer(heartbeat)
	defer timer.Stop()
	for ctx.Err() == nil {
		page := f.nextPage(w)
		// Read after the reports, so that it counts every change in them.
		page.Capacity = f.capacity()
		if err := send(page); err != nil {
			return err
		}
		timer.Reset(heartbeat)
		select {
		case <-ctx.Done():
		case <-w.wake:
		case <-timer.C:
		}
	}
	return context.Cause(ctx)
}

func (f *Feed) subscribe() *watcher {
	f.mu.Lock()
	defer f.mu.Unlock()
	w := &watcher{
		wake:      make(chan struct{}, 1),
		queued:    map[subject]bool{},
		inventory: len(f.reports) + len(f.snapshots),
		events:    f.unseen,
	}
	for _, id := range slices.Sorted(maps.Keys(f.snapshots)) {
		w.enqueue(subject{id: id, snapshot: true})
	}
	for _, uid := range slices.Sorted(maps.Keys(f.reports)) {
		w.enqueue(subject{id: uid})
	}
	f.unseen = nil
	f.watchers[w] = struct{}{}
	return w
}

func (f *Feed) unsubscribe(w *watcher) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.watchers, w)
}

func (f *Feed) nextPage(w *watcher) *hostv1.WatchResponse {
	f.mu.Lock()
	defer f.mu.Unlock()
	page := &hostv1.WatchResponse{}
	if w.info != f.info {
		page.Info, w.info = f.info, f.info
	}
	for size := 0; len(w.queue) > 0 && size < pageBytes; {
		next := w.queue[0]
		w.queue, w.inventory = w.queue[1:], max(w.inventory-1, 0)
		delete(w.queued, next)
		size += f.add(page, next)
	}
	if !w.complete && w.inventory == 0 {
		page.InventoryComplete, w.complete = true, true
	}
	if w.complete {
		count := min(len(w.events), eventsPerPage)
		page.Events, w.events = slices.Clone(w.events[:count]), w.events[count:]
	}
	if len(w.queue) > 0 || len(w.events) > 0 {
		w.signal()
	}
	return page
}

// add puts the newest word on a subject in a page, and returns its size.
func (f *Feed) add(page *hostv1.WatchResponse, what subject) int {
	pod, snapshot := f.reports[what.id], f.snapshots[what.id]
	switch {
	case what.snapshot && snapshot != nil:
		page.Snapshots = append(page.Snapshots, snapshot)
		return proto.Size(snapshot)
	case what.snapshot:
		page.RemovedSnapshotIds = append(page.RemovedSnapshotIds, what.id)
	case pod != nil:
		page.Pods = append(page.Pods, pod)
		return proto.Size(pod)
	default:
		page.RemovedPodUids = append(page.RemovedPodUids, what.id)
	}
	return len(what.id)
}

func (w *watcher) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}
