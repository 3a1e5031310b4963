//go:build integration

package network

import (
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/network/conntrack"
)

func TestAVMOpensOnlyItsShareOfConnections(t *testing.T) {
	const limit, target = 20, "10.208.1.2:80"
	one := newLab(t).machine("192.0.2.1")
	one.config.MaxConnections = limit
	greedy := one.open(twoHosts()).vm("10.208.1.1", nil)
	server := one.vm("10.208.1.2", nil)
	open := func() (net.Conn, error) { return greedy.dial("tcp", target, 20*time.Second) }
	var held []net.Conn
	for range limit {
		conn, err := open()
		require.NoError(t, err)
		defer conn.Close()
		held = append(held, conn)
	}
	requireRefused := func(when string) {
		for _, protocol := range []string{"tcp", "udp"} {
			_, err := greedy.ask(protocol, target, 20*time.Second)
			require.ErrorIs(t, err, syscall.ECONNREFUSED, "%s %s", protocol, when)
		}
	}
	requireRefused("past the limit")
	one.do(func() error {
		addresses, err := atTheirLimit()
		require.Equal(t, []netip.Addr{netip.MustParseAddr("10.208.1.1")}, addresses)
		return err
	})

	_, err := exchange(held[0], 20*time.Second)
	require.NoError(t, err, "open connections go on")
	server.reaches("10.208.1.1:80", "10.208.1.1 sees 10.208.1.2")
	one.vm("10.208.1.3", nil).reaches(target, "10.208.1.2 sees 10.208.1.3")

	one.open(twoHosts(hostPeer("192.0.2.3", "10.208.3.0/24")))
	requireRefused("after a restart of hostd and a change of the pool")

	for _, conn := range held[:limit/2] {
		require.NoError(t, conn.Close())
	}
	require.Eventually(t, func() bool {
		conn, err := open()
		if err == nil {
			held = append(held, conn)
		}
		return err == nil
	}, time.Minute, 50*time.Millisecond, "closed connections do not count")
	defer held[limit].Close()

	one.config.MaxConnections = 0
	one.open(nil)
	require.NotContains(t, one.run("", "nft", "list", "tables"), quotaTableName)
}

func TestAFloodFillsALargeShareExactly(t *testing.T) {
	const limit = 4 * smallestCount
	one := newLab(t).machine("192.0.2.1")
	one.config.MaxConnections = limit
	greedy := one.open(twoHosts()).vm("10.208.1.1", nil)
	one.vm("10.208.1.2", nil)
	var socket *net.UDPConn
	greedy.do(func() (err error) {
		socket, err = net.ListenUDP("udp4", nil)
		return err
	})
	defer socket.Close()
	for port, tracked := 1000, 0; tracked < limit || port < 1000+2*limit; {
		for range 256 {
			port++
			_, err := socket.WriteToUDP([]byte("?"), &net.UDPAddr{IP: net.IPv4(10, 208, 1, 2), Port: port%30_000 + 10_000})
			require.NoError(t, err)
		}
		one.do(func() error {
			table, err := conntrack.Open()
			if err != nil {
				return err
			}
			defer table.Close()
			flows, err := table.Of(netip.MustParseAddr("10.208.1.1"))
			tracked = len(flows)
			return err
		})
		require.LessOrEqual(t, tracked, limit)
	}
}
