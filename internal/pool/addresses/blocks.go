package addresses

import (
	"maps"
	"net/netip"
	"slices"
)

// Block returns the host's block. It is not valid when the host has none.
func (b *Book) Block(host string) netip.Prefix {
	if own := b.blockOf[host]; own != nil {
		return own.prefix
	}
	return netip.Prefix{}
}

// AdoptBlock gives a host the block that it had before, unless that is no longer a free block of
// this range.
func (b *Book) AdoptBlock(host string, prefix netip.Prefix) {
	if wanted := b.blockAt(prefix.Addr()); b.blockOf[host] == nil && wanted != nil && wanted.prefix == prefix && wanted.host == "" {
		b.setOwner(wanted, host)
	}
}

// AssignBlock gives the emptiest free block to a host that has none, and reports whether it did.
func (b *Book) AssignBlock(host string) bool {
	if b.blockOf[host] != nil || len(b.blockOf) == len(b.blocks) {
		return false
	}
	var best *block
	for i := range b.blocks {
		if candidate := &b.blocks[i]; candidate.host == "" && (best == nil || candidate.taken < best.taken) {
			best = candidate
		}
	}
	b.setOwner(best, host)
	return true
}

// ReleaseBlock takes the host's block away. Pods keep the addresses that they have in it.
func (b *Book) ReleaseBlock(host string) {
	if own := b.blockOf[host]; own != nil {
		b.setOwner(own, "")
	}
}

func (b *Book) setOwner(of *block, host string) {
	delete(b.blockOf, of.host)
	if of.host = host; host != "" {
		b.blockOf[host] = of
	}
	b.version++
	for address := of.prefix.Addr(); of.prefix.Contains(address); address = address.Next() {
		b.route(address, of)
	}
}

func (b *Book) route(address netip.Addr, home *block) {
	// The pod that came first has the address, on the host where it came last: one that it has left
	// may be unable to say so.
	host, holders := "", b.holders[address]
	for _, holder := range holders {
		if holder.Pod == holders[0].Pod && holder.Host != "" {
			host = holder.Host
		}
	}
	if host == home.host {
		host = ""
	}
	if b.exceptions[address] == host {
		return
	}
	b.version++
	if host == "" {
		delete(b.exceptions, address)
	} else {
		b.exceptions[address] = host
	}
}

// Version rises whenever Prefixes changes.
func (b *Book) Version() uint64 { return b.version }

// Prefixes returns what is routed to each host: its block first, then its exceptions in order.
func (b *Book) Prefixes() map[string][]netip.Prefix {
	prefixes := make(map[string][]netip.Prefix, len(b.blockOf))
	for host, own := range b.blockOf {
		prefixes[host] = []netip.Prefix{own.prefix}
	}
	for _, address := range slices.SortedFunc(maps.Keys(b.exceptions), netip.Addr.Compare) {
		host := b.exceptions[address]
		prefixes[host] = append(prefixes[host], netip.PrefixFrom(address, 32))
	}
	return prefixes
}
