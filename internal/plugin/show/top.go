package show

import (
	"cmp"
	"context"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// Frame is one report of `top`.
type Frame struct {
	Time  metav1.Time `json:"time"`
	Hosts HostList    `json:"hosts"`
	Pods  PodList     `json:"pods"`
}

// Top lists the hosts, and the pods with the busiest first.
func Top(ctx context.Context, c *cluster.Client, scope Scope) (frame Frame, err error) {
	frame.Time = metav1.Now()
	if frame.Hosts, err = Hosts(ctx, c, scope.Pool); err != nil {
		return frame, err
	}
	frame.Hosts.Items = slices.DeleteFunc(frame.Hosts.Items, func(host Host) bool { return scope.Host != "" && host.Name != scope.Host })
	frame.Pods, err = Pods(ctx, c, scope)
	slices.SortStableFunc(frame.Pods.Items, func(a, b Pod) int { return cmp.Compare(ptr.Deref(b.MilliCPU.Used, -1), ptr.Deref(a.MilliCPU.Used, -1)) })
	return frame, err
}

// Print writes both tables.
func (f Frame) Print(page *output.Page) {
	page.Line("%s   %s, %s", f.Time.Format("15:04:05"), output.Count(len(f.Hosts.Items), "host"), output.Count(len(f.Pods.Items), "pod"))
	page.Gap()
	f.Hosts.Print(page)
	page.Gap()
	f.Pods.Print(page)
}
