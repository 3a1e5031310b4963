package host

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

var (
	vmLabels = []string{"namespace", "pod", "uid"}

	offeredDesc = prometheus.NewDesc("vmpool_host_offered", "What the host offers to VMs, in cores, bytes or pods.", []string{"resource"}, nil)
	usedDesc    = prometheus.NewDesc("vmpool_host_used", "What the host has given to VMs, in cores, bytes or pods.", []string{"resource"}, nil)
	podsDesc    = prometheus.NewDesc("vmpool_host_pods", "Pods on the host, by the state of their VM.", []string{"state"}, nil)
	damagedDesc = prometheus.NewDesc("vmpool_host_damaged_records", "Pods whose records are corrupt or from a newer hostd.", nil, nil)
	epochDesc   = prometheus.NewDesc("vmpool_host_epoch", "The highest epoch that a leader has shown.", nil, nil)
	problemDesc = prometheus.NewDesc("vmpool_host_problem", "1 while the host cannot start VMs.", nil, nil)

	vmCPUDesc      = prometheus.NewDesc("vmpool_vm_cpu_seconds_total", "CPU time of a VM, its VMM included.", vmLabels, nil)
	vmMemoryDesc   = prometheus.NewDesc("vmpool_vm_memory_bytes", "Host memory that a VM takes.", vmLabels, nil)
	vmDiskDesc     = prometheus.NewDesc("vmpool_vm_disk_bytes", "Host disk that a VM's writable disk takes.", vmLabels, nil)
	vmReceivedDesc = prometheus.NewDesc("vmpool_vm_network_receive_bytes_total", "Bytes that a VM has received.", vmLabels, nil)
	vmSentDesc     = prometheus.NewDesc("vmpool_vm_network_transmit_bytes_total", "Bytes that a VM has sent.", vmLabels, nil)
)

// metrics reads the host's state at each scrape.
type metrics struct {
	host     *Host
	refusals *prometheus.CounterVec
}

func newMetrics(h *Host) *metrics {
	m := &metrics{host: h, refusals: prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "vmpool_host_refusals_total",
		Help: "Orders that the host turned down.",
	}, []string{"reason"})}
	h.config.Registerer.MustRegister(m, m.refusals)
	return m
}

func (m *metrics) refused(reason hostv1.Refusal_Reason) {
	m.refusals.WithLabelValues(strings.ToLower(strings.TrimPrefix(reason.String(), "REASON_"))).Inc()
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		offeredDesc, usedDesc, podsDesc, damagedDesc, epochDesc, problemDesc,
		vmCPUDesc, vmMemoryDesc, vmDiskDesc, vmReceivedDesc, vmSentDesc,
	} {
		out <- desc
	}
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	h := m.host
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	counter := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, labels...)
	}
	capacity := h.ledger.Capacity()
	for desc, amount := range map[*prometheus.Desc]*podv1.Resources{offeredDesc: capacity.Offered, usedDesc: capacity.Used} {
		gauge(desc, float64(amount.MilliCpu)/1000, "cpu")
		gauge(desc, float64(amount.MemoryBytes), "memory")
		gauge(desc, float64(amount.DiskBytes), "disk")
		gauge(desc, float64(amount.Pods), "pods")
	}
	states := map[hostv1.VMState]float64{}
	for _, report := range h.feed.Reports() {
		states[report.VmState]++
	}
	for state := hostv1.VMState_VM_STATE_STARTING; state <= hostv1.VMState_VM_STATE_HANDED_OVER; state++ {
		gauge(podsDesc, states[state], strings.ToLower(strings.TrimPrefix(state.String(), "VM_STATE_")))
	}
	var damaged, problem float64
	h.mu.Lock()
	for _, p := range h.pods {
		if p.damage != nil {
			damaged++
		}
	}
	if h.problem != "" {
		problem = 1
	}
	h.mu.Unlock()
	gauge(damagedDesc, damaged)
	gauge(problemDesc, problem)
	gauge(epochDesc, float64(h.fence.highest.Load()))
	for _, w := range h.workers() {
		cost, err := w.Cost()
		if err != nil {
			continue
		}
		pod := w.Desired().Pod.Message
		labels := []string{pod.Namespace, pod.Name, pod.Uid}
		counter(vmCPUDesc, cost.CPU.Seconds(), labels...)
		gauge(vmMemoryDesc, float64(cost.MemoryBytes), labels...)
		gauge(vmDiskDesc, float64(cost.DiskBytes), labels...)
		counter(vmReceivedDesc, float64(cost.ReceivedBytes), labels...)
		counter(vmSentDesc, float64(cost.SentBytes), labels...)
	}
}
