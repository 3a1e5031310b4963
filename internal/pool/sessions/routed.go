package sessions

import (
	"net/netip"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// Routed reports whether every host but the one to ignore has confirmed a table that sends the
// address to the given host.
func (m *Manager) Routed(address netip.Addr, to, ignore string) bool {
	// Most hosts share one table.
	tables := map[*hostv1.Routes]bool{}
	m.mu.Lock()
	for name, f := range m.hosts {
		if s := f.current.Load(); name != ignore && s != nil {
			tables[s.routes.Load()] = true
		} else if name != ignore {
			tables[nil] = true
		}
	}
	m.mu.Unlock()
	for table := range tables {
		if hostOf(table, address) != to {
			return false
		}
	}
	return true
}

func hostOf(table *hostv1.Routes, address netip.Addr) (host string) {
	longest := -1
	for _, peer := range table.GetPeers() {
		for _, text := range peer.GetPrefixes() {
			if prefix, err := netip.ParsePrefix(text); err == nil && prefix.Bits() > longest && prefix.Contains(address) {
				host, longest = peer.GetName(), prefix.Bits()
			}
		}
	}
	return host
}
