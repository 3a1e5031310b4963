// Package config reads hostd's settings from flags, VMPOOL_* variables and a YAML file, in that
// order of precedence.
package config

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/host/capacity"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/internal/network"
	"github.com/vmpool/vmpool/internal/profiling"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/tracing"
)

// DefaultWarmVMs is the default of warm-vms.
const DefaultWarmVMs = 24

// Settings is all that an operator can set.
type Settings struct {
	Pool, Name, NodeName string
	Labels               map[string]string
	// Address is not valid when it is to be detected.
	Address                                      netip.Addr
	APIPort, KeeperPort, GossipPort, MetricsPort uint16

	Controllers                  []string
	JoinTokenFile, CAFingerprint string

	StateDir          string
	ResolvConf        string
	Logs              podlog.Layout
	LogBytesPerSecond int64
	LogLevel          slog.Level
	Capacity          capacity.Policy
	WarmVMs           int
	Snapshots         snapshots.Limits
	Tracing           tracing.Settings
	// PprofAddress is not valid while profiles are off.
	PprofAddress netip.AddrPort

	// These lack what only the running daemon has, such as its logger.
	VMs     qemu.Config
	Images  image.Config
	Network network.Config

	file  string
	flags *pflag.FlagSet
}

func define[T any](flags *pflag.FlagSet, target *T, name, kind, initial string, parse func(string) (T, error), usage string) {
	flag := &value[T]{target: target, kind: kind, parse: parse}
	if initial != "" {
		if err := flag.Set(initial); err != nil {
			panic(fmt.Sprintf("the default of --%s: %v", name, err))
		}
	}
	flags.Var(flag, name, usage)
}

func defineSwitch(flags *pflag.FlagSet, target *bool, name, usage string) {
	define(flags, target, name, "bool", "", parseBool, usage)
	flags.Lookup(name).NoOptDefVal = "true"
}

func defineList[T any](flags *pflag.FlagSet, target *[]T, name, kind string, parse func(string) (T, error), usage string) {
	flags.Var(&list[T]{target: target, kind: kind, parse: parse}, name, usage)
}

// New returns the default settings. Parse its Flags, then call Load.
func New() *Settings {
	s := &Settings{Labels: map[string]string{}, flags: pflag.NewFlagSet("hostd", pflag.ContinueOnError)}
	f, port := s.flags, between[uint16](1, math.MaxUint16)
	f.SortFlags = false
	define(f, &s.file, configFlag, "file", "", parsePath, "YAML file of settings (default "+defaultFile+" if it exists)")

	define(f, &s.Pool, "pool", "name", api.DefaultPool, parseName, "the pool to join")
	define(f, &s.Name, "name", "name", "", parseName, "this host's name in the pool (default: node-name, else the host name)")
	define(f, &s.NodeName, "node-name", "name", "", parseName, "the Kubernetes node that this machine is, if it is one")
	f.Var(labels(s.Labels), "labels", "labels for "+api.AnnotationHostSelector)
	define(f, &s.Address, "address", "ip", "", parseAddress, "this machine's address (default: the one that reaches the first controller)")
	define(f, &s.APIPort, "api-port", "port", "7443", port, "TCP port for the controllers' calls")
	define(f, &s.KeeperPort, "keeper-port", "port", "7446", port, "TCP port of the keeper, which holds the host's lease")
	define(f, &s.GossipPort, "gossip-port", "port", "7947", port, "TCP and UDP port for gossip")
	define(f, &s.MetricsPort, "metrics-port", "port", "9811", port, "TCP port for /metrics, /healthz and /readyz")
	defineList(f, &s.Controllers, "controllers", "host:port", parseHostPort, "the pool's enrolment service")
	define(f, &s.JoinTokenFile, "join-token-file", "file", "", parsePath, "file with the pool's join token, needed only to join")
	define(f, &s.CAFingerprint, "ca-fingerprint", "fingerprint", "", parseText, "fingerprint of the pool's CA, needed only to join")
	define(f, &s.StateDir, "state-dir", "dir", "/var/lib/vmpool", parsePath, "where records, keys, images and VMs' disks are kept")
	define(f, &s.LogLevel, "log-level", "level", "info", parseLevel, "hostd's own logging: debug, info, warn or error")
	define(f, &s.Tracing.Endpoint, "trace-endpoint", "url", "", tracing.ParseEndpoint, "an OTLP/gRPC collector for traces of pods' starts (default: no tracing)")
	define(f, &s.Tracing.SampleRatio, "trace-sample-ratio", "share", "1", tracing.ParseSampleRatio, "share of pods' starts that is traced while the leader does not trace, from 0 to 1")
	define(f, &s.PprofAddress, "pprof-address", "ip:port", "", profiling.ParseAddress, "where to serve /debug/pprof/, which has no authentication (default: nowhere)")

	s.defineCapacity()
	s.defineVMs()
	s.defineImages()
	s.defineSnapshots()

	define(f, &s.Logs.Dir, "log-dir", "dir", kubeletLogDir, parsePath, "where containers' logs are kept")
	define(f, &s.Logs.LinkDir, "log-link-dir", "dir", "", parsePath, "where links to them are made (default: \"containers\" beside log-dir)")
	define(f, &s.Logs.MaxFileBytes, "log-max-size", "size", "10Mi", sizeOf("64Ki", false), "size at which a container's log is rotated")
	define(f, &s.Logs.MaxFiles, "log-max-files", "count", "5", between(2, 100), "files kept of each run's log")
	define(f, &s.Logs.MaxPodBytes, "log-max-pod-size", "size", "512Mi", sizeOf("4Mi", false), "size of all of a pod's logs, above which the oldest files of the largest are deleted")
	define(f, &s.LogBytesPerSecond, "log-rate", "size", "4Mi", sizeOf("1Ki", false), "bytes of logs read from one pod each second")
	return s
}

