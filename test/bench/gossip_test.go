//go:build e2e

package bench

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"log/slog"
	mathrand "math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	metrics "github.com/hashicorp/go-metrics"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/membership"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

var gossipHosts = flag.Int("gossip-hosts", 250, "hosts that gossip")

const (
	gossipRounds = 5
	// gossipWindow is how long traffic is counted.
	gossipWindow = 20 * time.Second
	// gossipSeeds is as many as a controller gives a host that joins.
	gossipSeeds = 8
)

// A gossipPool is hosts' members and a controller's, with the product's settings, on loopback.
type gossipPool struct {
	t      *testing.T
	key    []byte
	leader *membership.Group
	// news has a token once the leader has heard something.
	news    chan struct{}
	hosts   []gossipHost
	named   int
	version uint64
}

type gossipHost struct {
	*membership.Group
	name string
}

// TestGossip times how news of a host reaches a controller's member, and counts what the members send.
func TestGossip(t *testing.T) {
	sent := countGossip(t)
	p := &gossipPool{t: t, key: []byte(rand.Text()[:16]), news: make(chan struct{}, 1)}
	p.leader = p.start("controller", membership.Record{Role: membership.RoleController}, nil, func(string) {
		select {
		case p.news <- struct{}{}:
		default:
		}
	})
	for range *gossipHosts {
		p.join()
	}
	p.awaitAgreement()
	among := fmt.Sprintf(", among %d hosts", *gossipHosts)
	traffic := func(name string, meanwhile func(context.Context)) {
		ctx, cancel := context.WithTimeout(t.Context(), gossipWindow)
		defer cancel()
		before, began := sent.Load(), time.Now()
		meanwhile(ctx)
		each := float64(sent.Load()-before) / time.Since(began).Seconds() / float64(len(p.hosts))
		report(t, figure{name: name + among, unit: kilobytesPerSecond, ours: sample{each}})
	}
	rounds := func(name string, round func() time.Duration) {
		var times []time.Duration
		for range gossipRounds {
			times = append(times, round())
		}
		report(t, figure{name: name + among, unit: seconds, ours: timings(times)})
	}

	awaitLull(t, sent, len(p.hosts))
	traffic("gossip that a host sends at rest", func(ctx context.Context) { <-ctx.Done() })
	rounds("gossip of a capacity change to the leader", p.changeCapacity)
	rounds("gossip of a join to the leader", p.join)
	rounds("gossip of a death to the leader", p.kill)
	const changesPerSecond = 10
	traffic(fmt.Sprint("gossip that a host sends with ", changesPerSecond, " changes a second"), func(ctx context.Context) {
		for ticks := time.Tick(time.Second / changesPerSecond); ctx.Err() == nil; <-ticks {
			require.NoError(t, p.anyHost().Update(p.nextRecord()))
		}
	})
}

func (p *gossipPool) start(name string, record membership.Record, seeds []string, onChange func(string)) *membership.Group {
	group, err := membership.Start(membership.Config{
		Pool: harness.DefaultPool, Name: name, Bind: netip.MustParseAddrPort("127.0.0.1:0"), Key: p.key,
		Seeds: func() []string { return seeds }, OnChange: onChange, Logger: slog.New(slog.DiscardHandler),
	}, record)
	require.NoError(p.t, err)
	p.t.Cleanup(func() { _ = group.Close() })
	return group
}

func (p *gossipPool) nextRecord() membership.Record {
	p.version++
	return membership.Record{Role: membership.RoleHost, Architecture: "amd64", Capacity: &hostv1.Capacity{
		Version: p.version,
		Offered: &podv1.Resources{MilliCpu: 64_000, MemoryBytes: 256 << 30, DiskBytes: 1 << 40, Pods: 250},
		Used:    &podv1.Resources{MilliCpu: 5000, MemoryBytes: 5 << 30, DiskBytes: 20 << 30, Pods: 20},
	}}
}

func (p *gossipPool) anyHost() gossipHost { return p.hosts[mathrand.N(len(p.hosts))] }

// timeNews returns how long after began the leader believed something of a host.
func (p *gossipPool) timeNews(began time.Time, name string, believed func(membership.Member) bool) time.Duration {
	for patience := time.After(harness.Patience); ; {
		if member, known := p.leader.Member(name); known && believed(member) {
			return time.Since(began)
		}
		select {
		case <-p.news:
		case <-patience:
			p.t.Fatalf("the leader has not heard the news of %s", name)
		}
	}
}

func (p *gossipPool) join() time.Duration {
	own, _ := p.leader.Member("controller")
	seeds := []string{own.Address.String()}
	for range min(len(p.hosts), gossipSeeds-1) {
		other, _ := p.leader.Member(p.anyHost().name)
		seeds = append(seeds, other.Address.String())
	}
	p.named++
	name, began := fmt.Sprint("host-", p.named), time.Now()
	p.hosts = append(p.hosts, gossipHost{p.start(name, p.nextRecord(), seeds, nil), name})
	return p.timeNews(began, name, func(member membership.Member) bool { return member.State == membership.Alive })
}

func (p *gossipPool) changeCapacity() time.Duration {
	host, record, began := p.anyHost(), p.nextRecord(), time.Now()
	require.NoError(p.t, host.Update(record))
	return p.timeNews(began, host.name, func(member membership.Member) bool {
		return member.Record.Capacity.GetVersion() == record.Capacity.Version
	})
}

func (p *gossipPool) kill() time.Duration {
	host, began := p.anyHost(), time.Now()
	p.hosts = slices.DeleteFunc(p.hosts, func(other gossipHost) bool { return other == host })
	require.NoError(p.t, host.Close())
	return p.timeNews(began, host.name, func(member membership.Member) bool { return member.State == membership.Dead })
}

// awaitAgreement returns once every host knows every other.
func (p *gossipPool) awaitAgreement() {
	for _, host := range p.hosts {
		require.Eventually(p.t, func() bool { return len(host.Members()) > len(p.hosts) }, harness.Patience, 10*time.Millisecond, "%s does not know all members", host.name)
	}
}

// awaitLull returns once the members have passed on all that they had to tell, and so send little but probes.
func awaitLull(t *testing.T, sent *atomic.Int64, hosts int) {
	const bytesPerHost = 4000
	last := sent.Load() - int64(hosts)*bytesPerHost
	require.Eventually(t, func() bool {
		before := last
		last = sent.Load()
		return last-before < int64(hosts)*bytesPerHost
	}, harness.Patience, time.Second, "the gossip does not die down")
}

// sentBytes adds up memberlist's own count of what it sends over UDP and TCP, which leaves out their headers.
type sentBytes struct {
	metrics.BlackholeSink
	total atomic.Int64
}

func (s *sentBytes) IncrCounterWithLabels(key []string, bytes float32, _ []metrics.Label) {
	if key[len(key)-1] == "sent" {
		s.total.Add(int64(bytes))
	}
}

func countGossip(t *testing.T) *atomic.Int64 {
	sink := &sentBytes{}
	_, err := metrics.NewGlobal(&metrics.Config{FilterDefault: true}, sink)
	require.NoError(t, err)
	return &sink.total
}
