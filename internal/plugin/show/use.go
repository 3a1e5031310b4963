// Package show makes the plugin's reports. It changes nothing in the cluster.
package show

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/scheduler"
)

// Share is how much of an amount is taken.
type Share struct {
	// Used is nil if that is not known.
	Used  *int64 `json:"used,omitempty"`
	Total int64  `json:"total"`
}

func (s Share) text(unit func(int64) string) string {
	if s.Used == nil {
		return "-/" + unit(s.Total)
	}
	return unit(*s.Used) + "/" + unit(s.Total)
}

func (s Share) bar(unit func(int64) string) string {
	if s.Used == nil {
		return s.text(unit)
	}
	return output.Bar(*s.Used, s.Total) + " " + s.text(unit)
}

// Use is what VMs are charged, of what hosts offer.
type Use struct {
	MilliCPU    Share `json:"milliCPU"`
	MemoryBytes Share `json:"memoryBytes"`
	DiskBytes   Share `json:"diskBytes"`
	Pods        Share `json:"pods"`
}

func useOf(used, offered scheduler.Resources) Use {
	return Use{
		MilliCPU: Share{&used.MilliCPU, offered.MilliCPU}, MemoryBytes: Share{&used.MemoryBytes, offered.MemoryBytes},
		DiskBytes: Share{&used.DiskBytes, offered.DiskBytes}, Pods: Share{&used.Pods, offered.Pods},
	}
}

func age(created metav1.Time) string { return duration.HumanDuration(time.Since(created.Time)) }