func (s *Settings) defineCapacity() {
	f, c := s.flags, &s.Capacity
	define(f, &c.CPU.Fixed, "cpu", "cores", "", parseCPU, "CPU for VMs (default: the machine's less reserve-cpu)")
	define(f, &c.Memory.Fixed, "memory", "size", "", sizeOf("64Mi", true), "memory for VMs (default: the machine's less reserve-memory)")
	define(f, &c.Disk.Fixed, "disk", "size", "", sizeOf("64Mi", true), "disk for VMs (default: the size of state-dir's file system less reserve-disk)")
	define(f, &c.MaxPods, "max-pods", "count", "250", between[int64](1, 10000), "most VMs at a time")
	define(f, &c.CPU.Reserve, "reserve-cpu", "cores", "500m", parseCPU, "CPU kept for the machine itself")
	define(f, &c.Memory.Reserve, "reserve-memory", "size", "1Gi", sizeOf("1Mi", true), "memory kept for the machine itself")
	define(f, &c.Disk.Reserve, "reserve-disk", "size", "10Gi", sizeOf("1Mi", true), "disk kept for the machine itself, images and logs")
	define(f, &c.CPU.Overcommit, "cpu-overcommit", "factor", "1", parseRatio, "multiplies the CPU that is offered")
	define(f, &c.Memory.Overcommit, "memory-overcommit", "factor", "1", parseRatio, "multiplies the memory that is offered")
	define(f, &c.Disk.Overcommit, "disk-overcommit", "factor", "1", parseRatio, "multiplies the disk that is offered")
}

func (s *Settings) defineVMs() {
	f, v := s.flags, &s.VMs
	define(f, &v.Bundle, "bundle", "dir", "", parsePath, "QEMU, kernel and guest (default: ../lib/vmpool/bundle from hostd's directory)")
	defineSwitch(f, &v.AllowEmulation, "allow-emulation", "run VMs without KVM if it does not work, which is no security boundary")
	define(f, &v.CPUModel, "cpu-model", "model", "", parseCPUModel, "the processor that guests see; hosts can share snapshots only if it is the same")
	defineSwitch(f, &v.ColdBoot, "cold-boot", "boot every VM instead of cloning a template")
	define(f, &s.WarmVMs, "warm-vms", "count", strconv.Itoa(DefaultWarmVMs), between(0, 100), "most VMs of one size that are kept ready for new pods, in memory that no pod has claimed")
	defineSwitch(f, &v.Contained, "contained", "hostd runs in a container, which VMs must outlive")
	define(f, &v.CgroupParent, "cgroup-parent", "cgroup", qemu.DefaultCgroupParent, parseText, "the cgroup under which each VM gets its own")
	define(f, &v.DiskBytesPerSecond, "vm-disk-bytes-per-second", "size", "", sizeOf("64Ki", true), "cap on each VM's disk throughput")
	define(f, &v.DiskIOPS, "vm-disk-iops", "count", "", between[int64](0, math.MaxInt32), "cap on each VM's disk operations a second")
	define(f, &s.Network.BandwidthBitsPerSecond, "vm-network-bits-per-second", "rate", "", sizeOf("100k", true), "cap on each VM's bandwidth in each direction, such as 100M")
	define(f, &s.Network.MaxConnections, "vm-max-connections", "count", "50000", between[int64](0, math.MaxInt32), "most tracked connections that a VM may have opened; 0 for no cap")
	s.Network.BlockedRanges = network.DefaultBlockedRanges()
	defineList(f, &s.Network.BlockedRanges, "blocked-ranges", "cidr", parsePrefix, "ranges that VMs may not reach")
	define(f, &s.ResolvConf, "resolv-conf", "file", "", parsePath, "DNS settings for pods with dnsPolicy Default (default: the machine's)")
}

