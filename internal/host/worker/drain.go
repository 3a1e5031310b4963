package worker

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

// minChunkCost is what the smallest chunk takes of the pod's log rate, since each costs a write.
const minChunkCost = 512

// drains copies the logs of a VM's runs to the host, each in a goroutine of its own.
type drains struct {
	ctx     context.Context
	worker  *Worker
	link    *link
	active  map[podlog.Run]*drain
	running sync.WaitGroup
	// complaints keeps one guest from filling hostd's own log.
	complaints rate.Sometimes
}

type drain struct {
	cancel context.CancelFunc
	done   chan struct{}
}

func newDrains(ctx context.Context, w *Worker, link *link) *drains {
	return &drains{ctx: ctx, worker: w, link: link, active: map[podlog.Run]*drain{}, complaints: rate.Sometimes{Interval: 10 * time.Second}}
}

// follow makes these the runs whose logs are copied and kept. It reports whether the logs of
// those that have ended are whole.
func (d *drains) follow(runs []keptRun) (drained bool) {
	for run, old := range d.active {
		if !slices.ContainsFunc(runs, func(kept keptRun) bool { return kept.Run == run }) {
			old.cancel()
			delete(d.active, run)
		}
	}
	drained = true
	for _, run := range runs {
		if d.active[run.Run] == nil {
			d.active[run.Run] = d.start(run.Run)
		}
		select {
		case <-d.active[run.Run].done:
		default:
			drained = drained && !run.ended
		}
	}
	return drained
}

func (d *drains) wait() { d.running.Wait() }

func (d *drains) start(run podlog.Run) *drain {
	if err := d.worker.logs.Prune(run); err != nil {
		d.worker.logger.Error("cannot delete old logs", "error", err)
	}
	log := d.worker.logs.Log(run)
	ctx, cancel := context.WithCancel(d.ctx)
	started := &drain{cancel: cancel, done: make(chan struct{})}
	d.running.Go(func() {
		d.copy(ctx, run, log)
		close(started.done)
		d.worker.wake.raise()
	})
	return started
}

// copy returns once the log is complete or ctx ends.
func (d *drains) copy(ctx context.Context, run podlog.Run, log *podlog.Log) {
	delay := backoff{first: 100 * time.Millisecond, limit: 10 * time.Second}
	for {
		err := d.copyOnce(ctx, run, log)
		refusal, refused := errors.AsType[*guestlink.Error](err)
		switch {
		case errors.Is(err, podlog.ErrMalformed):
			if d.worker.eventLimit.Allow() {
				d.worker.warn("LogsIncomplete", run.Container, "The guest sent a malformed log, and the rest of it is ignored")
			}
			fallthrough
		case err == nil, errors.Is(err, podlog.ErrEnded), refused && refusal.Code == guestv1.Error_CODE_NOT_FOUND:
			log.End()
			return
		}
		if sleep(ctx, delay.next()) != nil {
			return
		}
		d.complaints.Do(func() {
			d.worker.logger.Warn("resuming a log", "container", run.Container, "run", run.Number, "error", clip.Text(err.Error(), maxEventBytes))
		})
	}
}

func (d *drains) copyOnce(ctx context.Context, run podlog.Run, log *podlog.Log) error {
	// Each new run would otherwise bring a chunk that the rate has not allowed.
	if err := d.worker.logLimit.WaitN(ctx, minChunkCost); err != nil {
		return err
	}
	offset, err := log.Offset()
	if err != nil {
		return err
	}
	guest, err := d.link.await(ctx)
	if err != nil {
		return err
	}
	w := d.worker
	return guest.ReadLog(ctx, &guestv1.ReadLog{Container: run.Container, Run: run.Number, Offset: offset}, func(chunk *guestv1.LogChunk) error {
		missing, err := log.Append(chunk.Offset, chunk.Lines)
		if err != nil {
			return err
		}
		w.env.Metrics.logBytes.Add(float64(len(chunk.Lines)))
		cost := max(len(chunk.Lines), minChunkCost)
		if missing > 0 {
			// A gap costs a flush to disk.
			cost = podlog.MaxChunkBytes
			w.env.Metrics.missingLogBytes.Add(float64(missing))
			if w.eventLimit.Allow() {
				w.warn("LogsIncomplete", run.Container, "The guest dropped %d bytes of the log that the host had not read in time", missing)
			}
		}
		if err := w.logs.Grew(len(chunk.Lines)); err != nil {
			d.complaints.Do(func() { w.logger.Error("cannot delete old logs", "error", err) })
		}
		// Unlike WaitN, this gives nothing back when the guest ends the run.
		if delay := w.logLimit.ReserveN(time.Now(), cost).Delay(); delay > 0 {
			return sleep(ctx, delay)
		}
		return nil
	})
}
