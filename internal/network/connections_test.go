package network

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/network/conntrack"
)

var traveller = netip.MustParseAddr("10.0.0.1")

// flowOf takes the source and the destination of the original direction, and then of the reply.
func flowOf(text string) conntrack.Flow {
	ends := each(strings.Fields(strings.NewReplacer(
		"pod", traveller.String(), "peer", "10.0.0.2", "service", "10.96.0.1", "host", "192.0.2.1", "outside", "192.0.2.9", "gateway", Gateway,
	).Replace(text)), netip.MustParseAddrPort)
	return conntrack.Flow{
		Protocol: unix.IPPROTO_TCP, State: conntrack.Established, Answered: true, TimeoutSeconds: 60,
		Original: conntrack.Tuple{Source: ends[0], Destination: ends[1]}, Reply: conntrack.Tuple{Source: ends[2], Destination: ends[3]},
	}
}

func TestWhatAMoveDoesWithEachKindOfFlow(t *testing.T) {
	for _, c := range []struct {
		flow, onTarget         string
		masqueraded, madePlain bool
	}{
		{flow: "pod:1 peer:2 peer:2 pod:1"},
		{flow: "peer:1 pod:2 pod:2 peer:1"},
		{flow: "pod:1 service:80 peer:2 pod:1", madePlain: true},
		{flow: "pod:1 service:80 pod:2 gateway:1"},
		{flow: "pod:1 outside:2 outside:2 host:3", masqueraded: true},
		{flow: "pod:1 service:443 outside:2 host:3", masqueraded: true},
		{flow: "peer:1 service:80 pod:2 peer:1", onTarget: "peer:1 pod:2 pod:2 peer:1"},
		{flow: "outside:1 host:30000 pod:2 host:3", onTarget: "host:3 pod:2 pod:2 host:3"},
	} {
		flow, want := flowOf(c.flow), flowOf(c.flow)
		if c.onTarget != "" {
			want = flowOf(c.onTarget)
		}
		ended := flow
		ended.State = conntrack.TimeWait
		got, err := parseConnections(connectionsMessage(portable([]conntrack.Flow{ended, flow}, traveller)), traveller)
		require.NoError(t, err, c.flow)
		assert.Equal(t, []conntrack.Flow{want}, got, c.flow)
		assert.Equal(t, c.masqueraded, isMasqueraded(flow, traveller), c.flow)
		assert.Equal(t, c.madePlain, leavesPlainFlow(flow, traveller), c.flow)
		assert.Equal(t, c.onTarget != "", isOthersTranslation(flow, traveller), c.flow)
	}
}

func TestTooManyFlowsAreThinned(t *testing.T) {
	open := flowOf("pod:1 peer:2 peer:2 pod:1")
	unanswered, udp := open, open
	unanswered.Answered, udp.Protocol = false, unix.IPPROTO_UDP
	all := []conntrack.Flow{udp, unanswered, open, unanswered}
	for limit, want := range map[int][]conntrack.Flow{4: all, 3: {udp, open, unanswered}, 2: {udp, open}, 1: {open}} {
		got, err := fit(slices.Clone(all), limit)
		require.NoError(t, err)
		assert.Equal(t, want, got, limit)
	}
	_, err := fit([]conntrack.Flow{open, open}, 1)
	assert.ErrorContains(t, err, "2 TCP connections, and a move takes at most 1")
}

