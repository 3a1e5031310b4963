package server

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	vkapi "github.com/virtual-kubelet/virtual-kubelet/node/api"
	"google.golang.org/protobuf/encoding/prototext"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// scraper returns a function that reads the summary at a given second, from hosts' answers in text.
func scraper(t *testing.T) (*usageReader, func(second int64, hosts map[string]string) *stats.Summary) {
	backend := newBackend()
	reader := newUsageReader(backend, "vmpool-a")
	return reader, func(second int64, hosts map[string]string) *stats.Summary {
		reader.now = func() time.Time { return time.Unix(second, 0) }
		backend.usage = map[string]*hostv1.ReadUsageResponse{}
		for name, text := range hosts {
			backend.usage[name] = &hostv1.ReadUsageResponse{}
			require.NoError(t, prototext.Unmarshal([]byte(text), backend.usage[name]))
		}
		return reader.summary(t.Context())
	}
}

func TestTheNodesCPUTimeNeitherFallsNorJumps(t *testing.T) {
	_, scrape := scraper(t)
	cpu := func(nanoseconds int) string { return fmt.Sprintf("vms {cpu_nanoseconds: %d}", nanoseconds) }
	for i, step := range []struct {
		why   string
		hosts map[string]string
		total uint64
	}{
		{"the start", map[string]string{"a": cpu(100), "b": cpu(50)}, 150},
		{"b is silent", map[string]string{"a": cpu(110)}, 160},
		{"b is back, c is new", map[string]string{"a": cpu(110), "b": cpu(55), "c": cpu(9000)}, 165},
		{"a has restarted", map[string]string{"a": cpu(0), "c": cpu(9001)}, 166},
		{"a counts again", map[string]string{"a": cpu(4)}, 170},
	} {
		assert.Equal(t, step.total, *scrape(int64(1000+10*i), step.hosts).Node.CPU.UsageCoreNanoSeconds, step.why)
	}
}

func TestPodFiguresAndResourceMetrics(t *testing.T) {
	reader, scrape := scraper(t)
	answer := func(guestSecond, cpuSeconds int) map[string]string {
		return map[string]string{"a": fmt.Sprintf(`vms {cpu_nanoseconds: 9000000000 working_set_bytes: 900}
			pods {key: "not ours" value {}}
			pods {key: "uid-1" value {time {seconds: %d} total {cpu_nanoseconds: 8000000000 working_set_bytes: 800} received_bytes: 5
				containers {name: "main" started_at {seconds: 990} compute {cpu_nanoseconds: %d000000000 working_set_bytes: 700}}
				containers {name: "main"} containers {name: "invented"}}}`, guestSecond, cpuSeconds)}
	}
	summary := scrape(1000, answer(1000, 5))
	require.Len(t, summary.Pods, 1)
	require.Len(t, summary.Pods[0].Containers, 1)
	assert.EqualValues(t, 5e8, *summary.Pods[0].Containers[0].CPU.UsageNanoCores, "half a core since the start")
	assert.EqualValues(t, 5, *summary.Pods[0].Network.RxBytes)

	summary = scrape(1010, answer(5, 6))
	assert.EqualValues(t, 1e8, *summary.Pods[0].Containers[0].CPU.UsageNanoCores, "a tenth since, whatever the guest's clock says")

	response := httptest.NewRecorder()
	vkapi.HandlePodMetricsResource(reader.metrics)(response, httptest.NewRequest(http.MethodGet, "/", nil))
	for _, line := range []string{
		`container_cpu_usage_seconds_total{container="main",namespace="shop",pod="web"} 6 1010000`,
		`container_memory_working_set_bytes{container="main",namespace="shop",pod="web"} 700 1010000`,
		`container_start_time_seconds{container="main",namespace="shop",pod="web"} 990`,
		`pod_cpu_usage_seconds_total{namespace="shop",pod="web"} 8 1010000`,
		`node_cpu_usage_seconds_total 9 1010000`,
		`node_memory_working_set_bytes 900 1010000`,
	} {
		assert.Contains(t, response.Body.String(), "\n"+line+"\n")
	}
}
