package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"
)

const formatVersion = 1

// An Entry is one line of the file. One of its fields is set.
type Entry struct {
	Version  int       `json:"version,omitempty"`
	Settings *Settings `json:"settings,omitempty"`
	// Fault replaces an earlier one with its ID.
	Fault    *Fault    `json:"fault,omitempty"`
	Order    *Order    `json:"order,omitempty"`
	Beat     *Beat     `json:"beat,omitempty"`
	Pod      *Pod      `json:"pod,omitempty"`
	Host     *Host     `json:"host,omitempty"`
	Snapshot *Snapshot `json:"snapshot,omitempty"`
	Leader   *Leader   `json:"leader,omitempty"`
	Write    *Write    `json:"write,omitempty"`
	Sample   *Sample   `json:"sample,omitempty"`
	Census   *Census   `json:"census,omitempty"`
}

func (h *History) add(e Entry) {
	if e.Settings != nil {
		h.Settings = *e.Settings
	}
	if e.Fault != nil {
		// Earlier views of the history share the old slice.
		h.Faults = slices.DeleteFunc(slices.Clone(h.Faults), func(f Fault) bool { return f.ID == e.Fault.ID })
	}
	appendTo(&h.Faults, e.Fault)
	appendTo(&h.Orders, e.Order)
	appendTo(&h.Beats, e.Beat)
	appendTo(&h.Pods, e.Pod)
	appendTo(&h.Hosts, e.Host)
	appendTo(&h.Snapshots, e.Snapshot)
	appendTo(&h.Leaders, e.Leader)
	appendTo(&h.Writes, e.Write)
	appendTo(&h.Samples, e.Sample)
	appendTo(&h.Censuses, e.Census)
}

func appendTo[T any](list *[]T, record *T) {
	if record != nil {
		*list = append(*list, *record)
	}
}

// A Log writes a history as it happens, so that a run which is cut short leaves one too.
type Log struct {
	start time.Time

	mu      sync.Mutex
	file    *json.Encoder
	history History
	faults  int
	err     error
}

// NewLog starts a history at settings.Start.
func NewLog(file io.Writer, settings Settings) *Log {
	// The kernel and the API server stamp by the wall clock, so the monotonic reading goes.
	l := &Log{start: settings.Start.Round(0), file: json.NewEncoder(file)}
	l.Add(Entry{Version: formatVersion, Settings: &settings})
	return l
}

// Now returns the present time of the run.
func (l *Log) Now() Time { return l.At(time.Now()) }

// At converts a time of the wall clock.
func (l *Log) At(t time.Time) Time { return t.Sub(l.start) }

// Add records an entry.
func (l *Log) Add(e Entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.history.add(e)
	if l.err == nil {
		l.err = l.file.Encode(e)
	}
}

// NewFault returns a fault that starts now and has no end yet.
func (l *Log) NewFault(kind Kind) Fault {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults++
	return Fault{ID: l.faults, Kind: kind, From: l.Now(), Began: Never, Healing: Never, To: Never}
}

// Fail notes that the history is incomplete.
func (l *Log) Fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = errors.Join(l.err, err)
}

// Err says why the history is incomplete.
func (l *Log) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// History returns all that has been recorded. Its lists are shared, and must not be changed.
func (l *Log) History() History {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.history
}

// Read returns the history that a Log wrote.
func Read(file io.Reader) (History, error) {
	var h History
	decoder := json.NewDecoder(file)
	for line := 1; ; line++ {
		var e Entry
		switch err := decoder.Decode(&e); {
		case errors.Is(err, io.EOF) && line > 1:
			return h, nil
		case err != nil:
			return History{}, fmt.Errorf("line %d of the history: %w", line, err)
		case line == 1 && e.Version != formatVersion:
			return History{}, fmt.Errorf("the history has version %d, and this build reads %d", e.Version, formatVersion)
		}
		h.add(e)
	}
}

// Latest returns the last record of each object, in the order in which they first appeared.
func Latest[T any](records []T, key func(T) string) []T {
	var latest []T
	index := map[string]int{}
	for _, record := range records {
		if i, seen := index[key(record)]; seen {
			latest[i] = record
		} else {
			index[key(record)], latest = len(latest), append(latest, record)
		}
	}
	return latest
}

// PodsNow returns the pods that exist.
func (h History) PodsNow() []Pod {
	return slices.DeleteFunc(Latest(h.Pods, func(p Pod) string { return p.UID }), func(p Pod) bool { return p.Gone })
}

// HostsNow returns the VMHosts that exist.
func (h History) HostsNow() []Host {
	return slices.DeleteFunc(Latest(h.Hosts, func(h Host) string { return h.Name }), func(h Host) bool { return h.Gone })
}

// SnapshotsNow returns the VMSnapshots that exist.
func (h History) SnapshotsNow() []Snapshot {
	return slices.DeleteFunc(Latest(h.Snapshots, func(s Snapshot) string { return s.Name }), func(s Snapshot) bool { return s.Gone })
}
