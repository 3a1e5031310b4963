package network

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/vmpool/vmpool/internal/network/nft"
)

const (
	// The counts go with their table, so it is one that no change of the pool replaces.
	quotaTableName = "vmpool-quota"
	refusedSetName = "refused"

	// The kernel looks up every connection of a count before it adds one, which with ten thousand
	// takes a whole core. So each VM has many small counts, and a connection goes to any of them.
	maxCounts     = 64
	smallestCount = 256
)

// quotaTable keeps one VM from filling the machine's connection tracking. It counts only what a VM
// opens, so that no other can use up its share.
func quotaTable(limit int64) *nft.Table {
	// With the limit in a name, a table for another limit is not intact.
	refuse := fmt.Sprintf("over-%d", limit)
	counts := min(max(limit/smallestCount, 1), maxCounts)
	key := []nft.Field{nft.Source, nft.Random(int(counts))}
	return &nft.Table{
		Name: quotaTableName,
		Sets: []nft.Set{
			{Name: "opened", Key: key, Counts: true},
			{Name: refusedSetName, Key: []nft.Field{nft.Source}, Expiry: time.Minute},
		},
		Chains: []nft.Chain{
			{Name: refuse, Rules: []nft.Rule{nft.Remember(refusedSetName, nft.Source), nft.Reset(), nft.Reject()}},
			// After the guards and the egress policy, whose refusals are not tracked.
			{Name: "count", Hook: nft.Filter(nft.Prerouting, nft.DestinationNAT+30), Rules: []nft.Rule{
				nft.Do(nft.From(taps), nft.Opening(), nft.MoreConnections("opened", uint32(limit/counts), key...), nft.Jump(refuse)),
			}},
		},
	}
}

// adoptQuota keeps the counts that the kernel has from an earlier hostd.
func (n *Network) adoptQuota() error {
	if n.config.GatewayOnly {
		return nil
	}
	if n.config.MaxConnections == 0 {
		return nft.Delete(quotaTableName)
	}
	table := quotaTable(n.config.MaxConnections)
	if !table.Intact() {
		if err := table.Replace(); err != nil {
			return fmt.Errorf("%w; on a kernel without nft_connlimit, set vm-max-connections to 0", err)
		}
	}
	n.written[tableKey{name: quotaTableName}] = table
	if n.config.Registerer != nil {
		return n.config.Registerer.Register(quotaCollector{})
	}
	return nil
}

// atTheirLimit returns the VMs that were refused a connection in the last minute.
func atTheirLimit() ([]netip.Addr, error) { return nft.Addresses(quotaTableName, refusedSetName) }

var atLimit = prometheus.NewDesc("vmpool_network_connection_limit_reached",
	"1 for each VM that was refused a connection in the last minute, as it had too many.", []string{"address"}, nil)

type quotaCollector struct{}

func (quotaCollector) Describe(out chan<- *prometheus.Desc) { out <- atLimit }

func (quotaCollector) Collect(out chan<- prometheus.Metric) {
	addresses, _ := atTheirLimit() // A table that is gone shows in the repairs.
	for _, address := range addresses {
		out <- prometheus.MustNewConstMetric(atLimit, prometheus.GaugeValue, 1, address.String())
	}
}
