package supervisor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A Partition silently drops packets between two sets of machines. Their links stay up.
type Partition struct {
	From []string
	// To, if empty, is every machine that is not in From, later ones too.
	To []string
	// OneWay lets the packets from To through.
	OneWay bool
	// LossPercent, if not zero, drops only that share of the packets, at random.
	LossPercent int
}

// Offsets in the Ethernet and IPv4 headers.
const (
	macDestination, macSource, etherType = 0, 6, 12
	ipSource, ipDestination              = 12, 16
)

// filter replaces the rules of the hub's bridge, in one step, with those of the cuts and partitions in force.
func (s *Supervisor) filter() error {
	hub := s.machines[0]
	// Without ARP, loss in one direction would stop both.
	rules := [][]expr.Any{verdict(expr.VerdictAccept, isEtherType(unix.ETH_P_ARP))}
	if hub.OutOfBand.IsValid() {
		for _, offset := range []uint32{ipSource, ipDestination} {
			spared := compare(expr.PayloadBaseNetworkHeader, offset, expr.CmpOpEq, hub.OutOfBand.AsSlice())
			rules = append(rules, verdict(expr.VerdictAccept, isEtherType(unix.ETH_P_IP), spared))
		}
	}
	for _, m := range s.machines {
		if m.cut {
			rules = append(rules, s.rulesOf(Partition{From: []string{m.Name}})...)
		}
	}
	for _, f := range s.faults {
		if f.Partition != nil {
			rules = append(rules, s.rulesOf(*f.Partition)...)
		}
	}

	namespace, err := hub.box.Handle().Network()
	if err != nil {
		return err
	}
	defer namespace.Close()
	conn, err := nftables.New(nftables.WithNetNSFd(int(namespace)), nftables.WithSockOptions(roomForAnswers))
	if err != nil {
		return err
	}
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyBridge, Name: "faults"})
	conn.FlushTable(table)
	drops := conn.AddChain(&nftables.Chain{Table: table, Name: "drops"})
	for _, rule := range rules {
		conn.AddRule(&nftables.Rule{Table: table, Chain: drops, Exprs: rule})
	}
	for name, hook := range map[string]*nftables.ChainHook{"from-machines": nftables.ChainHookPrerouting, "from-hub": nftables.ChainHookOutput} {
		entry := conn.AddChain(&nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter})
		conn.AddRule(&nftables.Rule{Table: table, Chain: entry, Exprs: []expr.Any{&expr.Verdict{Kind: expr.VerdictGoto, Chain: drops.Name}}})
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("set the bridge's nftables rules: %w", err)
	}
	return nil
}

// roomForAnswers enlarges the socket, since the kernel takes all rules and answers each before any answer is read.
func roomForAnswers(conn *netlink.Conn) error {
	const bytes = 32 << 20
	return errors.Join(conn.SetReadBuffer(bytes), conn.SetWriteBuffer(bytes))
}

func (s *Supervisor) rulesOf(p Partition) (rules [][]expr.Any) {
	var chance []expr.Any
	if p.LossPercent > 0 {
		chance = []expr.Any{
			&expr.Numgen{Register: 1, Type: unix.NFT_NG_RANDOM, Modulus: 100},
			// The number is in the machine's byte order, and comparisons are in the network's.
			&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 4, Size: 4},
			&expr.Cmp{Register: 1, Op: expr.CmpOpLt, Data: binary.BigEndian.AppendUint32(nil, uint32(p.LossPercent))},
		}
	}
	from := s.macsOf(p.From)
	direction := func(near, far uint32) {
		var farSides [][]expr.Any
		for _, mac := range s.macsOf(p.To) {
			farSides = append(farSides, compare(expr.PayloadBaseLLHeader, far, expr.CmpOpEq, mac))
		}
		if len(p.To) == 0 {
			var others []expr.Any
			for _, mac := range from {
				others = append(others, compare(expr.PayloadBaseLLHeader, far, expr.CmpOpNeq, mac)...)
			}
			farSides = append(farSides, others)
		}
		for _, mac := range from {
			for _, farSide := range farSides {
				rules = append(rules, verdict(expr.VerdictDrop, compare(expr.PayloadBaseLLHeader, near, expr.CmpOpEq, mac), farSide, chance))
			}
		}
	}
	direction(macSource, macDestination)
	if !p.OneWay {
		direction(macDestination, macSource)
	}
	return rules
}

func (s *Supervisor) macsOf(names []string) (macs []net.HardwareAddr) {
	for _, m := range s.machines {
		if slices.Contains(names, m.Name) {
			macs = append(macs, m.mac())
		}
	}
	return macs
}

func isEtherType(kind uint16) []expr.Any {
	return compare(expr.PayloadBaseLLHeader, etherType, expr.CmpOpEq, binary.BigEndian.AppendUint16(nil, kind))
}

func compare(header expr.PayloadBase, offset uint32, op expr.CmpOp, value []byte) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: header, Offset: offset, Len: uint32(len(value))},
		&expr.Cmp{Register: 1, Op: op, Data: value},
	}
}

func verdict(kind expr.VerdictKind, matches ...[]expr.Any) []expr.Any {
	return append(slices.Concat(matches...), &expr.Verdict{Kind: kind})
}
