package membership

import (
	"bytes"
	"log/slog"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	gossipv1 "github.com/vmpool/vmpool/api/gossip/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

func start(t *testing.T, name string, change func(*Config)) *Group {
	t.Helper()
	config := Config{
		Pool: "test", Name: name, Bind: netip.MustParseAddrPort("127.0.0.1:0"), Key: bytes.Repeat([]byte{1}, 32),
		Logger: slog.New(slog.DiscardHandler),
		tune: func(c *memberlist.Config) {
			c.ProbeInterval, c.ProbeTimeout, c.GossipInterval = 100*time.Millisecond, 50*time.Millisecond, 20*time.Millisecond
		},
	}
	if change != nil {
		change(&config)
	}
	group, err := Start(config, Record{Role: RoleHost, Labels: map[string]string{"name": name}})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, group.Close()) })
	return group
}

func addressOf(group *Group, name string) netip.AddrPort {
	member, _ := group.Member(name)
	return member.Address
}

func seededWith(address netip.AddrPort) func(*Config) {
	return func(c *Config) { c.Seeds = func() []string { return []string{address.String()} } }
}

func await(t *testing.T, group *Group, name string, holds func(Member) bool) {
	t.Helper()
	require.Eventually(t, func() bool {
		member, ok := group.Member(name)
		return ok && holds(member)
	}, time.Minute, 10*time.Millisecond)
}

func is(state State) func(Member) bool { return func(m Member) bool { return m.State == state } }

func TestRecordsReachOtherMembers(t *testing.T) {
	var notified atomic.Bool
	a := start(t, "a", func(c *Config) { c.OnChange = func(name string) { notified.CompareAndSwap(false, name == "b") } })
	b := start(t, "b", seededWith(addressOf(a, "a")))
	await(t, a, "b", func(m Member) bool { return m.Record.Labels["name"] == "b" })
	require.NoError(t, b.Update(Record{Role: RoleHost, Capacity: &hostv1.Capacity{Version: 7}}))
	await(t, a, "b", func(m Member) bool { return m.Record.Capacity.GetVersion() == 7 })
	require.Eventually(t, notified.Load, time.Minute, 10*time.Millisecond)
}

func TestLeaveDiffersFromDeath(t *testing.T) {
	a := start(t, "a", nil)
	leaver, victim := start(t, "leaver", seededWith(addressOf(a, "a"))), start(t, "victim", seededWith(addressOf(a, "a")))
	await(t, a, "victim", is(Alive))
	require.NoError(t, victim.Close())
	await(t, a, "victim", is(Dead))
	require.ErrorContains(t, victim.Leave(t.Context()), "already closed")

	await(t, a, "leaver", is(Alive))
	await(t, leaver, "a", is(Alive))
	require.NoError(t, leaver.Leave(t.Context()))
	require.NoError(t, leaver.Close())
	await(t, a, "leaver", is(Left))

	start(t, "leaver", seededWith(addressOf(a, "a")))
	await(t, a, "leaver", is(Alive))
}

func TestSeedIsJoinedAgainAfterItsRestart(t *testing.T) {
	seed := start(t, "seed", nil)
	address := addressOf(seed, "seed")
	b := start(t, "b", seededWith(address))
	await(t, b, "seed", is(Alive))
	require.NoError(t, seed.Close())
	await(t, b, "seed", is(Dead))

	// The restarted seed knows nobody, so only b can mend the group.
	seed = start(t, "seed", func(c *Config) { c.Bind = address })
	await(t, seed, "b", is(Alive))
	await(t, b, "seed", is(Alive))
}

func TestStrangersCannotJoin(t *testing.T) {
	a := start(t, "a", nil)
	for name, change := range map[string]func(*Config){
		"other-pool": func(c *Config) { c.Pool = "other" },
		"other-key":  func(c *Config) { c.Key = bytes.Repeat([]byte{2}, 32) },
	} {
		_, err := start(t, name, change).list.Join([]string{addressOf(a, "a").String()})
		require.Error(t, err, name)
	}
	require.Len(t, a.Members(), 1)

	_, err := Start(Config{Pool: "test", Name: "plain"}, Record{})
	require.ErrorContains(t, err, "needs the pool's key")
}

func TestOversizedLabelsAreRefused(t *testing.T) {
	large := Record{Labels: map[string]string{"note": strings.Repeat("x", 600)}}
	require.ErrorContains(t, ValidateRecord(large), "labels are")
	require.ErrorContains(t, start(t, "a", nil).Update(large), "too long for gossip")
}

func TestNewerRecordIsNotRead(t *testing.T) {
	encoded, err := proto.Marshal(&gossipv1.Record{FormatVersion: formatVersion + 1, Role: RoleHost})
	require.NoError(t, err)
	record, _, err := decode(encoded)
	require.ErrorContains(t, err, "format 2")
	require.Zero(t, record)
}
