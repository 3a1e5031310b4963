package conntrack

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	commandNew, commandGet, commandDelete = 0, 1, 2
	// filterSource is CTA_FILTER_FLAG_CTA_IP_SRC.
	filterSource = 1 << 0
	patience     = 10 * time.Second
	smallTable   = 1000
)

// header is a struct nfgenmsg.
var header = [4]byte{unix.AF_INET, unix.NFNETLINK_V0}

// ErrClash says that another flow has one of a new flow's directions.
var ErrClash = errors.New("another connection has the same addresses and ports")

// Table is the flows of the network namespace in which it was opened.
type Table struct{ conn *netlink.Conn }

// Open connects to the kernel.
func Open() (*Table, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("open connection tracking: %w", err)
	}
	return &Table{conn}, nil
}

// Close leaves the flows as they are.
func (t *Table) Close() { _ = t.conn.Close() }

func request(command uint16, flags netlink.HeaderFlags, fill func(*netlink.AttributeEncoder)) netlink.Message {
	e := newEncoder()
	fill(e)
	data, _ := e.Encode() // fails only for an attribute of 64 KiB
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_CTNETLINK<<8 | command), Flags: netlink.Request | flags},
		Data:   append(header[:], data...),
	}
}

func deletion(flow Flow) netlink.Message {
	return request(commandDelete, netlink.Acknowledge, func(e *netlink.AttributeEncoder) {
		encodeTuple(e, attrOriginal, flow.Protocol, flow.Original)
	})
}

// exchange sends requests in one system call, and returns the answer to the last.
func (t *Table) exchange(requests ...netlink.Message) (answer []netlink.Message, err error) {
	if err := t.conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return nil, err
	}
	if _, err := t.conn.SendMessages(requests); err != nil {
		return nil, err
	}
	for range requests {
		answer, err = t.conn.Receive()
	}
	return answer, err
}

func (t *Table) ask(command uint16, flags netlink.HeaderFlags, fill func(*netlink.AttributeEncoder)) ([]netlink.Message, error) {
	return t.exchange(request(command, flags, fill))
}

// Of returns the flows that an address began or answers.
func (t *Table) Of(address netip.Addr) ([]Flow, error) {
	began := func(flow Flow) bool { return flow.Original.Source.Addr() == address }
	answers := func(flow Flow) bool { return !began(flow) && flow.Reply.Source.Addr() == address }
	if !address.Is4() || isSmall() {
		return t.list(address, func(*netlink.AttributeEncoder) {}, func(flow Flow) bool { return began(flow) || answers(flow) })
	}
	outbound, outboundErr := t.list(address, withSource(attrOriginal, address), began)
	inbound, inboundErr := t.list(address, withSource(attrReply, address), answers)
	return append(outbound, inbound...), errors.Join(outboundErr, inboundErr)
}

// isSmall reports whether reading every flow costs less than a second walk of the kernel's buckets.
func isSmall() bool {
	text, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_count")
	count, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return err == nil && count < smallTable
}

// withSource is a filter that kernels before 5.8 ignore.
func withSource(direction uint16, address netip.Addr) func(*netlink.AttributeEncoder) {
	return func(e *netlink.AttributeEncoder) {
		nest(e, direction, func(e *netlink.AttributeEncoder) {
			nest(e, tupleAddresses, func(e *netlink.AttributeEncoder) { e.Bytes(addressSource, address.AsSlice()) })
		})
		nest(e, attrFilter, func(e *netlink.AttributeEncoder) {
			e.Bytes(direction, binary.NativeEndian.AppendUint32(nil, filterSource))
		})
	}
}

func (t *Table) list(address netip.Addr, filter func(*netlink.AttributeEncoder), wanted func(Flow) bool) (flows []Flow, err error) {
	messages, err := t.ask(commandGet, netlink.Dump, filter)
	if err != nil {
		return nil, fmt.Errorf("list the connections of %s: %w", address, err)
	}
	raw := address.AsSlice()
	for _, message := range messages {
		if !bytes.Contains(message.Data, raw) {
			continue
		}
		if flow, ok := decodeFlow(message.Data); ok && wanted(flow) {
			flows = append(flows, flow)
		}
	}
	return flows, nil
}

// Find returns the flow that has a tuple in either direction.
func (t *Table) Find(protocol uint8, tuple Tuple) (flow Flow, found bool, err error) {
	// The answer claims to be one of several, and only the acknowledgement ends them.
	messages, err := t.ask(commandGet, netlink.Acknowledge, func(e *netlink.AttributeEncoder) { encodeTuple(e, attrOriginal, protocol, tuple) })
	if err != nil || len(messages) == 0 {
		return flow, false, describe("find", tuple, err)
	}
	flow, found = decodeFlow(messages[0].Data)
	return flow, found, nil
}

// Add makes a flow, or returns ErrClash. The kernel picks the reply's destination port if it is zero.
// The flows that it replaces are deleted first, so that packets find none for only microseconds.
func (t *Table) Add(flow Flow, replaces ...Flow) error {
	var requests []netlink.Message
	for _, old := range replaces {
		requests = append(requests, deletion(old))
	}
	_, err := t.exchange(append(requests, request(commandNew, netlink.Create|netlink.Excl|netlink.Acknowledge, flow.encodeNew))...)
	if errors.Is(err, unix.EEXIST) {
		err = ErrClash
	}
	if err != nil {
		return fmt.Errorf("add the connection from %s to %s: %w", flow.Original.Source, flow.Original.Destination, err)
	}
	return nil
}

// Refresh sets the state and the timeout of a flow. It can't if the flow has ended or is ending,
// or is one of those that the kernel keeps for a second when two UDP packets race.
func (t *Table) Refresh(flow Flow) (refreshed bool, err error) {
	_, err = t.ask(commandNew, netlink.Acknowledge, func(e *netlink.AttributeEncoder) {
		encodeTuple(e, attrOriginal, flow.Protocol, flow.Original)
		flow.encodeProgress(e)
	})
	if errors.Is(err, unix.ETIME) || errors.Is(err, unix.EPERM) {
		return false, nil
	}
	return err == nil, describe("refresh", flow.Original, err)
}

// Delete removes a flow, if it exists.
func (t *Table) Delete(flow Flow) error {
	_, err := t.exchange(deletion(flow))
	return describe("delete", flow.Original, err)
}

// describe returns nil for a flow that is not there: any may end at any time.
func describe(action string, tuple Tuple, err error) error {
	if err == nil || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return fmt.Errorf("%s the connection from %s to %s: %w", action, tuple.Source, tuple.Destination, err)
}
