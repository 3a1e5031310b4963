// Package devcluster runs whole pools on one machine: a real Kubernetes control plane, with each
// host and controller in a sandbox of its own.
package devcluster

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vmpool/vmpool/api"
)

// Fixed names and ranges. They exist only in the cluster's own network namespaces.
const (
	// Namespace holds the controllers' Leases and Secrets, and the chart's releases.
	Namespace = "vmpool-system"
	// Registry is the name of the cluster's image registry.
	Registry = "registry.test"
	// BusyboxImage is Debian's static busybox.
	BusyboxImage = Registry + "/busybox:1"
	// ControlPlane is the machine with the API server, the registry and DNS.
	ControlPlane = "control-plane"
	// RealNode is the stock kubelet that Options.RealNode adds.
	RealNode = "node-1"
	// EnrolmentPort is where every controller lets hosts join.
	EnrolmentPort = 7444
	// OutOfBandAddress is a second address of ControlPlane, which machines and guests reach through every
	// cut, partition and loss. A guest's packets come from the address of its host.
	OutOfBandAddress = "198.51.100.1"

	pauseImage       = Registry + "/pause:1"
	machineRange     = "172.30.0.0/24"
	hubAddress       = "172.30.0.1"
	apiServerAddress = hubAddress + ":6443"
	registryAddress  = hubAddress + ":443"
	proxyAddress     = hubAddress + ":3128"
	nodePodRange     = "10.244.0.0/16"
	serviceRange     = "10.96.0.0/16"
	apiServiceIP     = "10.96.0.1"
	dnsServiceIP     = "10.96.0.10"

	nodeHeartbeat = 10 * time.Second

	maxMachines = 254
	maxPools    = 8 // their ranges end below nodePodRange
)

// Options say what a cluster has.
type Options struct {
	Hosts int
	// Controllers is the number of replicas in each pool.
	Controllers int
	Pools       []string
	// HostMemory and HostCPU are what each host offers to VMs, as Kubernetes quantities.
	HostMemory, HostCPU string
	// HostDisk, if set, is the size of a file system of each host's own, as in AddHostWithDisk.
	HostDisk string
	// NodeGracePeriod, if set, is how long Kubernetes lets a Node be silent before it is not ready.
	NodeGracePeriod time.Duration
	// AuditLog has the API server record the controllers' writes in Dir.AuditLog.
	AuditLog bool
	// RealNode adds a stock kubelet with containerd and runc, kube-proxy and CoreDNS.
	RealNode bool
	// Helm makes the hosts stock kubelet nodes, and installs each pool with the chart. It implies RealNode.
	Helm bool
	// Masquerade hides ordinary pods behind their node's address outside the nodes' pod range.
	Masquerade bool
	// SnapshotRegistry makes every pool push its snapshots to SnapshotRepository, under one key.
	SnapshotRegistry bool
	// ControllerArgs and HostdArgs are added to those programs' command lines.
	ControllerArgs, HostdArgs []string
}

// DefaultOptions returns what `up` makes when it is given no flags.
func DefaultOptions() Options {
	return Options{Hosts: 3, Controllers: 2, Pools: []string{api.DefaultPool}, HostMemory: "4Gi", HostCPU: "4", Masquerade: true}
}

// Validate names the first option that is wrong, by its flag.
func (o Options) Validate() error {
	switch {
	case len(o.Pools) > maxPools:
		return fmt.Errorf("--pools names %d pools; at most %d fit", len(o.Pools), maxPools)
	case o.Hosts < 0:
		return fmt.Errorf("--hosts is %d; it can't be negative", o.Hosts)
	case o.Hosts > 0 && len(o.Pools) == 0:
		return fmt.Errorf("--hosts is %d, but --pools names no pool for them", o.Hosts)
	case o.Controllers < 1:
		return fmt.Errorf("--controllers is %d; a pool needs at least one", o.Controllers)
	case max(o.Hosts, o.Controllers) > maxMachines || o.Hosts+o.Controllers*len(o.Pools)+2 > maxMachines:
		return fmt.Errorf("--hosts and --controllers ask for more than the %d machines that fit", maxMachines)
	case o.NodeGracePeriod != 0 && o.NodeGracePeriod <= nodeHeartbeat:
		return fmt.Errorf("--node-grace-period is %s; it must be above the %s between a Node's heartbeats", o.NodeGracePeriod, nodeHeartbeat)
	case o.HostDisk != "" && o.Helm:
		return errors.New("--host-disk is for hosts that are no nodes: with --helm, use `host add --disk`")
	}
	if o.HostDisk != "" {
		if _, err := diskBytes(o.HostDisk); err != nil {
			return fmt.Errorf("--host-disk: %w", err)
		}
	}
	for i, pool := range o.Pools {
		if problems := validation.IsDNS1123Label(pool); len(problems) > 0 {
			return fmt.Errorf("--pools: %q is no pool name: %s", pool, strings.Join(problems, "; "))
		}
		if slices.Contains(o.Pools[:i], pool) {
			return fmt.Errorf("--pools names %q twice", pool)
		}
	}
	for _, size := range []struct{ flag, value, example string }{{"--host-memory", o.HostMemory, "4Gi"}, {"--host-cpu", o.HostCPU, "4 or 1500m"}} {
		if quantity, err := resource.ParseQuantity(size.value); err != nil || quantity.Sign() <= 0 {
			return fmt.Errorf("%s is %q; give a positive quantity such as %s", size.flag, size.value, size.example)
		}
	}
	return nil
}

func (o Options) hasNodes() bool { return o.RealNode || o.Helm }

// PodRange returns the addresses of a pool's pods.
func (o Options) PodRange(pool string) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(208 + 4*slices.Index(o.Pools, pool))}), 14)
}

// machineAddress returns the address of the nth machine. The control plane is the first.
func machineAddress(n int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{172, 30, 0, byte(n)}), 24)
}

// podRangeOfNode returns the part of nodePodRange that belongs to the machine at an address.
func podRangeOfNode(address netip.Prefix) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 244, address.Addr().As4()[3]}), 24)
}

// joinNodePort is where, with Helm, a machine that is no node joins a pool.
func (o Options) joinNodePort(pool string) uint16 { return uint16(30444 + slices.Index(o.Pools, pool)) }
