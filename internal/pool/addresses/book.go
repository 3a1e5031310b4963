// Package addresses hands out a pool's pod addresses. It does no I/O and reads no clock.
//
// Addresses belong to pods. Blocks only keep routing small: a host gets one route for its block,
// and one more for each of its pods whose address lies outside it.
package addresses

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// Rest is how long a freed address stays unused, so that peers and Services forget its last pod.
const Rest = 30 * time.Second

// Range is the addresses of a pool, and how they are cut into blocks.
type Range struct {
	prefix    netip.Prefix
	blockBits int
}

// NewRange checks a range. One that is smaller than a block becomes a single block.
func NewRange(prefix netip.Prefix, blockBits int) (Range, error) {
	switch {
	case !prefix.Addr().Is4():
		return Range{}, fmt.Errorf("the pod range %s is not IPv4", prefix)
	case prefix != prefix.Masked():
		return Range{}, fmt.Errorf("the pod range %s does not start at its first address: did you mean %s?", prefix, prefix.Masked())
	case prefix.Bits() < 8 || prefix.Bits() > 30:
		return Range{}, fmt.Errorf("the pod range %s must be between a /8 and a /30", prefix)
	case blockBits < 16 || blockBits > 30:
		return Range{}, fmt.Errorf("a host's block must be between a /16 and a /30, not a /%d", blockBits)
	case blockBits-prefix.Bits() > 16:
		return Range{}, fmt.Errorf("the pod range %s has over 65,536 blocks of /%d: use larger blocks", prefix, blockBits)
	}
	return Range{prefix: prefix, blockBits: max(blockBits, prefix.Bits())}, nil
}

// Prefix returns the whole range.
func (r Range) Prefix() netip.Prefix { return r.prefix }

func (r Range) blockSize() uint32 { return 1 << (32 - r.blockBits) }

// usable leaves out a block's first and last address, which some programs take for broadcasts.
func (r Range) usable() uint32 { return r.blockSize() - 2 }

// Holder is a pod that has an address, and the host on which it has it. A sleeping pod has no
// host, and its address gets no route of its own.
type Holder struct{ Pod, Host string }

type block struct {
	prefix netip.Prefix
	host   string
	// taken counts the usable addresses that are held or resting.
	taken uint32
	// next goes round the block, so that an address is reused as late as possible.
	next uint32
}

type resting struct {
	address netip.Addr
	until   time.Time
}

// Book knows who has which address and block. It is not safe for concurrent use.
type Book struct {
	span    Range
	blocks  []block
	blockOf map[string]*block
	// holders has an entry for each Hold that has not been released, oldest first.
	holders   map[netip.Addr][]Holder
	restUntil map[netip.Addr]time.Time
	restQueue []resting
	// exceptions has the host of each address that is held outside that host's block.
	exceptions map[netip.Addr]string
	version    uint64
}

// NewBook returns an empty book. The seed picks where in each block allocation starts, so that a
// new leader does not go straight for the addresses that the last one had just freed.
func NewBook(span Range, seed uint32) *Book {
	b := &Book{
		span:       span,
		blocks:     make([]block, 1<<(span.blockBits-span.prefix.Bits())),
		blockOf:    map[string]*block{},
		holders:    map[netip.Addr][]Holder{},
		restUntil:  map[netip.Addr]time.Time{},
		exceptions: map[netip.Addr]string{},
	}
	for i := range b.blocks {
		first := offset(span.prefix.Addr(), uint32(i)*span.blockSize())
		b.blocks[i] = block{prefix: netip.PrefixFrom(first, span.blockBits), next: seed % span.usable()}
	}
	return b
}