func parseCPUModel(text string) (string, error) { return text, qemu.CheckCPUModel(text) }

func (s *Settings) defineImages() {
	f, i := s.flags, &s.Images
	defineList(f, &i.Mirrors, "registry-mirror", "registry=url", parseText, "mirrors, tried in order before their registry")
	defineList(f, &i.CAFiles, "registry-ca-file", "file", parsePath, "certificates to trust besides the machine's")
	defineList(f, &i.InsecureRegistries, "insecure-registry", "registry", parseText, "registries that may use plain HTTP or an unverified certificate")
	defineList(f, &i.DiskURLHosts, "disk-url-host", "host", parseText, "the hosts that a full VM's disk may be downloaded from (default: any)")
	define(f, &i.MaxImageBytes, "image-max-size", "size", fmt.Sprint(image.DefaultMaxImageBytes>>30, "Gi"), sizeOf("1Ki", false), "largest size of an image once inflated")
	define(f, &i.CacheBytes, "image-cache-size", "size", "", sizeOf("1Ki", true), "size of the cache above which unused images are removed")
	define(f, &i.StallTimeout, "image-stall-timeout", "time", image.DefaultStallTimeout.String(), parseDuration, "how long a registry may send nothing")
	define(f, &i.MinAge, "image-min-age", "time", image.DefaultMinAge.String(), parseDuration, "how long an unused image is kept at least")
	define(f, &i.HighPercent, "image-gc-high-percent", "percent", fmt.Sprint(image.DefaultHighPercent), between(1, 100), "disk use at which unused images are removed")
	define(f, &i.LowPercent, "image-gc-low-percent", "percent", fmt.Sprint(image.DefaultLowPercent), between(1, 100), "disk use at which that stops")
}

func (s *Settings) defineSnapshots() {
	f, l := s.flags, &s.Snapshots
	define(f, &l.MaxSaves, "snapshot-max-saves", "count", "2", between[int64](1, 1000), "most pods being saved at a time")
	define(f, &l.MaxFetches, "snapshot-max-fetches", "count", "4", between[int64](1, 1000), "most copies, fetches for restores, and pushes at a time, of each")
	define(f, &l.MinFreeBytes, "snapshot-min-free", "size", "512Mi", sizeOf("1Mi", true), "disk that a save or a copy of a snapshot must leave free")
	define(f, &l.ScrubInterval, "snapshot-scrub-interval", "time", "24h", parseDuration, "how often each snapshot is read through to find damage")
	define(f, &l.CollectInterval, "snapshot-collect-interval", "time", "10m", parseDuration, "the longest that unneeded chunks stay in the snapshot store")
}

// Flags returns a flag for each setting.
func (s *Settings) Flags() *pflag.FlagSet { return s.flags }

// complete fills in the defaults that depend on other settings, and checks settings together.
func (s *Settings) complete() error {
	switch {
	case s.Pool == "" || s.StateDir == "" || s.Logs.Dir == "":
		return errors.New("pool, state-dir and log-dir may not be empty: leave one out to get its default")
	case len(map[uint16]bool{s.APIPort: true, s.KeeperPort: true, s.GossipPort: true, s.MetricsPort: true}) < 4:
		return errors.New("api-port, keeper-port, gossip-port and metrics-port must differ")
	case s.Images.LowPercent > s.Images.HighPercent:
		return fmt.Errorf("image-gc-low-percent (%d) may not be above image-gc-high-percent (%d)", s.Images.LowPercent, s.Images.HighPercent)
	}
	if s.Name == "" {
		s.Name = s.NodeName
	}
	if s.Name == "" {
		hostname, err := os.Hostname()
		if err == nil {
			s.Name, err = parseName(strings.ToLower(hostname))
		}
		if err != nil {
			return fmt.Errorf("the host name %q cannot be the host's name in the pool, so set name: %w", hostname, err)
		}
	}
	if s.Logs.LinkDir == "" {
		s.Logs.LinkDir = filepath.Join(filepath.Dir(s.Logs.Dir), "containers")
	}
	if s.VMs.Bundle == "" {
		program, err := os.Executable()
		if err != nil {
			return fmt.Errorf("cannot find hostd's own directory, so set bundle: %w", err)
		}
		s.VMs.Bundle = filepath.Join(filepath.Dir(program), "../lib/vmpool/bundle")
	}
	s.VMs.StateDir, s.Network.StateDir, s.Images.Dir = s.StateDir, s.StateDir, filepath.Join(s.StateDir, "images")
	return nil
}
