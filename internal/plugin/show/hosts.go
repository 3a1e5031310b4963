package show

import (
	"cmp"
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// Host is one line of Hosts.
type Host struct {
	Name  string `json:"name"`
	Pool  string `json:"pool"`
	State string `json:"state"`
	// Detail says why the host is not ready, or how far its drain is.
	Detail      string      `json:"detail,omitempty"`
	Lease       string      `json:"lease,omitempty"`
	Use         Use         `json:"use"`
	Snapshots   int32       `json:"snapshots"`
	Address     string      `json:"address"`
	Node        string      `json:"node,omitempty"`
	Accelerator string      `json:"accelerator,omitempty"`
	Version     string      `json:"version,omitempty"`
	Created     metav1.Time `json:"created"`
}

// HostList is the report of `hosts`.
type HostList struct {
	Items []Host `json:"items"`
}

// Hosts lists a pool's hosts, or with no pool all.
func Hosts(ctx context.Context, c *cluster.Client, pool string) (HostList, error) {
	list := HostList{Items: []Host{}}
	if _, err := c.Pools(ctx, pool); err != nil {
		return list, err
	}
	hosts, err := c.Hosts(ctx, pool)
	for i := range hosts {
		list.Items = append(list.Items, describeHost(&hosts[i]))
	}
	return list, err
}

func describeHost(host *v1alpha1.VMHost) Host {
	status := host.Status
	described := Host{
		Name: host.Name, Pool: host.Spec.Pool, State: cmp.Or(status.Summary.State, "Joining"), Lease: cluster.HostCondition(host, v1alpha1.HostLeased).Reason,
		Use: useOf(cluster.Amounts(status.Used), cluster.Amounts(status.Offered)), Snapshots: status.Snapshots,
		Address: host.Spec.Enrolment.Address, Node: host.Spec.Enrolment.NodeName, Accelerator: status.Accelerator, Version: status.Version,
		Created: host.CreationTimestamp,
	}
	if !cluster.Ready(host) {
		described.Detail = cluster.HostCondition(host, v1alpha1.HostReady).Message
	} else if drained := cluster.HostCondition(host, v1alpha1.HostDrained); cluster.Draining(host) && drained.Status != metav1.ConditionTrue {
		described.Detail = drained.Message
	}
	return described
}

// Print writes a table.
func (l HostList) Print(page *output.Page) {
	if len(l.Items) == 0 {
		page.Line("No host has joined. Label a node with vmpool.io/host-of=POOL, or see: %s", output.Plugin("join-command", "--help"))
		return
	}
	output.Table(page, l.Items, []output.Column[Host]{
		{Title: "NAME", Cell: func(h Host) string { return h.Name }},
		{Title: "POOL", Cell: func(h Host) string { return h.Pool }},
		{Title: "STATE", Cell: func(h Host) string { return h.State }},
		{Title: "PODS", Cell: func(h Host) string { return h.Use.Pods.text(output.Number) }},
		{Title: "CPU", Cell: func(h Host) string { return h.Use.MilliCPU.bar(output.Cores) }},
		{Title: "MEMORY", Cell: func(h Host) string { return h.Use.MemoryBytes.bar(output.Bytes) }},
		{Title: "DISK", Wide: true, Cell: func(h Host) string { return h.Use.DiskBytes.bar(output.Bytes) }},
		{Title: "SNAPSHOTS", Wide: true, Cell: func(h Host) string { return output.Number(int64(h.Snapshots)) }},
		{Title: "LEASE", Wide: true, Cell: func(h Host) string { return h.Lease }},
		{Title: "ACCELERATOR", Wide: true, Cell: func(h Host) string { return h.Accelerator }},
		{Title: "ADDRESS", Wide: true, Cell: func(h Host) string { return h.Address }},
		{Title: "VERSION", Wide: true, Cell: func(h Host) string { return h.Version }},
		{Title: "AGE", Wide: true, Cell: func(h Host) string { return age(h.Created) }},
		{Title: "DETAIL", Wide: true, Cell: func(h Host) string { return h.Detail }},
	}...)
}
