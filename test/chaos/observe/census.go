package observe

import (
	"context"
	"encoding/hex"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/test/chaos/history"
)

const (
	controllerMetricsPort = 9810
	hostdMetricsPort      = 9811
	storeDir              = devcluster.HostStateDir + "/store"
)

// podFiles match what a host should have only while there are pods or snapshots.
var podFiles = map[string]string{
	devcluster.HostStateDir + "/vms/*":  "disks",
	devcluster.HostStateDir + "/pods/*": "pod records",
	storeDir + "/pins/snapshot-*":       "snapshot pins",
	"/var/log/pods/*":                   "logs",
	"/sys/fs/cgroup/vmpool/*-*":         "cgroups",
	"/sys/fs/cgroup/*/vmpool/*-*":       "cgroups",
}

// Census counts what every host and controller has now.
func (o *Observer) Census(ctx context.Context, stage history.Stage) (history.Census, error) {
	census := history.Census{Stage: stage}
	machines, err := o.Cluster.Machines(ctx, "")
	for _, machine := range machines {
		count := history.Machine{Name: machine.Name, Holds: map[string][]string{}}
		var err error
		switch machine.Role {
		case devcluster.RoleHost:
			err = o.countHost(ctx, machine, &count)
		case devcluster.RoleController:
			err = o.countController(ctx, machine, &count)
		default:
			continue
		}
		if err != nil {
			count.Error = err.Error()
		}
		census.Machines = append(census.Machines, count)
	}
	census.At = o.Log.Now()
	return census, err
}

func (o *Observer) metrics(ctx context.Context, machine devcluster.Machine, port uint16) (map[string]float64, error) {
	text, err := o.Cluster.Get(ctx, machine.Name, "http://"+netip.AddrPortFrom(machine.Address, port).String()+"/metrics")
	values := map[string]float64{}
	for line := range strings.Lines(text) {
		if fields := strings.Fields(line); len(fields) == 2 {
			values[fields[0]], _ = strconv.ParseFloat(fields[1], 64)
		}
	}
	return values, err
}

func (o *Observer) countController(ctx context.Context, machine devcluster.Machine, count *history.Machine) error {
	values, err := o.metrics(ctx, machine, controllerMetricsPort)
	count.Program, count.Goroutines = "standby", int(values["go_goroutines"])
	if values["vmpool_leader"] == 1 {
		count.Program = "leader"
	}
	for kind, name := range map[string]string{"addresses": `vmpool_addresses{kind="held"}`, "orphans": "vmpool_orphan_vms"} {
		if values[name] > 0 {
			count.Holds[kind] = []string{name + " " + strconv.Itoa(int(values[name]))}
		}
	}
	return err
}

func (o *Observer) countHost(ctx context.Context, machine devcluster.Machine, count *history.Machine) error {
	root, err := o.Cluster.Path(ctx, machine.Name, "/")
	if err != nil {
		return err
	}
	hold := func(kind, name string) { count.Holds[kind] = append(count.Holds[kind], name) }
	stock := devcluster.WaitingCgroups(filepath.Join(root, "proc"))
	for pattern, kind := range podFiles {
		for _, name := range names(root, pattern) {
			if !stock[name] {
				hold(kind, name)
			}
		}
	}
	values, err := o.metrics(ctx, machine, hostdMetricsPort)
	count.Program, count.Goroutines = "hostd", int(values["go_goroutines"])
	countStore(root, hold)
	return errors.Join(err, o.Cluster.InNetwork(ctx, machine.Name, func() error { return o.countNetwork(hold) }))
}

func names(root, pattern string) []string {
	paths, _ := filepath.Glob(filepath.Join(root, pattern)) // The patterns are well formed.
	for i := range paths {
		paths[i] = filepath.Base(paths[i])
	}
	return paths
}

// countStore finds the chunks of anything but bundles, templates and images, which a host keeps.
func countStore(root string, hold func(kind, name string)) {
	kept := map[string]bool{}
	for _, name := range names(root, storeDir+"/manifests/*") {
		var manifest snapshotv1.Manifest
		content, err := os.ReadFile(filepath.Join(root, storeDir, "manifests", name))
		if err != nil || proto.Unmarshal(content, &manifest) != nil || manifest.GetKind() == snapshotv1.Kind_KIND_POD {
			hold("manifests", name)
			continue
		}
		for _, file := range manifest.GetFiles() {
			for digest := range slices.Chunk(file.GetChunkDigests(), len(snapshot.Digest{})) {
				kept[hex.EncodeToString(digest)] = true
			}
		}
	}
	for _, name := range names(root, storeDir+"/chunks/*") {
		if !kept[name] {
			hold("chunks", name)
		}
	}
}

func (o *Observer) countNetwork(hold func(kind, name string)) error {
	links, linksErr := netlink.LinkList()
	for _, link := range links {
		// The tap of a warm VM goes with its process.
		if link.Type() == "tuntap" && !strings.HasPrefix(link.Attrs().Name, "vmp-") {
			hold("taps", link.Attrs().Name)
		}
	}
	options := o.Cluster.Options()
	pods := options.PodRange(options.Pools[0])
	routes, routesErr := netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	// Beside the pool's range there is one block for each other host.
	blocks, otherHosts := 0, len(o.Log.History().HostsNow())-1
	for _, route := range routes {
		to, err := netip.ParsePrefix(route.Dst.String())
		if err != nil || to.Bits() <= pods.Bits() || !pods.Contains(to.Addr()) {
			continue
		}
		if to.IsSingleIP() {
			hold("routes", to.String())
		} else if blocks++; blocks > otherHosts {
			hold("routes", "one block too many, such as "+to.String())
		}
	}
	return errors.Join(linksErr, routesErr)
}
