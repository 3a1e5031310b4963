// Package observe records what a dev cluster does, from outside the product: the frames that leave
// each VM, the processes and files of each host, the API's objects, and its audit log.
package observe

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/test/chaos/history"
)

const sampleEvery = 300 * time.Millisecond

// An Observer records the cluster's first pool, and the pods and snapshots of one namespace.
type Observer struct {
	Cluster   *devcluster.Cluster
	Namespace string
	Snapshots vmsnapshots.Namespaced
	Log       *history.Log

	lastVM atomic.Int64
}

// Run records until ctx ends.
func (o *Observer) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, record := range []func(context.Context){o.watchPods, o.watchHosts, o.watchSnapshots, o.watchLease, o.watchClock} {
		running.Go(func() { record(ctx) })
	}
	var followed sync.Map
	for ; ctx.Err() == nil; ctxtime.Sleep(ctx, sampleEvery) {
		hosts, _ := o.Cluster.Machines(ctx, devcluster.RoleHost) // The next round asks again.
		for _, host := range hosts {
			if !host.On {
				continue
			}
			if _, already := followed.LoadOrStore(host.Name, true); !already {
				running.Go(func() {
					defer followed.Delete(host.Name)
					o.followHost(ctx, host.Name)
				})
			}
		}
	}
}

// watchClock records the times in which the recorder did not run, since then nothing else did.
func (o *Observer) watchClock(ctx context.Context) {
	const stalled = 3 * time.Second
	for ctx.Err() == nil {
		before := o.Log.Now()
		ctxtime.Sleep(ctx, sampleEvery)
		if now := o.Log.Now(); now-before > stalled {
			stall := o.Log.NewFault(history.Stall)
			stall.From, stall.Began, stall.Healing, stall.To = before, before, now, now
			o.Log.Add(history.Entry{Fault: &stall})
		}
	}
}
