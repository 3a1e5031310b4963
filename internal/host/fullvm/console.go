package fullvm

import (
	"context"
	"slices"
	"sync"
	"time"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/guest/spool"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

const (
	// quiet is how long a line without an end, such as a prompt, waits before it is logged.
	quiet = 250 * time.Millisecond
	// watcherBacklog is how many pieces an attachment may be behind. It misses the rest.
	watcherBacklog = 4096
)

// console makes a VM's serial output the log of its present run, and shows it to attachments.
type console struct {
	dir string
	// known is closed once it is known which run, if any, the output belongs to.
	known    chan struct{}
	setKnown func()

	mu sync.Mutex
	// logs has the newest last. Only that can be open.
	logs     []*runLog
	open     bool
	heard    time.Time
	watchers map[chan []byte]struct{}
}

// runLog is what this hostd has heard of one run.
type runLog struct {
	container string
	number    uint32
	spool     *spool.Spool
	lines     *spool.Writer
	flush     *time.Timer
	// base is how much of the log there was before, which the first reader says.
	base *uint64
}

func newConsole(dir string) *console {
	c := &console{dir: dir, known: make(chan struct{}), watchers: map[chan []byte]struct{}{}}
	c.setKnown = sync.OnceFunc(func() { close(c.known) })
	c.add()
	return c
}

func (c *console) add() {
	log := &runLog{spool: spool.New(c.dir)}
	log.lines = log.spool.Writer("stdout")
	log.flush = time.AfterFunc(quiet, log.lines.Flush)
	if c.logs, c.open = append(c.logs, log), true; len(c.logs) > podlog.KeptRuns {
		c.logs[0].spool.Discard()
		c.logs = slices.Delete(c.logs, 0, 1)
	}
}

func (c *console) newest() *runLog { return c.logs[len(c.logs)-1] }

// resume gives a run that was going on all that has been heard so far.
func (c *console) resume(container string, number uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.newest().container, c.newest().number = container, number
	c.setKnown()
}

// begin comes after end.
func (c *console) begin(container string, number uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A start that failed has left an empty log of this number.
	c.logs = slices.DeleteFunc(c.logs, func(log *runLog) bool { return log.container == container && log.number == number })
	c.add()
	c.newest().container, c.newest().number = container, number
}

// end closes the present log, and ends the attachments.
func (c *console) end() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if log := c.newest(); c.open {
		log.flush.Stop()
		log.lines.Flush()
		log.spool.Close()
	}
	c.open = false
	for watcher := range c.watchers {
		close(watcher)
	}
	clear(c.watchers)
	c.setKnown()
}

func (c *console) discard() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open = false
	for _, log := range c.logs {
		log.flush.Stop()
		log.spool.Discard()
	}
}

func (c *console) write(output []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.open {
		return
	}
	c.heard = time.Now()
	_, _ = c.newest().lines.Write(output)
	c.newest().flush.Reset(quiet)
	for watcher := range c.watchers {
		select {
		case watcher <- slices.Clone(output):
		default:
		}
	}
}

// settle returns once the last words of a guest that is off have come through.
func (c *console) settle(ctx context.Context) {
	for ctxtime.Sleep(ctx, quiet) {
		c.mu.Lock()
		heard := c.heard
		c.mu.Unlock()
		if time.Since(heard) >= quiet {
			return
		}
	}
}

// watch returns the output from now until the run ends or stop is called, or nil if the VM is off.
func (c *console) watch() (output <-chan []byte, stop func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.open {
		return nil, nil
	}
	watcher := make(chan []byte, watcherBacklog)
	c.watchers[watcher] = struct{}{}
	return watcher, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.watchers, watcher)
	}
}

func (c *console) ends() (ends []*guestv1.LogEnd) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, log := range c.logs {
		if log.base != nil {
			log.lines.Flush()
			ends = append(ends, &guestv1.LogEnd{Container: log.container, Run: log.number, Offset: *log.base + log.spool.End()})
		}
	}
	return ends
}

// follow returns nil at the end of a run's log, and at once for a run that this hostd has not seen.
func (c *console) follow(ctx context.Context, request *guestv1.ReadLog, send func(*guestv1.LogChunk) error) error {
	select {
	case <-c.known:
	case <-ctx.Done():
		return ctx.Err()
	}
	c.mu.Lock()
	i := slices.IndexFunc(c.logs, func(log *runLog) bool { return log.container == request.Container && log.number == request.Run })
	if i < 0 {
		c.mu.Unlock()
		return nil
	}
	log := c.logs[i]
	if log.base == nil {
		log.base = new(request.Offset)
	}
	base := *log.base
	c.mu.Unlock()
	return log.spool.Follow(ctx, request.Offset-min(base, request.Offset), func(offset uint64, lines []byte) error {
		return send(&guestv1.LogChunk{Offset: base + offset, Lines: lines})
	})
}