func TestBadConnectionsAreRefused(t *testing.T) {
	for want, spoil := range map[string]func(*hostv1.Connections){
		"the protocol 262":    func(m *hostv1.Connections) { m.Connections[0].Protocol += 256 },
		"the state 99":        func(m *hostv1.Connections) { m.Connections[0].TcpState = 99 },
		"70000 is not a port": func(m *hostv1.Connections) { m.Connections[0].Reply.SourcePort = 70000 },
		"not one of 10.0.0.1": func(m *hostv1.Connections) { m.Connections[0].Reply.Source++ },
		"from 0.0.0.0:0":      func(m *hostv1.Connections) { m.Connections[0].Original = nil },
		"the limit is 50000":  func(m *hostv1.Connections) { m.Connections = slices.Repeat(m.Connections, maxConnections+1) },
	} {
		message := connectionsMessage([]conntrack.Flow{flowOf("peer:1 pod:2 pod:2 peer:1")})
		spoil(message)
		_, err := parseConnections(message, traveller)
		assert.ErrorIs(t, err, ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
}

func TestOnlyAWholeSYNOpensAConnection(t *testing.T) {
	frame := slices.Concat(make([]byte, packetStart-2), []byte{0x08, 0x00},
		[]byte{0x45, 0, 0, 40, 0, 0, 0x40, 0, 64, unix.IPPROTO_TCP, 0, 0, 10, 0, 0, 2, 10, 0, 0, 1},
		[]byte{0, 1, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 0x02, 0, 0, 0, 0, 0, 0})
	flow, opens := openedBy(frame, traveller)
	require.True(t, opens)
	want := flowOf("peer:1 pod:2 pod:2 peer:1")
	want.State, want.Answered, want.TimeoutSeconds = conntrack.SynSent, false, openingSeconds
	assert.Equal(t, want, flow)

	others := [][]byte{decoy()}
	for size := range frame {
		others = append(others, frame[:size])
	}
	// A long IP header, a later fragment, another protocol, another pod, and a SYN's answer.
	for offset, value := range map[int]byte{0: 0x4f, 7: 1, 9: unix.IPPROTO_ICMP, 19: 9, 33: 0x12} {
		changed := slices.Clone(frame)
		changed[packetStart+offset] = value
		others = append(others, changed)
	}
	for _, other := range others {
		_, opens := openedBy(other, traveller)
		assert.False(t, opens, "%x", other)
	}
}

// onesSum is zero for data whose checksum is right.
func onesSum(data ...[]byte) (sum uint32) {
	for word := range slices.Chunk(slices.Concat(data...), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	return sum % 0xffff
}

func TestTranslatedReplyHasValidChecksums(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		bytes := func(count int) []byte { return rapid.SliceOfN(rapid.Byte(), count, count).Draw(t, "bytes") }
		protocol, offloaded := rapid.SampledFrom([]uint8{unix.IPPROTO_TCP, unix.IPPROTO_UDP}).Draw(t, "protocol"), rapid.Bool().Draw(t, "offloaded")
		frame := slices.Concat(make([]byte, packetStart-2), []byte{0x08, 0x00, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, protocol, 0, 0}, bytes(8+20))
		s, _ := parseSegment(frame)
		checksum := s.transport[map[uint8]int{unix.IPPROTO_TCP: 16, unix.IPPROTO_UDP: 6}[protocol]:][:2]
		pseudoHeader := func() []byte { return slices.Concat(s.ip[12:20], []byte{0, protocol, 0, 20}) }
		clear(checksum)
		binary.BigEndian.PutUint16(s.ip[10:], ^uint16(onesSum(s.ip[:20])))
		binary.BigEndian.PutUint16(checksum, ^uint16(onesSum(pseudoHeader(), s.transport)))
		if offloaded {
			frame[0] = 1
			binary.BigEndian.PutUint16(checksum, uint16(onesSum(pseudoHeader())))
		}

		service := netip.AddrPortFrom(addressOf(bytes(4)), rapid.Uint16().Draw(t, "port"))
		flow := conntrack.Flow{Protocol: protocol, Original: conntrack.Tuple{Destination: service}, Reply: s.tuple()}
		require.Len(t, translateReplies([][]byte{decoy(), frame}, []conntrack.Flow{flow}), 1)
		require.Equal(t, service, s.tuple().Source)
		require.Zero(t, onesSum(s.ip[:20]))
		if offloaded {
			require.Equal(t, onesSum(pseudoHeader()), onesSum(checksum))
		} else {
			require.Zero(t, onesSum(pseudoHeader(), s.transport))
		}
	})
}
