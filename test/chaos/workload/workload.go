// Package workload is what the chaos test asks of a pool, as a user would, through the API.
package workload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
)

// The most that there are of each at a time. With a last fork of each snapshot they fit the pool,
// and with two hosts out they do not.
const (
	members       = 3
	mostServers   = 4
	mostForks     = 2
	mostJobs      = 2
	mostAsleep    = 2
	mostSnapshots = 2
)

const (
	callLimit = 5 * time.Second
	// keepEnded leaves a pod that has ended the time to run again.
	keepEnded    = 30 * time.Second
	longestDrain = 20 * time.Second
)

// A Workload gives orders by what the history shows of the pool. One goroutine at a time may use it.
type Workload struct {
	Cluster   *devcluster.Cluster
	Namespace string
	Snapshots vmsnapshots.Namespaced
	Log       *history.Log

	serviceIP string
	made      int
}

// Start creates the Service, the StatefulSet and two servers, and returns how many pods that makes.
func (w *Workload) Start(ctx context.Context) (pods int, err error) {
	if err := w.pushImage(ctx); err != nil {
		return 0, err
	}
	created, err := w.Cluster.Kube.CoreV1().Services(w.Namespace).Create(ctx, service(), metav1.CreateOptions{})
	if err != nil {
		return 0, err
	}
	w.serviceIP = created.Spec.ClusterIP
	_, err = w.Cluster.Kube.AppsV1().StatefulSets(w.Namespace).Create(ctx, w.statefulSet(), metav1.CreateOptions{})
	return members + 2, errors.Join(err, w.create(ctx, history.Create, history.Server), w.create(ctx, history.Create, history.Server))
}

// Run gives the orders at their times, counted from now, until ctx ends. An order that fails, as in an
// outage, or that finds nothing to act on, is not repeated.
func (w *Workload) Run(ctx context.Context, orders []schedule.Order) {
	start := w.Log.Now()
	for _, order := range orders {
		if ctxtime.Sleep(ctx, start+order.At-w.Log.Now()); ctx.Err() != nil {
			return
		}
		// An order is never cut short, or it might take effect after the run has moved on.
		call, cancel := context.WithTimeout(context.WithoutCancel(ctx), callLimit)
		if w.Log.Now()-start-order.At < callLimit {
			_ = w.tidy(call, longestDrain)
			_ = w.give(call, order)
		}
		cancel()
	}
}

func (w *Workload) nextName(kind string) string {
	w.made++
	return fmt.Sprintf("%s-%d", kind, w.made)
}

// tidy deletes what has ended, and calls off the drains that are done or older than a limit.
func (w *Workload) tidy(ctx context.Context, drainLimit time.Duration) (err error) {
	h, now := w.Log.History(), w.Log.Now()
	for _, pod := range h.PodsNow() {
		// Such a fork would wait for ever.
		stranded := pod.Origin != "" && pod.Host == "" && pod.Phase == "Pending" &&
			!slices.ContainsFunc(h.SnapshotsNow(), func(s history.Snapshot) bool { return s.Name == pod.Origin && s.Reason != "Lost" })
		if !pod.Deleting && (stranded || pod.Ended() && now-pod.At > keepEnded) {
			err = errors.Join(err, w.delete(ctx, pod))
		}
	}
	for _, host := range h.HostsNow() {
		recent := slices.ContainsFunc(h.Orders, func(o history.Order) bool { return o.Action == history.Drain && now-o.At < drainLimit })
		if host.Draining && (host.Drained || !recent) {
			err = errors.Join(err, w.drain(ctx, host, false))
		}
	}
	return err
}

// Rest asks for what lets the pool come to rest: no drain, and every pod awake. It also forks each
// snapshot once, which shows that it is whole. It can be repeated, and reports whether nothing was left to ask.
func (w *Workload) Rest(ctx context.Context) (done bool, err error) {
	h := w.Log.History()
	err = w.tidy(ctx, 0)
	for _, pod := range filter(h.PodsNow(), func(p history.Pod) bool { return p.WantsSleep && present(p) }) {
		err = errors.Join(err, w.hibernate(ctx, pod, false))
	}
	for _, snapshot := range h.SnapshotsNow() {
		if snapshot.Ready && !slices.ContainsFunc(h.Pods, func(p history.Pod) bool { return p.Name == lastFork(snapshot) }) {
			err = errors.Join(err, w.fork(ctx, lastFork(snapshot), snapshot))
		}
	}
	return len(w.Log.History().Orders) == len(h.Orders), err
}

func lastFork(snapshot history.Snapshot) string { return "fork-of-" + snapshot.Name }

// Clear deletes every pod and snapshot.
func (w *Workload) Clear(ctx context.Context) (err error) {
	h := w.Log.History()
	for _, pod := range h.PodsNow() {
		if pod.Role == history.Member {
			// Kubernetes deletes these with their set.
			w.note(history.Delete, pod.Name, pod.UID)
		} else {
			err = errors.Join(err, w.delete(ctx, pod))
		}
	}
	for _, snapshot := range h.SnapshotsNow() {
		err = errors.Join(err, w.deleteSnapshot(ctx, snapshot))
	}
	return errors.Join(err, w.Cluster.Kube.AppsV1().StatefulSets(w.Namespace).Delete(ctx, string(history.Member), metav1.DeleteOptions{}))
}

func filter[T any](all []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !keep(item) })
}

// present reports whether a pod takes room, or will.
func present(pod history.Pod) bool { return !pod.Ended() && !pod.Deleting }
