//go:build chaos

package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/test/chaos/check"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/inject"
	"github.com/vmpool/vmpool/test/chaos/observe"
	"github.com/vmpool/vmpool/test/chaos/schedule"
	"github.com/vmpool/vmpool/test/chaos/workload"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	// With five hosts each has four witnesses, and two can be silent.
	hosts = 5
	// offeredMiB is room for three of the workload's VMs.
	offeredMiB = 1100
	// patience is how long the pool has to reach each stage.
	patience = 3 * time.Minute
)

type runner struct {
	t        *testing.T
	log      *history.Log
	observer *observe.Observer
	workload *workload.Workload
}

func run(t *testing.T, seed uint64, p plan) {
	dir := *results
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(harness.Checkout(), dir)
	}
	dir = filepath.Join(dir, fmt.Sprintf("%s-%d", time.Now().Format("20060102-150405"), seed))
	require.NoError(t, os.MkdirAll(dir, 0o755))
	file, err := os.Create(filepath.Join(dir, "history.jsonl"))
	require.NoError(t, err)
	defer file.Close()
	log := history.NewLog(file, history.Settings{
		Seed: seed, Start: time.Now(), HostLease: schedule.HostLease, LeaderLease: schedule.LeaderLease,
		OfferedMiB: offeredMiB, Slack: p.slack, Least: p.least,
	})

	e := harness.Private(t, fmt.Sprint("--hosts=", hosts), fmt.Sprintf("--host-memory=%dMi", offeredMiB), "--host-disk=8Gi", "--audit-log",
		// So that collection meets saves and fetches, and the end need not wait for it.
		"--hostd-arg=--snapshot-collect-interval=4s",
		fmt.Sprint("--node-grace-period=", schedule.NodeGracePeriod),
		fmt.Sprint("--controller-arg=--lease-duration=", schedule.LeaderLease), fmt.Sprint("--controller-arg=--host-lease-duration=", schedule.HostLease))
	t.Logf("the cluster is in %s, and the history goes to %s", e.Dir, dir)
	snapshots, err := vmsnapshots.NewClient(e.REST)
	require.NoError(t, err)
	r := &runner{
		t: t, log: log,
		observer: &observe.Observer{Cluster: e.Cluster, Namespace: e.Namespace, Snapshots: snapshots.In(e.Namespace), Log: log},
		workload: &workload.Workload{Cluster: e.Cluster, Namespace: e.Namespace, Snapshots: snapshots.In(e.Namespace), Log: log},
	}
	stopObserving := background(t.Context(), r.observer.Run)
	// What was recorded is checked even if the run is cut short.
	defer func() {
		stopObserving()
		assert.NoError(t, r.observer.RecordWrites(t.Context()))
		assert.NoError(t, log.Err(), "the history is incomplete")
		r.judge(dir)
		if t.Failed() {
			keepLogs(e, dir)
		}
	}()

	r.reach(history.Fresh, func() bool { return len(log.History().HostsNow()) == hosts })
	pods, err := r.workload.Start(t.Context())
	require.NoError(t, err)
	require.True(t, r.await("the first pods run", func() bool {
		return len(history.Latest(log.History().Beats, func(b history.Beat) string { return b.Pod })) == pods
	}))

	stopOrdering := background(t.Context(), func(ctx context.Context) {
		r.workload.Run(ctx, schedule.Orders(seed, p.length+3*patience, p.orderEvery))
	})
	defer stopOrdering()
	injector := &inject.Injector{Cluster: e.Cluster, Log: log, Report: func(fault history.Fault) { t.Log(fault) }}
	require.NoError(t, injector.Run(t.Context(), schedule.Faults(seed, p.deck, p.length, p.faultEvery), p.length+2*p.faultEvery))
	// Faults can foil every order of a kind, most of all in a short run.
	r.await("the workload has done enough", func() bool {
		return !slices.ContainsFunc(check.Shortfall(log.History()), func(v check.Violation) bool {
			return !strings.HasPrefix(v.Text, string(history.FeatFault))
		})
	})
	stopOrdering()

	settled := r.reach(history.Settled, func() bool {
		done, err := r.workload.Rest(t.Context())
		return done && err == nil
	})
	// A census that looks in the wrong place would never find a leak.
	for _, kind := range []string{"addresses", "cgroups", "disks", "logs", "pod records", "routes", "taps"} {
		assert.True(t, slices.ContainsFunc(settled.Machines, func(m history.Machine) bool { return len(m.Holds[kind]) > 0 }), "the census finds no %s while pods run", kind)
	}
	require.NoError(t, r.workload.Clear(t.Context()))
	r.reach(history.Emptied, func() bool { return true })
}

// background runs f until stop is called, which waits for it.
func background(ctx context.Context, f func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { f(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

func (r *runner) await(what string, holds func() bool) bool {
	for deadline := r.log.Now() + patience; !holds(); ctxtime.Sleep(r.t.Context(), time.Second) {
		if r.log.Now() > deadline {
			r.t.Logf("%s: still not true: %s", history.Stamp(r.log.Now()), what)
			return false
		}
	}
	r.t.Logf("%s: %s", history.Stamp(r.log.Now()), what)
	return true
}

// reach records the first census at which the pool is at rest, or else the last, for the checkers to refuse.
func (r *runner) reach(stage history.Stage, prepared func() bool) (census history.Census) {
	r.await("the pool is "+string(stage), func() bool {
		ready := prepared()
		var err error
		census, err = r.observer.Census(r.t.Context(), stage)
		require.NoError(r.t, err)
		return ready && len(check.AtRest(r.log.History(), census)) == 0
	})
	r.log.Add(history.Entry{Census: &census})
	return census
}

// judge goes by the file, as a later check of it would.
func (r *runner) judge(dir string) {
	file, err := os.Open(filepath.Join(dir, "history.jsonl"))
	require.NoError(r.t, err)
	defer file.Close()
	recorded, err := history.Read(file)
	require.NoError(r.t, err)
	report, sound := check.Report(recorded)
	assert.NoError(r.t, os.WriteFile(filepath.Join(dir, "report.txt"), []byte(report), 0o644))
	if sound {
		r.t.Logf("%sThe history is in %s.", report, dir)
	} else {
		r.t.Errorf("%s\nThe history and the logs are in %s.", report, dir)
	}
}

func keepLogs(e *harness.Env, dir string) {
	assert.NoError(e.T, os.CopyFS(filepath.Join(dir, "logs"), os.DirFS(e.Dir.Logs())))
	objects := e.TryKubectl("get", "pods,vmsnapshots,vmhosts,nodes,events", "--all-namespaces", "--output=yaml", "--request-timeout=20s")
	assert.NoError(e.T, os.WriteFile(filepath.Join(dir, "objects.yaml"), []byte(objects.Stdout+objects.Stderr), 0o644))
	for _, host := range e.Hosts(harness.DefaultPool, 0) {
		// A host that is off has no path.
		if path, err := e.Path(e.T.Context(), host, devcluster.HostStateDir+"/keeper/log"); err == nil {
			content, _ := os.ReadFile(path)
			assert.NoError(e.T, os.WriteFile(filepath.Join(dir, "logs", host+".keeper.log"), content, 0o644))
		}
	}
}
