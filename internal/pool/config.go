// Package pool is one replica of a pool's controller. Every replica keeps caches and connections
// warm and serves hosts and the API server; the one that is elected also changes things.
package pool

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/autoscale"
	"github.com/vmpool/vmpool/internal/pool/clusternodes"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/election"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/pods"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
	"github.com/vmpool/vmpool/internal/pool/volumes"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/kubelet/translate"
	"github.com/vmpool/vmpool/scheduler"
)

// Config is all the settings of a replica.
type Config struct {
	Pool string
	// Namespace holds the pool's Lease, keys and guard pods.
	Namespace string
	Kube      *rest.Config
	// Address is where the replica listens, and where others reach it.
	Address       netip.Addr
	Ports         Ports
	LeaseDuration time.Duration
	// HostLeaseDuration is how long a host that is cut off keeps its VMs running.
	HostLeaseDuration time.Duration

	PodRange    addresses.Range
	OverlayPort uint16
	OverlayVNI  uint32
	Cluster     translate.Cluster
	// Gateways says that the cluster's other nodes may route the pool's range.
	Gateways bool
	// AllowedEndpoints are open to VMs although they are on a host or in a blocked range.
	AllowedEndpoints []*hostv1.Endpoint

	Placement  scheduler.Policy
	MoveLimits moves.Limits
	// KeepRoomAfter is how long a pod waits before a host keeps room for it. Zero means never.
	KeepRoomAfter time.Duration
	OrphanPolicy  pods.OrphanPolicy
	Sizing        podspec.Sizing
	Node          NodeSettings
	Guards        clusternodes.GuardSettings
	Autoscale     autoscale.Settings
	// ObserveOnly reports what scaling and rebalancing would do, in place of doing it.
	ObserveOnly bool
	// DrainGiveUpAfter is zero for drains that wait for ever.
	DrainGiveUpAfter time.Duration

	// ShareBetweenHosts has hosts ask each other for images and templates.
	ShareBetweenHosts bool
	Snapshots         copies.Settings
	SnapshotRegistry  snapshots.RegistrySettings
	// SnapshotKeySecret names a Secret that the operator has made. Without it the pool makes its own.
	SnapshotKeySecret string
	// VolumeCopyInterval is how often an attached volume is copied to other hosts. Zero means never.
	VolumeCopyInterval time.Duration

	KubeletAPI KubeletAPISettings
	// WebhookService names the Service through which the API server calls the webhook, if it does.
	WebhookService string

	HostCertificateLifetime, JoinTokenLifetime time.Duration

	Tracing tracing.Settings
	// PprofAddress is not valid while profiles are off.
	PprofAddress netip.AddrPort

	Logger *slog.Logger
}

// Ports are those on which a replica listens.
type Ports struct {
	Kubelet, Enrolment, Gateway, Gossip, Webhook, Metrics uint16
}

// NodeSettings are the operator's additions to the pool's Node.
type NodeSettings struct {
	Architecture, ProviderID string
	Labels, Annotations      map[string]string
}

// KubeletAPISettings say where the kubelet API's certificates come from.
type KubeletAPISettings struct {
	ClientCAFile, CertFile, KeyFile string
	RequestCSR, ApproveCSR          bool
}

const (
	maxVNI       = 1<<24 - 1
	maxTransfers = 64
)

// Validate reports every setting that cannot work.
func (c *Config) Validate() error {
	var problems []error
	require := func(ok bool, format string, args ...any) {
		if !ok {
			problems = append(problems, fmt.Errorf(format, args...))
		}
	}
	require(c.KeepRoomAfter >= 0, "the time after which room is kept for a pod is negative: %v", c.KeepRoomAfter)
	faults := validation.IsDNS1123Label(c.Pool)
	if len(faults) == 0 {
		faults = validation.IsDNS1123Label(api.NodeName(c.Pool))
	}
	require(len(faults) == 0, "the pool's name %q does not make a name for its Node: %s", c.Pool, strings.Join(faults, "; "))
	require(len(validation.IsDNS1123Label(c.Namespace)) == 0, "%q is no name of a namespace", c.Namespace)
	require(c.Address.IsValid() && !c.Address.IsUnspecified(), "the controller needs its own IP address, at which the API server and the hosts reach it")
	require(!c.PodRange.Prefix().Contains(c.Address), "the controller's address %s lies in the pod range %s", c.Address, c.PodRange.Prefix())
	require(c.Ports.Kubelet != 0 && c.Ports.Enrolment != 0 && c.Ports.Gateway != 0 && c.Ports.Gossip != 0 && c.Ports.Webhook != 0 && c.Ports.Metrics != 0 && c.OverlayPort != 0,
		"no port may be 0")
	require(c.OverlayVNI >= 1 && c.OverlayVNI <= maxVNI, "the overlay's VNI must be from 1 to %d, not %d", maxVNI, c.OverlayVNI)
	require(len(validation.IsDNS1123Subdomain(c.Cluster.Domain)) == 0, "the cluster domain %q is no DNS name", c.Cluster.Domain)
	require(c.Sizing.DefaultMilliCPU > 0 && c.Sizing.DefaultMemoryBytes > 0 && c.Sizing.DefaultDiskBytes > 0, "the default CPU, memory and disk must be above zero")
	require(c.MoveLimits.PerHost > 0 && c.MoveLimits.PerPool > 0, "the limits on moves must be at least 1")
	require(c.HostCertificateLifetime > 0, "the lifetime of hosts' certificates must be above zero")
	require(c.JoinTokenLifetime >= 0, "the lifetime of the join token must not be negative")
	require(c.DrainGiveUpAfter >= 0, "the time after which a drain gives up must not be negative")
	require(c.Snapshots.Copies >= 1, "a snapshot needs at least 1 copy, not %d", c.Snapshots.Copies)
	require(c.Snapshots.Transfers >= 1 && c.Snapshots.Transfers <= maxTransfers, "the transfers of snapshots for each host must be from 1 to %d, not %d", maxTransfers, c.Snapshots.Transfers)
	require(c.Snapshots.ReplaceAfter >= 0, "the wait before a silent host's snapshots are replaced must not be negative")
	require(c.Snapshots.NamespaceQuota >= 0, "a namespace's snapshot quota must not be negative")
	return errors.Join(append(problems, c.SnapshotRegistry.Check(), volumes.CheckCopyInterval(c.VolumeCopyInterval), election.CheckLeaseDuration(c.LeaseDuration), leases.CheckDuration(c.HostLeaseDuration))...)
}
