package ledger

import (
	"maps"
	"slices"
)

// volumePins has the persistent volumes that depend on each host.
type volumePins struct {
	// hosts is by volume. reasons is by host and then by volume, apart from the hosts because a
	// record may name one that the ledger does not have yet.
	hosts   map[string][]string
	reasons map[string]map[string]string
}

// PinVolume says which hosts may have data of a volume that is on no other, and why. It replaces the last word.
func (l *Ledger) PinVolume(id string, hosts []string, why string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	pins := &l.volumes
	last := pins.hosts[id]
	if slices.Equal(last, hosts) && (len(hosts) == 0 || pins.reasons[hosts[0]][id] == why) {
		return
	}
	for _, name := range last {
		if delete(pins.reasons[name], id); len(pins.reasons[name]) == 0 {
			delete(pins.reasons, name)
		}
	}
	if pins.hosts[id] = hosts; len(hosts) == 0 {
		delete(pins.hosts, id)
	}
	for _, name := range hosts {
		if pins.reasons[name] == nil {
			pins.reasons[name] = map[string]string{}
		}
		pins.reasons[name][id] = why
	}
	for _, name := range slices.Concat(last, hosts) {
		if l.hosts[name] != nil {
			l.hostChanged(name)
		}
	}
}

// on returns how many volumes depend on a host. For a host that is being drained it names one.
func (p *volumePins) on(h *host) (count int, example string) {
	reasons := p.reasons[h.name]
	if len(reasons) > 0 && h.spec.Draining {
		id := slices.Min(slices.Collect(maps.Keys(reasons)))
		example = id + ": " + reasons[id]
	}
	return len(reasons), example
}
