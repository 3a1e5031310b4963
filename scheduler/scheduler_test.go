package scheduler

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/labels"
)

const gib = 1 << 30

var small = Resources{MilliCPU: 250, MemoryBytes: gib / 2, DiskBytes: gib, Pods: 1}

func emptyHosts(count int) []Host {
	hosts := make([]Host, count)
	for i := range hosts {
		hosts[i] = Host{
			Name: fmt.Sprintf("host-%d", i+1), Architecture: "amd64", Ready: true,
			Labels:  map[string]string{"zone": "a"},
			Offered: Resources{MilliCPU: 4000, MemoryBytes: 4 * gib, DiskBytes: 100 * gib, Pods: 110},
		}
	}
	return hosts
}

func TestEachFilterGivesItsReason(t *testing.T) {
	for want, spoil := range map[Reason]func(*Host, *Request){
		NotReady:          func(h *Host, _ *Request) { h.Ready = false },
		Cordoned:          func(h *Host, _ *Request) { h.Cordoned = true },
		WrongArchitecture: func(_ *Host, r *Request) { r.Architecture = "arm64" },
		SelectorMismatch:  func(_ *Host, r *Request) { r.Selector = labels.Set{"zone": "b"}.AsSelector() },
		NoMemory:          func(h *Host, _ *Request) { h.Used.MemoryBytes = 4*gib - small.MemoryBytes + 1 },
		NoCPU:             func(h *Host, _ *Request) { h.Used.MilliCPU = 3751 },
		NoDisk:            func(h *Host, _ *Request) { h.Used.DiskBytes = 100 * gib },
		TooManyPods:       func(h *Host, _ *Request) { h.Used.Pods = 110 },
		Refused:           func(h *Host, r *Request) { r.Exclude = []string{h.Name} },
	} {
		hosts, request := emptyHosts(1), Request{Resources: small}
		spoil(&hosts[0], &request)
		_, err := Place(hosts, request, Spread)
		var unschedulable *Unschedulable
		require.ErrorAs(t, err, &unschedulable, want)
		require.Equal(t, want, unschedulable.Reasons["host-1"])
		require.Contains(t, phrases, want)
	}
}

func TestMessageCountsHostsByReason(t *testing.T) {
	hosts := emptyHosts(3)
	hosts[0].Cordoned = true
	_, err := Place(hosts, Request{Resources: Resources{MemoryBytes: 5 * gib}}, Spread)
	require.EqualError(t, err, "0/3 hosts: 2 lack memory, 1 is cordoned")

	_, err = Place(nil, Request{}, Spread)
	require.EqualError(t, err, "0/0 hosts: the pool has no hosts")
}

func TestPoliciesSpreadOrPack(t *testing.T) {
	for policy, want := range map[Policy][]int64{Spread: {3, 3, 3}, Pack: {8, 1, 0}} {
		hosts := emptyHosts(3)
		for range 9 {
			name, err := Place(hosts, Request{Resources: small}, policy)
			require.NoError(t, err)
			host := &hosts[slices.IndexFunc(hosts, func(h Host) bool { return h.Name == name })]
			host.Used = host.Used.Add(small)
		}
		require.Equal(t, want, []int64{hosts[0].Used.Pods, hosts[1].Used.Pods, hosts[2].Used.Pods}, policy)
	}
}

func TestCachedImageOnlyBreaksTies(t *testing.T) {
	hosts, request := emptyHosts(3), Request{Resources: small, Images: []string{"redis"}}
	hosts[1].Images = map[string]bool{"redis": true}
	name, err := Place(hosts, request, Spread)
	require.NoError(t, err)
	require.Equal(t, "host-2", name)

	hosts[1].Used = small
	name, err = Place(hosts, request, Spread)
	require.NoError(t, err)
	require.Equal(t, "host-1", name)
}

func TestParsePolicy(t *testing.T) {
	policy, err := ParsePolicy("pack")
	require.NoError(t, err)
	require.Equal(t, Pack, policy)
	_, err = ParsePolicy("binpack")
	require.ErrorContains(t, err, `"binpack": use "spread" or "pack"`)
}

func TestPlacementFitsAndIgnoresHostOrder(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		hosts := emptyHosts(1 + random.IntN(6))
		request := Request{Resources: Resources{MilliCPU: 1000 * random.Int64N(4), MemoryBytes: gib * random.Int64N(4), Pods: 1}}
		request.Images = []string{"redis", "nginx"}
		var fitting []string
		for i := range hosts {
			host := &hosts[i]
			host.Used = Resources{MilliCPU: 1000 * random.Int64N(5), MemoryBytes: gib * random.Int64N(5)}
			host.Images = map[string]bool{"redis": random.IntN(2) == 0, "nginx": random.IntN(2) == 0}
			host.Cordoned = random.IntN(5) == 0
			if after := host.Used.Add(request.Resources); !host.Cordoned && after.MilliCPU <= 4000 && after.MemoryBytes <= 4*gib {
				fitting = append(fitting, host.Name)
			}
		}
		policy := []Policy{Spread, Pack}[seed%2]
		name, err := Place(hosts, request, policy)
		if len(fitting) == 0 {
			require.Error(t, err, "seed %d", seed)
			continue
		}
		require.Contains(t, fitting, name, "seed %d", seed)
		random.Shuffle(len(hosts), func(i, j int) { hosts[i], hosts[j] = hosts[j], hosts[i] })
		again, _ := Place(hosts, request, policy)
		require.Equal(t, name, again, "seed %d", seed)
	}
}

func BenchmarkPlaceAmong1000Hosts(b *testing.B) {
	hosts, request := emptyHosts(1000), Request{Resources: small, Images: []string{"redis"}}
	for b.Loop() {
		if _, err := Place(hosts, request, Spread); err != nil {
			b.Fatal(err)
		}
	}
}
