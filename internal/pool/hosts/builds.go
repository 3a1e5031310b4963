package hosts

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/vmpool/vmpool/internal/pool/ledger"
)

var (
	buildHostsDesc = prometheus.NewDesc("vmpool_build_hosts", "Hosts that start new VMs on a build of QEMU, kernel and agent.", []string{"build"}, nil)
	buildUsersDesc = prometheus.NewDesc("vmpool_build_users", "What depends on a build, by kind: running_pod, hibernated_pod or vmsnapshot.", []string{"build", "kind"}, nil)
	outdatedDesc   = prometheus.NewDesc("vmpool_pods_outdated",
		"Pods on an earlier build, by state: running, on another than their host's, or hibernated, on one that no host has for new VMs.", []string{"state"}, nil)
)

// buildCensus counts the builds in the ledger at each scrape.
type buildCensus struct{ ledger *ledger.Ledger }

func (buildCensus) Describe(out chan<- *prometheus.Desc) {
	out <- buildHostsDesc
	out <- buildUsersDesc
	out <- outdatedDesc
}

func (c buildCensus) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	var running, hibernated int
	for build, use := range c.ledger.Builds() {
		gauge(buildHostsDesc, use.Hosts, build)
		gauge(buildUsersDesc, use.Running, build, "running_pod")
		gauge(buildUsersDesc, use.Hibernated, build, "hibernated_pod")
		gauge(buildUsersDesc, use.VMSnapshots, build, "vmsnapshot")
		if running += use.Outdated; use.Hosts == 0 {
			hibernated += use.Hibernated
		}
	}
	gauge(outdatedDesc, running, "running")
	gauge(outdatedDesc, hibernated, "hibernated")
}
