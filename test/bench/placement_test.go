//go:build e2e

package bench

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/addresses"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/scheduler"
)

// TestOnePlacement times the leader's choice of a host and an address, as the pool gets its last pod a host.
func TestOnePlacement(t *testing.T) {
	books := ledgerOfHosts(t, *scaleHosts)
	times := make([]time.Duration, *scalePods)
	for i := range times {
		uid := fmt.Sprintf("%036d", i)
		request := scheduler.Request{
			Resources: scheduler.Resources{MilliCPU: 250, MemoryBytes: 256 << 20, DiskBytes: 1 << 30, Pods: 1},
			Images:    []string{devcluster.BusyboxImage},
			Pod:       &scheduler.Pod{UID: uid, Namespace: "default", Labels: map[string]string{"app": "web"}},
		}
		began := time.Now()
		_, err := books.Reserve(types.UID(uid), request)
		times[i] = time.Since(began)
		require.NoError(t, err)
	}
	name := fmt.Sprintf("one placement among %d hosts with %d pods", *scaleHosts, *scalePods)
	report(t, figure{name: name, unit: microseconds, ours: timings(times[max(len(times)-*scaleHosts, 0):]), atMost: 50})
}

func ledgerOfHosts(t *testing.T, count int) *ledger.Ledger {
	span, err := addresses.NewRange(netip.MustParsePrefix("10.208.0.0/14"), 24)
	require.NoError(t, err)
	books := ledger.New(ledger.Config{Range: span, Policy: scheduler.Spread, Now: time.Now})
	for i := range count {
		name := fmt.Sprint("host-", i)
		books.SetHosts(map[string]ledger.HostSpec{name: {}})
		session := books.Begin(name)
		session.Observe(&hostv1.WatchResponse{
			Info:              &hostv1.HostInfo{Name: name, CachedImages: []string{devcluster.BusyboxImage}},
			Capacity:          &hostv1.Capacity{Offered: &podv1.Resources{MilliCpu: 64_000, MemoryBytes: 256 << 30, DiskBytes: 1 << 40, Pods: 250}},
			InventoryComplete: true,
		})
		session.Routed(nil)
	}
	return books
}