// Pick returns a free address for a pod on the host, which the caller then holds. It looks in the
// host's block, then in blocks of no host, then in those of hosts for which mayBorrow is true.
func (b *Book) Pick(host string, mayBorrow func(host string) bool, now time.Time) (netip.Addr, bool) {
	b.wake(now)
	if own := b.blockOf[host]; own != nil && own.taken < b.span.usable() {
		return b.pickIn(own), true
	}
	var lender *block
	// From the top, since blocks are given to hosts from the bottom.
	for i := len(b.blocks) - 1; i >= 0; i-- {
		switch candidate := &b.blocks[i]; {
		case candidate.taken == b.span.usable():
		case candidate.host == "":
			return b.pickIn(candidate), true
		case (lender == nil || candidate.taken < lender.taken) && mayBorrow(candidate.host):
			lender = candidate
		}
	}
	if lender == nil {
		return netip.Addr{}, false
	}
	return b.pickIn(lender), true
}

func (b *Book) pickIn(from *block) netip.Addr {
	for {
		address := offset(from.prefix.Addr(), 1+from.next)
		from.next = (from.next + 1) % b.span.usable()
		if !b.isTaken(address) {
			return address
		}
	}
}

// Hold notes that a pod has an address. Holds add up: each needs its own Release.
func (b *Book) Hold(address netip.Addr, holder Holder) {
	b.change(address, func() { b.holders[address] = append(b.holders[address], holder) })
}

// Release undoes one Hold. After the last, the address rests.
func (b *Book) Release(address netip.Addr, holder Holder, now time.Time) {
	i := slices.Index(b.holders[address], holder)
	if i < 0 {
		return
	}
	b.change(address, func() {
		if b.holders[address] = slices.Delete(b.holders[address], i, i+1); len(b.holders[address]) == 0 {
			delete(b.holders, address)
		}
	})
	b.Freed(address, now)
}

// Freed makes an address rest from the given time.
func (b *Book) Freed(address netip.Addr, at time.Time) {
	until := at.Add(Rest)
	if until.After(b.restUntil[address]) {
		b.change(address, func() { b.restUntil[address] = until })
		b.restQueue = append(b.restQueue, resting{address, until})
	}
}

// Contested reports whether any other pod holds the address.
func (b *Book) Contested(address netip.Addr, pod string) bool {
	return slices.ContainsFunc(b.holders[address], func(h Holder) bool { return h.Pod != pod })
}

// Count returns how many addresses pods hold, how many of those need a route of their own, and
// how many the range has for pods.
func (b *Book) Count() (held, exceptions, total int) {
	return len(b.holders), len(b.exceptions), len(b.blocks) * int(b.span.usable())
}

func (b *Book) wake(now time.Time) {
	for len(b.restQueue) > 0 && !b.restQueue[0].until.After(now) {
		first := b.restQueue[0]
		b.restQueue = b.restQueue[1:]
		if b.restUntil[first.address].Equal(first.until) {
			b.change(first.address, func() { delete(b.restUntil, first.address) })
		}
	}
}

func (b *Book) isTaken(address netip.Addr) bool {
	_, rests := b.restUntil[address]
	return rests || len(b.holders[address]) > 0
}

// change applies an edit to one address, and brings its block's count and its route in line.
func (b *Book) change(address netip.Addr, edit func()) {
	before := b.isTaken(address)
	edit()
	home := b.blockAt(address)
	if home == nil {
		return
	}
	if index := number(address) - number(home.prefix.Addr()); index >= 1 && index <= b.span.usable() {
		switch after := b.isTaken(address); {
		case after && !before:
			home.taken++
		case before && !after:
			home.taken--
		}
	}
	b.route(address, home)
}

// blockAt returns nil for an address outside the range, such as one from before it was changed.
func (b *Book) blockAt(address netip.Addr) *block {
	if !b.span.prefix.Contains(address) {
		return nil
	}
	return &b.blocks[(number(address)-number(b.span.prefix.Addr()))/b.span.blockSize()]
}

func number(address netip.Addr) uint32 {
	octets := address.As4()
	return binary.BigEndian.Uint32(octets[:])
}

func offset(from netip.Addr, by uint32) netip.Addr {
	var octets [4]byte
	binary.BigEndian.PutUint32(octets[:], number(from)+by)
	return netip.AddrFrom4(octets)
}
