// Package nft describes nftables tables as values, and replaces them in the kernel atomically.
// It talks netlink, so no text is ever parsed as a rule and no nft program is needed.
package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// elementsPerMessage keeps an attribute under netlink's 64 KiB.
	elementsPerMessage = 400
	// socketBuffer holds a whole transaction, which the kernel takes in one write, and its replies.
	socketBuffer = 128 << 20
)

// Table is the whole content of one table.
type Table struct {
	Name   string
	IPv6   bool
	Sets   []Set
	Chains []Chain
}

// Chain is a list of rules. It is attached to a hook, or else reached by a jump.
type Chain struct {
	Name  string
	Hook  *Hook
	Rules []Rule
}

// Hook is a point on a packet's path.
type Hook struct {
	kind     nftables.ChainType
	point    nftables.ChainHook
	priority nftables.ChainPriority
}

// The points that a chain can hook.
const (
	Prerouting  nftables.ChainHook = unix.NF_INET_PRE_ROUTING
	Input       nftables.ChainHook = unix.NF_INET_LOCAL_IN
	Forward     nftables.ChainHook = unix.NF_INET_FORWARD
	Postrouting nftables.ChainHook = unix.NF_INET_POST_ROUTING
)

// The priorities at which the kernel does its own work. Lower runs first.
const (
	BeforeTracking nftables.ChainPriority = -300
	DestinationNAT nftables.ChainPriority = -100
	Filtering      nftables.ChainPriority = 0
	SourceNAT      nftables.ChainPriority = 100
)

// Filter is a hook that sees every packet.
func Filter(point nftables.ChainHook, priority nftables.ChainPriority) *Hook {
	return &Hook{nftables.ChainTypeFilter, point, priority}
}

// NAT is a hook that sees the first packet of a connection. The first chain to translate wins.
func NAT(point nftables.ChainHook, priority nftables.ChainPriority) *Hook {
	return &Hook{nftables.ChainTypeNAT, point, priority}
}

// Set is a set or map whose key is one or more fields.
type Set struct {
	Name string
	Key  []Field
	// Value makes it a map to these fields; Jumps, a map to chains.
	Value []Field
	Jumps bool
	// Expiry makes it a set that rules fill as packets pass.
	Expiry time.Duration
	// Counts makes it a set for MoreConnections, whose elements last as long as their connections.
	Counts   bool
	Elements []Element
}

// Element is a member of a set.
type Element struct {
	Key, Value Tuple
	Jump       string
}

func (t *Table) handle() *nftables.Table {
	if t.IPv6 {
		return &nftables.Table{Name: t.Name, Family: nftables.TableFamilyIPv6}
	}
	return &nftables.Table{Name: t.Name, Family: nftables.TableFamilyIPv4}
}

func dial() (*nftables.Conn, error) {
	return nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(conn *netlink.Conn) error {
		return errors.Join(conn.SetReadBuffer(socketBuffer), conn.SetWriteBuffer(socketBuffer))
	}))
}

// Replace puts the table in place of the one of its name. No packet sees a state in between.
func (t *Table) Replace() error {
	conn, err := dial()
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	defer func() { _ = conn.CloseLasting() }()

	table := t.handle()
	// Adding it first lets the deletion succeed whether or not it was there.
	conn.DelTable(conn.AddTable(table))
	conn.AddTable(table)
	chains := make([]*nftables.Chain, len(t.Chains))
	for i, chain := range t.Chains {
		chains[i] = &nftables.Chain{Table: table, Name: chain.Name}
		if hook := chain.Hook; hook != nil {
			chains[i].Type, chains[i].Hooknum, chains[i].Priority = hook.kind, &hook.point, &hook.priority
		}
		conn.AddChain(chains[i])
	}
	for i, set := range t.Sets {
		if err := set.add(conn, table, uint32(i+1)); err != nil {
			return fmt.Errorf("nftables set %s: %w", set.Name, err)
		}
	}
	for i, chain := range t.Chains {
		for _, rule := range chain.Rules {
			conn.AddRule(&nftables.Rule{Table: table, Chain: chains[i], Exprs: rule})
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", t.Name, err)
	}
	return nil
}

func (s *Set) add(conn *nftables.Conn, table *nftables.Table, id uint32) error {
	set := &nftables.Set{Table: table, ID: id, Name: s.Name, KeyType: typeOf(s.Key)}
	switch {
	case s.Jumps:
		set.IsMap, set.DataType = true, nftables.TypeVerdict
	case s.Value != nil:
		set.IsMap, set.DataType = true, typeOf(s.Value)
	case s.Expiry > 0:
		set.Dynamic, set.HasTimeout, set.Timeout = true, true, s.Expiry
	case s.Counts:
		set.Dynamic = true
	}
	if err := conn.AddSet(set, nil); err != nil {
		return err
	}
	for page := range slices.Chunk(s.Elements, elementsPerMessage) {
		elements := make([]nftables.SetElement, len(page))
		for i, element := range page {
			elements[i] = nftables.SetElement{Key: []byte(element.Key), Val: []byte(element.Value)}
			if s.Jumps {
				elements[i].VerdictData = &expr.Verdict{Kind: expr.VerdictJump, Chain: element.Jump}
			}
		}
		if err := conn.SetAddElements(set, elements); err != nil {
			return err
		}
	}
	return nil
}

// Intact says whether the kernel has as many rules and elements as the table does.
func (t *Table) Intact() bool {
	conn, err := dial()
	if err != nil {
		return false
	}
	defer func() { _ = conn.CloseLasting() }()

	table := t.handle()
	if _, err := conn.ListTableOfFamily(table.Name, table.Family); err != nil {
		return false
	}
	for _, chain := range t.Chains {
		rules, err := conn.GetRules(table, &nftables.Chain{Name: chain.Name})
		if err != nil || len(rules) != len(chain.Rules) {
			return false
		}
	}
	for _, set := range t.Sets {
		if set.Expiry > 0 || set.Counts {
			continue
		}
		elements, err := conn.GetSetElements(&nftables.Set{Table: table, Name: set.Name})
		if err != nil || len(elements) != len(set.Elements) {
			return false
		}
	}
	return true
}

// Addresses returns the elements of a set whose key is one address.
func Addresses(table, set string) ([]netip.Addr, error) {
	conn, err := dial()
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	defer func() { _ = conn.CloseLasting() }()
	elements, err := conn.GetSetElements(&nftables.Set{Table: (&Table{Name: table}).handle(), Name: set})
	if err != nil {
		return nil, fmt.Errorf("read nftables set %s: %w", set, err)
	}
	var addresses []netip.Addr
	for _, element := range elements {
		if address, ok := netip.AddrFromSlice(element.Key); ok {
			addresses = append(addresses, address)
		}
	}
	return addresses, nil
}

// Delete removes the named tables, of both IP versions. One that is absent is no error.
func Delete(names ...string) error {
	conn, err := dial()
	if err != nil {
		return fmt.Errorf("open nftables: %w", err)
	}
	defer func() { _ = conn.CloseLasting() }()
	for _, name := range names {
		for _, ipv6 := range []bool{false, true} {
			conn.DelTable(conn.AddTable((&Table{Name: name, IPv6: ipv6}).handle()))
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("delete nftables tables: %w", err)
	}
	return nil
}
