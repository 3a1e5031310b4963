package server

import (
	"context"
	"net/http"
	"slices"

	dto "github.com/prometheus/client_model/go"
	vkapi "github.com/virtual-kubelet/virtual-kubelet/node/api"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func (s *Server) serveSummary(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	vkapi.HandlePodStatsSummary(func(ctx context.Context) (*stats.Summary, error) { return s.usage.summary(ctx), nil })(w, r)
}

// resourceFamilies are the CPU and memory metrics of nodes, of pods or of containers.
type resourceFamilies struct{ cpu, memory *dto.MetricFamily }

func newResourceFamilies(subject string) resourceFamilies {
	return resourceFamilies{
		cpu:    family(subject+"_cpu_usage_seconds_total", dto.MetricType_COUNTER, "CPU time that the "+subject+" has used, in core-seconds."),
		memory: family(subject+"_memory_working_set_bytes", dto.MetricType_GAUGE, "Memory that the "+subject+" uses and cannot give back."),
	}
}

func family(name string, kind dto.MetricType, help string) *dto.MetricFamily {
	return &dto.MetricFamily{Name: &name, Type: &kind, Help: &help}
}

// add stamps each sample with its time, without which metrics-server drops it.
func (f resourceFamilies) add(cpu *stats.CPUStats, memory *stats.MemoryStats, labels []*dto.LabelPair) {
	at := new(cpu.Time.UnixMilli())
	f.cpu.Metric = append(f.cpu.Metric, &dto.Metric{
		Label: labels, TimestampMs: at, Counter: &dto.Counter{Value: new(float64(*cpu.UsageCoreNanoSeconds) / 1e9)},
	})
	f.memory.Metric = append(f.memory.Metric, &dto.Metric{
		Label: labels, TimestampMs: at, Gauge: &dto.Gauge{Value: new(float64(*memory.WorkingSetBytes))},
	})
}

// metrics returns the summary under the names of the kubelet's /metrics/resource.
func (u *usageReader) metrics(ctx context.Context) ([]*dto.MetricFamily, error) {
	summary := u.summary(ctx)
	node, pods, containers := newResourceFamilies("node"), newResourceFamilies("pod"), newResourceFamilies("container")
	starts := family("container_start_time_seconds", dto.MetricType_GAUGE, "When the container started, in Unix time.")
	label := func(name, value string) *dto.LabelPair { return &dto.LabelPair{Name: &name, Value: &value} }

	node.add(summary.Node.CPU, summary.Node.Memory, nil)
	for _, pod := range summary.Pods {
		podLabels := []*dto.LabelPair{label("namespace", pod.PodRef.Namespace), label("pod", pod.PodRef.Name)}
		pods.add(pod.CPU, pod.Memory, podLabels)
		for _, container := range pod.Containers {
			labels := append([]*dto.LabelPair{label("container", container.Name)}, podLabels...)
			containers.add(container.CPU, container.Memory, labels)
			starts.Metric = append(starts.Metric, &dto.Metric{
				Label: labels, Gauge: &dto.Gauge{Value: new(float64(container.StartTime.UnixMilli()) / 1e3)},
			})
		}
	}
	families := []*dto.MetricFamily{containers.cpu, containers.memory, starts, node.cpu, node.memory, pods.cpu, pods.memory}
	return slices.DeleteFunc(families, func(f *dto.MetricFamily) bool { return len(f.Metric) == 0 }), nil
}
