package hosts

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/scheduler"
)

type metrics struct {
	evictions *prometheus.CounterVec
}

func newMetrics(registerer prometheus.Registerer, books *ledger.Ledger, board *moves.Board) metrics {
	registerer.MustRegister(census{books}, buildCensus{books})
	promauto.With(registerer).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_oldest_move_seconds", Help: "Age of the oldest move that has had its turn and is not over.",
	}, func() float64 { return board.Oldest().Seconds() })
	return metrics{evictions: promauto.With(registerer).NewCounterVec(prometheus.CounterOpts{
		Name: "vmpool_drain_evictions_total", Help: "Evictions that drains asked for, by result: evicted, blocked or error.",
	}, []string{"result"})}
}

var (
	hostsDesc     = prometheus.NewDesc("vmpool_hosts", "Hosts, by state: ready, cordoned or not_ready.", []string{"state"}, nil)
	emulatingDesc = prometheus.NewDesc("vmpool_hosts_emulating", "Hosts that run VMs without KVM.", nil, nil)
	placedDesc    = prometheus.NewDesc("vmpool_pods_placed", "Pods that have a host and have not ended.", nil, nil)
	offeredDesc   = prometheus.NewDesc("vmpool_pool_offered", "What all hosts offer, in cores, bytes or pods.", []string{"resource"}, nil)
	usedDesc      = prometheus.NewDesc("vmpool_pool_used", "What all VMs take, in cores, bytes or pods.", []string{"resource"}, nil)
	addressesDesc = prometheus.NewDesc("vmpool_addresses", "Pod addresses: held, of those outside their host's block, and in the range.", []string{"kind"}, nil)
)

// census counts the ledger at each scrape.
type census struct{ ledger *ledger.Ledger }

func (c census) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

func (c census) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	var ready, cordoned, notReady, emulating, placed float64
	var offered, used scheduler.Resources
	for _, host := range c.ledger.Hosts() {
		switch {
		case host.Obstacle != "":
			notReady++
		case host.Cordoned:
			cordoned++
		default:
			ready++
		}
		if host.Info.GetAccelerator() == hostv1.Accelerator_ACCELERATOR_EMULATION {
			emulating++
		}
		placed += float64(host.Placed)
		offered = offered.Add(scheduler.ResourcesOf(host.Capacity.GetOffered()))
		used = used.Add(scheduler.ResourcesOf(host.Capacity.GetUsed()))
	}
	gauge(hostsDesc, ready, "ready")
	gauge(hostsDesc, cordoned, "cordoned")
	gauge(hostsDesc, notReady, "not_ready")
	gauge(emulatingDesc, emulating)
	gauge(placedDesc, placed)
	for desc, amount := range map[*prometheus.Desc]scheduler.Resources{offeredDesc: offered, usedDesc: used} {
		gauge(desc, float64(amount.MilliCPU)/1000, "cpu")
		gauge(desc, float64(amount.MemoryBytes), "memory")
		gauge(desc, float64(amount.DiskBytes), "disk")
		gauge(desc, float64(amount.Pods), "pods")
	}
	held, exceptions, total := c.ledger.Addresses()
	gauge(addressesDesc, float64(held), "held")
	gauge(addressesDesc, float64(exceptions), "outside_block")
	gauge(addressesDesc, float64(total), "range")
}
