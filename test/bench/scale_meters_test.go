//go:build e2e

package bench

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster"
)

// The controller's two replicas, among the programs in processorTimes.
const programLeader, programStandby = "leader", "standby"

// processorTimes is the CPU that each program has used.
type processorTimes map[string]time.Duration

func (t processorTimes) add(other processorTimes) processorTimes {
	sum := maps.Clone(other)
	for program, used := range t {
		sum[program] += used
	}
	return sum
}

func (t processorTimes) since(before processorTimes) processorTimes {
	grown := maps.Clone(t)
	for program := range grown {
		grown[program] -= before[program]
	}
	return grown
}

func (t processorTimes) String() string {
	var parts []string
	for _, program := range slices.Sorted(maps.Keys(t)) {
		if t[program] > 0 {
			parts = append(parts, fmt.Sprintf("%s %.2f s", program, t[program].Seconds()))
		}
	}
	return strings.Join(parts, ", ")
}

func (p *simulatedPool) processorTimes() processorTimes {
	machines, err := p.Machines(p.T.Context(), "")
	require.NoError(p.T, err)
	leader, times := p.leader().Name, processorTimes{"benchmark": p.processorTime("/proc/self")}
	for _, machine := range machines {
		for program, dir := range p.programsOn(machine.Name) {
			if program == "pool" {
				if program = programStandby; machine.Name == leader {
					program = programLeader
				}
			}
			times[program] += p.processorTime(dir)
		}
	}
	return times
}

// programsOn returns the directory in /proc of each program that a machine runs.
func (p *simulatedPool) programsOn(machine string) map[string]string {
	proc, err := p.Path(p.T.Context(), machine, "/proc")
	require.NoError(p.T, err)
	dirs := map[string]string{}
	for _, process := range p.Processes(machine) {
		dirs[filepath.Base(process.Args[0])] = filepath.Join(proc, process.PID)
	}
	return dirs
}

func (p *simulatedPool) processorTime(dir string) time.Duration {
	const tick, userField, systemField = 10 * time.Millisecond, 11, 12
	stat, err := os.ReadFile(filepath.Join(dir, "stat"))
	require.NoError(p.T, err)
	_, afterName, _ := strings.Cut(string(stat), ") ")
	fields := strings.Fields(afterName)
	return time.Duration(p.number(fields[userField])+p.number(fields[systemField])) * tick
}

// peakMemory returns the most bytes that a replica has had resident.
func (p *simulatedPool) peakMemory(replica devcluster.Controller) float64 {
	status, err := os.ReadFile(filepath.Join(p.programsOn(replica.Name)["pool"], "status"))
	require.NoError(p.T, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	return 1024 * p.number(strings.Fields(rest)[0])
}

func (p *simulatedPool) number(text string) float64 {
	value, err := strconv.ParseFloat(text, 64)
	require.NoError(p.T, err)
	return value
}

// series has the values of one metric, by its labels as they are printed.
type series map[string]float64

func (p *simulatedPool) parseSeries(page, metric string) series {
	values := series{}
	for line := range strings.Lines(page) {
		if rest, found := strings.CutPrefix(line, metric+"{"); found {
			labels, value, _ := strings.Cut(rest, "} ")
			values[","+labels] = p.number(strings.TrimSpace(value))
		}
	}
	return values
}

// sum adds up the values that have all the labels, which are given as name="value".
func (s series) sum(wanted ...string) (total float64) {
	for labels, value := range s {
		if !slices.ContainsFunc(wanted, func(label string) bool { return !strings.Contains(labels, ","+label) }) {
			total += value
		}
	}
	return total
}

// apiRequests is the API server's own count, which includes those that it refused.
type apiRequests struct{ series }

func (p *simulatedPool) apiMetrics() apiRequests {
	page, err := p.Kube.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(p.T.Context())
	require.NoError(p.T, err)
	return apiRequests{p.parseSeries(string(page), "apiserver_request_total")}
}

func (r apiRequests) count(resource string, verbs ...string) (total float64) {
	for _, verb := range verbs {
		total += r.sum(fmt.Sprintf("resource=%q", resource), fmt.Sprintf("verb=%q", verb))
	}
	return total
}

func (r apiRequests) changesOf(resource string) float64 {
	return r.count(resource, "PUT", "PATCH", "APPLY")
}

func (r apiRequests) writesOf(resource string) float64 {
	return r.changesOf(resource) + r.count(resource, "POST")
}

// podOrders counts the leader's calls of EnsurePod in this term: all, and those with a result.
func (p *simulatedPool) podOrders() (all, accepted, unanswered float64) {
	page, err := p.Get(p.T.Context(), devcluster.ControlPlane, "http://"+p.leader().Address.String()+":9810/metrics")
	require.NoError(p.T, err)
	const call = `call="EnsurePod"`
	orders := p.parseSeries(page, "vmpool_host_order_duration_seconds_count")
	return orders.sum(call), orders.sum(call, `result="ok"`), orders.sum(call, `result="unknown"`)
}

func (p *simulatedPool) refusedShare() float64 {
	all, accepted, unanswered := p.podOrders()
	refused := all - accepted - unanswered
	return refused / (refused + float64(p.podsPlaced))
}
