//go:build integration

package network

import (
	"encoding/binary"
	"testing"

	"github.com/mdlayher/netlink"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/network/conntrack"
)

// fixTimeout marks a flow as the kernel marks those that it makes when two UDP packets race.
func fixTimeout(flow conntrack.Flow) error {
	const original, status, confirmed, fixedTimeout = 1, 3, 1 << 3, 1 << 10
	e := netlink.NewAttributeEncoder()
	e.ByteOrder = binary.BigEndian
	e.Nested(original, func(e *netlink.AttributeEncoder) error {
		e.Nested(1, func(addresses *netlink.AttributeEncoder) error {
			addresses.Bytes(1, flow.Original.Source.Addr().AsSlice())
			addresses.Bytes(2, flow.Original.Destination.Addr().AsSlice())
			return nil
		})
		e.Nested(2, func(ports *netlink.AttributeEncoder) error {
			ports.Uint8(1, flow.Protocol)
			ports.Uint16(2, flow.Original.Source.Port())
			ports.Uint16(3, flow.Original.Destination.Port())
			return nil
		})
		return nil
	})
	e.Uint32(status, confirmed|fixedTimeout)
	attributes, err := e.Encode()
	if err != nil {
		return err
	}
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	_, err = conn.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_CTNETLINK << 8, Flags: netlink.Request | netlink.Acknowledge},
		Data:   append([]byte{unix.AF_INET, unix.NFNETLINK_V0, 0, 0}, attributes...),
	})
	return err
}

func TestAFlowThatCannotBeProlongedIsReplaced(t *testing.T) {
	flow := flowOf("pod:1 peer:2 peer:2 pod:1")
	flow.Protocol, flow.State, flow.TimeoutSeconds = unix.IPPROTO_UDP, 0, 6000
	for _, ends := range []string{"pod:1 peer:2 peer:2 pod:1", "peer:2 pod:1 pod:1 peer:2"} {
		brief := flowOf(ends)
		brief.Protocol, brief.State, brief.Answered = unix.IPPROTO_UDP, 0, false
		var table *conntrack.Table
		space := newSpace(t)
		space.do(func() (err error) { table, err = conntrack.Open(); return err })
		t.Cleanup(table.Close)
		require.NoError(t, table.Add(brief))
		space.do(func() error { return fixTimeout(brief) })

		require.NoError(t, adopt(table, flow, traveller), ends)
		got, found, err := table.Find(flow.Protocol, flow.Original)
		require.NoError(t, err)
		require.True(t, found, ends)
		require.Equal(t, flow.Original, got.Original, ends)
		require.Greater(t, got.TimeoutSeconds, brief.TimeoutSeconds, ends)
	}
}
