package volumes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

const (
	firstPause, lastPause = 50 * time.Millisecond, 5 * time.Second
	// A copy that has failed is followed by another after firstCopyPause, and then after twice as long each time.
	firstCopyPause, lastCopyPause = time.Second, 5 * time.Minute
	// watchLag is how long the outcome of an order may take to show in the host's reports.
	watchLag = 5 * time.Second
)

var errInUse = errors.New("a pod still has the volume")

// try is an order that has been given. It needs the controller's lock.
type try struct {
	// cancel is nil unless it is under way.
	cancel    context.CancelFunc
	failures  int
	succeeded bool
	notBefore time.Time
}

// give starts the orders that are not under way or resting, and ends those that are no longer due.
func (c *Controller) give(term context.Context, id string, due []order) {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.memoOf(id)
	maps.DeleteFunc(m.tries, func(o order, t *try) bool {
		if !slices.Contains(due, o) && t.cancel != nil {
			t.cancel()
		}
		return !slices.Contains(due, o)
	})
	for _, o := range due {
		if m.tries[o] == nil {
			m.tries[o] = &try{}
		}
		t := m.tries[o]
		switch wait := time.Until(t.notBefore); {
		case t.cancel != nil:
		case wait > 0:
			c.queue.AddAfter(id, wait)
		case o.kind == copyOrder && t.succeeded:
			c.copyFailed(id, m, o, errors.New("the host does not report the copy whole"))
		default:
			ctx, cancel := context.WithCancel(term)
			t.cancel = cancel
			c.running.Go(func() {
				defer cancel()
				c.finish(ctx, id, o, t, c.carryOut(ctx, id, o))
			})
		}
	}
}

func (c *Controller) carryOut(ctx context.Context, id string, o order) error {
	switch o.kind {
	case closeOrder:
		return c.closeUse(ctx, id, o)
	case copyOrder:
		return c.makeCopy(ctx, id, o)
	}
	return c.Orders.DropVolume(ctx, o.host, &hostv1.DropVolumeRequest{Id: id, Serial: o.serial})
}

func (c *Controller) finish(ctx context.Context, id string, o order, t *try, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.queue.Add(id)
	t.cancel, t.succeeded, t.notBefore = nil, err == nil, time.Now().Add(watchLag)
	m := c.memoOf(id)
	switch {
	case err == nil:
		c.metrics.orders.WithLabelValues(string(o.kind), "ok").Inc()
		return
	case ctx.Err() != nil:
		c.metrics.orders.WithLabelValues(string(o.kind), "cancelled").Inc()
		return
	case o.kind == copyOrder:
		c.copyFailed(id, m, o, err)
	// The first tries often come a moment before the pod has left its host.
	case t.failures >= 8:
		c.Logger.Warn("A host has not carried out an order about a volume", "volume", id, "order", o.kind, "host", o.host, "err", err)
	}
	c.metrics.orders.WithLabelValues(string(o.kind), "error").Inc()
	t.notBefore, t.failures = time.Now().Add(min(firstPause<<min(t.failures, 16), lastPause)), t.failures+1
}

// copyFailed needs the lock. The next copy has another ID, since this one may yet turn up.
func (c *Controller) copyFailed(id string, m *memo, o order, why error) {
	defer c.queue.Add(id)
	m.failedCopy, m.copyAfter = o.copy, time.Now().Add(min(firstCopyPause<<min(m.copyFailures, 16), lastCopyPause))
	m.copyFailures++
	// One that a new pod or a pod's end has cut short is no news.
	if volume := c.Cache.volume(id); volume != nil && m.copyFailures > 1 {
		m.copyFailure = fmt.Sprintf("%.400s", why)
		c.Recorder.Eventf(volume, corev1.EventTypeWarning, "VolumeCopyFailed", "Host %s could not copy the volume, and will try again: %s", o.host, m.copyFailure)
	}
}

func (c *Controller) closeUse(ctx context.Context, id string, o order) error {
	reply, err := c.Orders.CloseVolume(ctx, o.host, &hostv1.CloseVolumeRequest{Id: id, Serial: o.serial})
	if err != nil {
		return err
	}
	if reply.GetInUse() {
		return errInUse
	}
	volume := c.latest(id)
	if volume == nil {
		return nil
	}
	record, err := RecordOf(volume)
	if err != nil {
		return err
	}
	return c.apply(ctx, volume, change{Record: record.closed(o.serial, reply.GetStore(), reply.GetSerial(), time.Now().UTC().Truncate(time.Second))})
}

func (c *Controller) makeCopy(ctx context.Context, id string, o order) error {
	volume := c.latest(id)
	if volume == nil {
		return nil
	}
	record, err := RecordOf(volume)
	if err != nil || record.Next == nil || record.Next.ID != o.copy {
		return err
	}
	request := &hostv1.CopyVolumeRequest{Id: id, Serial: o.serial, Closed: record.Next.Whole, Suspension: record.Next.Sleeps, Name: copyName(volume, o.copy)}
	if record.Copy != nil {
		request.Previous = record.Copy.Manifest
	}
	return c.Orders.CopyVolume(ctx, o.host, request)
}
