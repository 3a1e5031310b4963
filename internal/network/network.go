// Package network connects a pool's VMs to each other and to the cluster, and guards what they
// can reach. All of it lives in the kernel, so traffic and policy go on while hostd is down.
package network

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/network/nft"
)

// These are the same for every VM of every pool, so that nothing in a guest changes when it moves.
const (
	Gateway    = "169.254.86.1"
	GatewayMAC = "02:76:6d:00:00:01"
	GuestMAC   = "02:76:6d:00:00:02"
)

// DefaultBlockedRanges are where clouds serve a machine's credentials.
func DefaultBlockedRanges() []netip.Prefix {
	return each([]string{"169.254.0.0/16", "100.100.100.200/32", "168.63.129.16/32"}, netip.MustParsePrefix)
}

// Config sets up one machine's part of the network.
type Config struct {
	// Address is the machine's own on the underlay.
	Address netip.Addr
	// StateDir keeps the last description.
	StateDir string
	// GatewayOnly routes the pool's range for a node that runs no VMs.
	GatewayOnly bool
	// BlockedRanges are closed to VMs.
	BlockedRanges []netip.Prefix
	// BandwidthBitsPerSecond caps each VM in each direction. Zero means no cap.
	BandwidthBitsPerSecond int64
	// MaxConnections caps the tracked connections that each VM has opened. Zero means no cap.
	MaxConnections int64
	Logger         *slog.Logger
	Registerer     prometheus.Registerer
}

// Network is one machine's routes, devices and firewall rules for one pool.
type Network struct {
	config  Config
	log     *slog.Logger
	metrics *metrics
	store   store

	// tapRoutes is held to change where a tap's address is routed. It is taken after mu, which a
	// paused pod must not wait for.
	tapRoutes sync.Mutex

	mu sync.Mutex
	// stored and topology are nil until the leader has first spoken.
	stored   *hostv1.Routes
	topology *topology
	cluster  *cluster
	// flowsMatch is the last cluster whose stale UDP flows were all removed.
	flowsMatch *cluster
	policies   map[netip.Addr]*policy
	mtu        int
	// uplink is the gateway by which a host outside the cluster reaches other pools.
	uplink  netip.Addr
	written map[tableKey]*nft.Table
}

type tableKey struct {
	name string
	ipv6 bool
}

// Open takes over what an earlier hostd left in the kernel, without a gap in traffic or policy.
func Open(config Config) (*Network, error) {
	if config.StateDir == "" {
		return nil, errors.New("the network needs a state directory")
	}
	if !config.Address.Is4() {
		return nil, fmt.Errorf("the host's address %s is not IPv4, which the overlay needs", config.Address)
	}
	for _, blocked := range config.BlockedRanges {
		if !blocked.Addr().Is4() {
			return nil, fmt.Errorf("the blocked range %s is not IPv4; VMs have no IPv6", blocked)
		}
	}
	mtu, err := overlayMTU(config.Address)
	if err != nil {
		return nil, err
	}
	n := &Network{
		config: config, log: cmp.Or(config.Logger, slog.Default()), metrics: newMetrics(config.Registerer),
		store: newStore(config.StateDir), mtu: mtu,
		cluster: newCluster(), policies: map[netip.Addr]*policy{}, written: map[tableKey]*nft.Table{},
	}
	if err := n.restore(); err != nil {
		return nil, err
	}
	n.flowsMatch = n.cluster
	if err := n.adoptQuota(); err != nil {
		return nil, err
	}
	if err := n.writeTables(); err != nil {
		return nil, err
	}
	return n, nil
}

// MTU is the largest packet that a VM may send.
func (n *Network) MTU() uint32 {
	n.mu.Lock()
	defer n.mu.Unlock()
	return uint32(n.mtu)
}

// SetRoutes applies and stores the leader's view of the pool. After an error that wraps
// ErrInvalid or ErrOverlap, nothing has changed.
func (n *Network) SetRoutes(routes *hostv1.Routes) error {
	next, err := parseTopology(routes, n.config.Address)
	if err != nil {
		return err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	previous := n.topology
	if previous == nil || previous.podRange != next.podRange || previous.vni != next.vni {
		if err := checkOverlap(next); err != nil {
			return err
		}
	}
	if previous != nil && previous.vni != next.vni {
		delete(n.written, tableKey{name: overlayTableName(previous.vni)})
		if err := removeOverlay(previous.vni); err != nil {
			return err
		}
	}
	// A full disk must not keep the kernel from being updated.
	var storeErr error
	if !proto.Equal(routes, n.stored) {
		if storeErr = n.store.write(routesFile, &hostv1.StoredNetwork{Routes: routes}); storeErr == nil {
			n.stored = routes
		}
	}
	n.topology = next
	// The rules come first, so that the overlay never listens unguarded.
	if err := n.writeTables(); err != nil {
		return err
	}
	_, err = n.syncOverlay()
	return errors.Join(err, storeErr)
}

// tables returns all that this machine should have now.
func (n *Network) tables() (tables []*nft.Table) {
	if n.topology != nil {
		tables = append(tables, overlayTable(n.topology))
	}
	if !n.config.GatewayOnly {
		tables = append(tables, guardTable(&n.config, n.topology), noIPv6Table(), n.cluster.serviceTable(), policyTable(n.policies, n.cluster))
		if n.config.MaxConnections > 0 {
			tables = append(tables, quotaTable(n.config.MaxConnections))
		}
	}
	return tables
}

// writeTables replaces the tables that differ from what was last written.
func (n *Network) writeTables() error {
	for _, table := range n.tables() {
		key := tableKey{table.Name, table.IPv6}
		if reflect.DeepEqual(table, n.written[key]) {
			continue
		}
		delete(n.written, key)
		if err := table.Replace(); err != nil {
			return err
		}
		n.written[key] = table
	}
	return nil
}

// Teardown removes the pool's devices, routes and rules from the machine, and its stored
// description. It needs only the StateDir and GatewayOnly with which the network was opened.
func Teardown(config Config) error {
	var errs []error
	if !config.GatewayOnly {
		// The taps go first: no VM may outlast the rules that guard it.
		if err := removeTaps(); err != nil {
			return err
		}
		errs = append(errs, nft.Delete(guardTableName, serviceTableName, policyTableName, quotaTableName), removeVMRule())
	}
	files := newStore(config.StateDir)
	stored, err := files.read(routesFile)
	if stored != nil {
		err = removeOverlay(stored.GetRoutes().GetVni())
	}
	if err := errors.Join(append(errs, err)...); err != nil {
		return err
	}
	return files.removeAll()
}
