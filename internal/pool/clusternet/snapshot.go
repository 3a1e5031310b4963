package clusternet

import (
	"maps"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// pageBytes keeps a page well under gRPC's message limit.
const pageBytes = 1 << 20

// Snapshot is the Services and policy sets at one moment. It never changes, and an entry that has
// not changed is the same pointer in the next one.
type Snapshot struct {
	services map[string]*hostv1.Service
	sets     map[string]*hostv1.EndpointSet
	replaced chan struct{}
}

// Replaced is closed when there is a newer snapshot.
func (s *Snapshot) Replaced() <-chan struct{} { return s.replaced }

// Since returns, in at least one page, what a host that has the earlier snapshot lacks.
// With nil, that is everything.
func (s *Snapshot) Since(earlier *Snapshot) []*hostv1.Cluster {
	if earlier == nil {
		earlier = &Snapshot{}
	}
	var pages []*hostv1.Cluster
	size := 0
	pageFor := func(entry proto.Message, name string) *hostv1.Cluster {
		entrySize := proto.Size(entry) + len(name)
		if size += entrySize; pages == nil || size > pageBytes {
			pages = append(pages, &hostv1.Cluster{Services: map[string]*hostv1.Service{}, Sets: map[string]*hostv1.EndpointSet{}})
			size = entrySize
		}
		return pages[len(pages)-1]
	}
	pageFor(nil, "")
	for name, service := range difference(earlier.services, s.services) {
		pageFor(service, name).Services[name] = service
	}
	for name, set := range difference(earlier.sets, s.sets) {
		pageFor(set, name).Sets[name] = set
	}
	return pages
}

// difference has the entries that changed, and an empty one for each that has gone.
func difference[T any](before, after map[string]*T) map[string]*T {
	changed := map[string]*T{}
	for name, entry := range after {
		if before[name] != entry {
			changed[name] = entry
		}
	}
	for name := range before {
		if after[name] == nil {
			changed[name] = new(T)
		}
	}
	return changed
}

// updated returns the entries after the updates, of which a nil one deletes. It copies the map
// only when something differs.
func updated[T proto.Message](entries, updates map[string]T) (result map[string]T, changed bool) {
	result = entries
	for name, update := range updates {
		current, exists := entries[name]
		deletes := !update.ProtoReflect().IsValid()
		if deletes && !exists || !deletes && exists && proto.Equal(current, update) {
			continue
		}
		if !changed {
			changed, result = true, make(map[string]T, len(entries)+1)
			maps.Copy(result, entries)
		}
		if result[name] = update; deletes {
			delete(result, name)
		}
	}
	return result, changed
}
