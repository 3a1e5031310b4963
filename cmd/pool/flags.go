package main

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"runtime"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/clusternet"
	"github.com/vmpool/vmpool/internal/pool/enrolment"
	"github.com/vmpool/vmpool/internal/pool/leases"
	"github.com/vmpool/vmpool/internal/pool/pods"
	"github.com/vmpool/vmpool/internal/profiling"
	"github.com/vmpool/vmpool/internal/tracing"
	"github.com/vmpool/vmpool/kubelet/podspec"
	"github.com/vmpool/vmpool/scheduler"
)

// flags holds the settings that go into the configuration as they are, and those that need work.
type flags struct {
	config    pool.Config
	autoscale autoscaleFlags

	kubeconfig              string
	podRange                netip.Prefix
	blockPrefix             int
	clusterDNS              []string
	allowedEndpoints        []string
	placement, orphanPolicy string
	cpu, memory, disk       resource.QuantityValue
	snapshotQuota           resource.QuantityValue
	logLevel                slog.Level
	logFormat               string

	traceEndpoint, traceSampleRatio, pprofAddress string
}

func (f *flags) register(set *pflag.FlagSet) {
	c := &f.config
	set.SortFlags = false
	set.StringVar(&c.Pool, "pool", api.DefaultPool, "name of the pool")
	set.StringVar(&c.Namespace, "namespace", "", "namespace of the pool's Lease, keys and guard pods (default: the pod's own, or the kubeconfig's)")
	set.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig file (default: as kubectl, or the pod's service account)")
	set.TextVar(&c.Address, "address", netip.Addr{}, "this replica's own `IP`, on which it listens (required)")
	set.Uint16Var(&c.Ports.Kubelet, "kubelet-port", 10250, "port of the kubelet API")
	set.Uint16Var(&c.Ports.Enrolment, "enrolment-port", 7444, "port on which hosts join")
	set.Uint16Var(&c.Ports.Gateway, "gateway-port", 7445, "port on which gateways follow the routes")
	set.Uint16Var(&c.Ports.Gossip, "gossip-port", 7947, "TCP and UDP port of gossip")
	set.Uint16Var(&c.Ports.Webhook, "webhook-port", 9443, "port of the admission webhook")
	set.Uint16Var(&c.Ports.Metrics, "metrics-port", 9810, "port of /metrics, /healthz and /readyz")
	set.DurationVar(&c.LeaseDuration, "lease-duration", 5*time.Second, "how long a crashed leader keeps the lease")
	set.DurationVar(&c.HostLeaseDuration, "host-lease-duration", leases.DefaultDuration, "how long a host that is cut off runs its VMs before it pauses them")

	set.TextVar(&f.podRange, "pod-range", netip.MustParsePrefix("10.208.0.0/14"), "IPv4 `CIDR` from which pods get their addresses")
	set.IntVar(&f.blockPrefix, "pod-block-prefix", 24, "prefix length of each host's block of the range")
	set.Uint16Var(&c.OverlayPort, "overlay-port", 8473, "UDP port of the hosts' VXLAN overlay")
	set.Uint32Var(&c.OverlayVNI, "overlay-vni", 0, "VXLAN network identifier of the overlay (default: the first three bytes of the pod range)")
	set.BoolVar(&c.Gateways, "gateways", true, "let the cluster's other nodes join the overlay as gateways")
	set.StringSliceVar(&f.allowedEndpoints, "allowed-endpoints", nil, "`IP:PORT/PROTOCOL` that VMs may reach although it is on a host or in a blocked range")
	set.StringSliceVar(&f.clusterDNS, "cluster-dns", nil, "addresses of the cluster's DNS service (default: that of kube-system/kube-dns)")
	set.StringVar(&c.Cluster.Domain, "cluster-domain", "cluster.local", "the cluster's DNS domain")

	set.IntVar(&c.MoveLimits.PerHost, "moves-per-host", 2, "how many live moves a host takes part in at a time")
	set.IntVar(&c.MoveLimits.PerPool, "moves-per-pool", 16, "how many live moves the pool runs at a time")
	set.StringVar(&f.placement, "placement", string(scheduler.Spread), "spread pods over the hosts, or pack them")
	set.DurationVar(&c.KeepRoomAfter, "keep-room-after", 30*time.Second, "how long a pod waits before one host keeps its room for it; 0 means never")
	set.StringVar(&f.orphanPolicy, "orphan-policy", string(pods.AlertOnOrphans), "for a VM whose pod is missing: alert, destroy or keep")
	set.BoolVar(&c.ObserveOnly, "observe-only", false, "only report what autoscaling and rebalancing would do")
	set.DurationVar(&c.DrainGiveUpAfter, "drain-give-up-after", 0, "how long a drain waits before it evicts the pods that it cannot move (default: for ever)")
	sizing := podspec.DefaultSizing()
	f.cpu.Quantity = *resource.NewMilliQuantity(sizing.DefaultMilliCPU, resource.DecimalSI)
	f.memory.Quantity = *resource.NewQuantity(sizing.DefaultMemoryBytes, resource.BinarySI)
	f.disk.Quantity = *resource.NewQuantity(sizing.DefaultDiskBytes, resource.BinarySI)
	set.Var(&f.cpu, "default-cpu", "CPU of a container that states none")
	set.Var(&f.memory, "default-memory", "memory of a container that states none")
	set.Var(&f.disk, "default-disk", "disk of a pod that has no ephemeral-storage limit")

	set.BoolVar(&c.ShareBetweenHosts, "share-between-hosts", true, "let hosts get images and templates from each other")
	set.IntVar(&c.Snapshots.Copies, "snapshot-copies", 2, "how many hosts hold each snapshot")
	set.DurationVar(&c.Snapshots.ReplaceAfter, "snapshot-replace-after", 30*time.Second, "how long a host may be silent before its copies are made again elsewhere")
	set.DurationVar(&c.VolumeCopyInterval, "volume-copy-interval", 15*time.Minute, "how often an attached persistent volume is copied to another host; 0 means never")
	set.IntVar(&c.Snapshots.Transfers, "snapshot-transfers", 4, "how many new copies, repairs and pushes, each, one host is given at a time")
	set.Var(&f.snapshotQuota, "snapshot-namespace-quota", "most bytes of snapshots and hibernated pods in one namespace (default: no limit)")
	set.StringVar(&c.SnapshotRegistry.Repository, "snapshot-registry", "", "`REGISTRY/REPOSITORY` to which snapshots are also pushed (default: none)")
	set.StringVar(&c.SnapshotRegistry.Secret, "snapshot-registry-secret", "", "kubernetes.io/dockerconfigjson Secret with that registry's credentials")
	set.StringVar(&c.SnapshotRegistry.CAFile, "snapshot-registry-ca-file", "", "more CAs to trust for that registry")
	set.BoolVar(&c.SnapshotRegistry.PlainHTTP, "snapshot-registry-plain-http", false, "reach that registry without TLS")
	set.StringVar(&c.SnapshotKeySecret, "snapshot-key-secret", "", "Secret whose entry \"key\" encrypts snapshots in the registry (default: one that the pool makes)")

	f.autoscale.register(set)

	set.StringVar(&c.Node.Architecture, "node-architecture", runtime.GOARCH, "the Node's kubernetes.io/arch")
	set.StringVar(&c.Node.ProviderID, "provider-id", "", "the Node's spec.providerID")
	set.StringToStringVar(&c.Node.Labels, "node-labels", nil, "more labels for the Node")
	set.StringToStringVar(&c.Node.Annotations, "node-annotations", nil, "annotations for the Node")

	set.StringVar(&c.Guards.Image, "guard-image", "", "this program's image, for the pods that guard hosts which are also nodes")
	set.StringSliceVar(&c.Guards.ImagePullSecrets, "guard-image-pull-secrets", nil, "Secrets with which that image is pulled")
	set.StringVar(&c.Guards.PriorityClass, "guard-priority-class", "", "PriorityClass of the guard pods")

	set.StringVar(&c.KubeletAPI.ClientCAFile, "client-ca-file", "", "CA of the kubelet API's clients (default: the cluster's client CA)")
	set.StringVar(&c.KubeletAPI.CertFile, "tls-cert-file", "", "serving certificate of the kubelet API (default: self-signed)")
	set.StringVar(&c.KubeletAPI.KeyFile, "tls-private-key-file", "", "key of that certificate")
	set.BoolVar(&c.KubeletAPI.RequestCSR, "serving-csr", false, "get the serving certificate through a CertificateSigningRequest")
	set.BoolVar(&c.KubeletAPI.ApproveCSR, "approve-serving-csr", false, "approve that request, and no other")
	set.StringVar(&c.WebhookService, "webhook-service", "", "name of the webhook's Service (default: no webhook)")
	set.DurationVar(&c.HostCertificateLifetime, "host-certificate-lifetime", enrolment.DefaultCertificateLifetime, "how long a host's certificate lasts")
	set.DurationVar(&c.JoinTokenLifetime, "join-token-lifetime", 0, "how often the join token is replaced (default: never)")

	set.TextVar(&f.logLevel, "log-level", slog.LevelInfo, "least `level` that is logged: debug, info, warn or error")
	set.StringVar(&f.logFormat, "log-format", "text", "text or json")
	set.StringVar(&f.traceEndpoint, "trace-endpoint", "", "`URL` of an OTLP/gRPC collector for traces of pods' starts (default: no tracing)")
	set.StringVar(&f.traceSampleRatio, "trace-sample-ratio", "1", "`share` of pods' starts that is traced, from 0 to 1")
	set.StringVar(&f.pprofAddress, "pprof-address", "", "`IP:PORT` for /debug/pprof/, which has no authentication (default: none)")
}

// resolve turns the flags into a configuration, and reports all that is wrong with them at once.
func (f *flags) resolve(logs io.Writer) (pool.Config, error) {
	c := f.config
	var problems []error
	check := func(flag string, err error) {
		if err != nil {
			problems = append(problems, fmt.Errorf("--%s: %w", flag, err))
		}
	}
	var err error
	if !c.Address.IsValid() {
		check("address", errors.New("it is required"))
	}
	c.PodRange, err = addresses.NewRange(f.podRange, f.blockPrefix)
	check("pod-range and --pod-block-prefix", err)
	if err == nil && c.OverlayVNI == 0 {
		c.OverlayVNI = clusternet.DefaultVNI(f.podRange)
	}
	for _, text := range f.allowedEndpoints {
		endpoint, err := clusternet.ParseEndpoint(text)
		check("allowed-endpoints", err)
		c.AllowedEndpoints = append(c.AllowedEndpoints, endpoint)
	}
	c.Placement, err = scheduler.ParsePolicy(f.placement)
	check("placement", err)
	c.Autoscale = f.autoscale.resolve(check)
	c.OrphanPolicy, err = pods.ParseOrphanPolicy(f.orphanPolicy)
	check("orphan-policy", err)
	for _, text := range f.clusterDNS {
		server, err := netip.ParseAddr(text)
		check("cluster-dns", err)
		c.Cluster.DNS = append(c.Cluster.DNS, server)
	}
	c.Tracing.Endpoint, err = tracing.ParseEndpoint(f.traceEndpoint)
	check("trace-endpoint", err)
	c.Tracing.SampleRatio, err = tracing.ParseSampleRatio(f.traceSampleRatio)
	check("trace-sample-ratio", err)
	c.PprofAddress, err = profiling.ParseAddress(f.pprofAddress)
	check("pprof-address", err)
	c.Snapshots.NamespaceQuota = f.snapshotQuota.Value()
	c.Sizing = podspec.Sizing{DefaultMilliCPU: f.cpu.MilliValue(), DefaultMemoryBytes: f.memory.Value(), DefaultDiskBytes: f.disk.Value()}

	switch options := (&slog.HandlerOptions{Level: f.logLevel}); f.logFormat {
	case "text":
		c.Logger = slog.New(slog.NewTextHandler(logs, options))
	case "json":
		c.Logger = slog.New(slog.NewJSONHandler(logs, options))
	default:
		check("log-format", fmt.Errorf("unknown format %q: use text or json", f.logFormat))
	}
	if len(problems) > 0 {
		return pool.Config{}, errors.Join(problems...)
	}

	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.kubeconfig
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{})
	if c.Kube, err = loader.ClientConfig(); err == nil && c.Namespace == "" {
		c.Namespace, _, err = loader.Namespace()
	}
	check("kubeconfig", err)
	return c, errors.Join(problems...)
}
