package qemu

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// templateRetry is how long VMs of a size boot cold after their template has failed.
const templateRetry = time.Minute

// fetchDeadline is how long a template is waited for before one is built.
const fetchDeadline = 2 * time.Minute

// fetcher is Spec.FetchTemplate.
type fetcher = func(context.Context, *snapshot.Lease) (snapshot.Digest, error)

var errUnclonable = errors.New("the template could not be cloned a moment ago")

// templates has one template for each shape, found on disk, fetched or built when it is first asked for.
type templates struct {
	launcher *Launcher
	// builds bounds how many VMs that nobody is charged for run at once.
	builds chan struct{}
	// verified has the digests of the templates that this process has written or checked.
	verified sync.Map

	mu      sync.Mutex
	closed  bool
	entries map[shape]*templateEntry
}

type templateEntry struct {
	ready chan struct{}
	// The rest is guarded by templates.mu, and unset until ready is closed.
	template *template
	err      error
	failedAt time.Time
}

func newTemplates(l *Launcher) *templates {
	return &templates{launcher: l, builds: make(chan struct{}, max(1, min(runtime.NumCPU()/2, 4))), entries: map[shape]*templateEntry{}}
}

func (ts *templates) close() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.closed = true
}

// get waits for a shape's template. A caller that gives up does not stop the build.
func (ts *templates) get(ctx context.Context, s shape, fetch fetcher) (*template, error) {
	ts.mu.Lock()
	if ts.closed {
		ts.mu.Unlock()
		return nil, errors.New("the launcher is closed")
	}
	entry := ts.entries[s]
	// Touching the directory, under the lock, keeps the collector off it.
	if entry == nil || entry.err != nil && time.Since(entry.failedAt) > templateRetry || entry.template != nil && touch(entry.template.dir) != nil {
		// Fetching would only bring the same one again.
		if entry != nil && errors.Is(entry.err, errUnclonable) {
			fetch = nil
		}
		entry = &templateEntry{ready: make(chan struct{})}
		ts.entries[s] = entry
		ts.launcher.workers.Go(func() { ts.fill(entry, s, fetch) })
	}
	ts.mu.Unlock()
	select {
	case <-entry.ready:
	case <-ctx.Done():
		return nil, fmt.Errorf("wait for a template: %w", context.Cause(ctx))
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return entry.template, entry.err
}

func (ts *templates) fill(entry *templateEntry, s shape, fetch fetcher) {
	t, err := ts.obtain(ts.launcher.background, s, fetch)
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if entry.template = t; err != nil {
		entry.template, entry.err, entry.failedAt = nil, fmt.Errorf("build a template: %w", err), time.Now()
	}
	close(entry.ready)
}

func (ts *templates) obtain(ctx context.Context, s shape, fetch fetcher) (*template, error) {
	own := ts.find(s)
	if own != nil && !own.Provisional {
		return own, nil
	}
	if l := ts.launcher; fetch != nil && l.config.Store != nil {
		fetched, err := l.fetchTemplate(ctx, s, fetch)
		if err == nil {
			l.metrics.templateFetches.WithLabelValues("ok").Inc()
			if own != nil && own.Digest != fetched.Digest {
				own.retire()
			}
			return fetched, nil
		}
		l.metrics.templateFetches.WithLabelValues("error").Inc()
		l.log.Warn("cannot use another host's template", "vcpus", s.VCPUs, "memoryMiB", s.MemoryMiB, "error", err)
	}
	if own == nil {
		return ts.build(ctx, s, false)
	}
	own.Provisional = false
	if err := own.write(); err != nil {
		ts.launcher.log.Warn("cannot record that a template is in use", "dir", own.dir, "error", err)
	}
	return own, nil
}

// Templates returns the sizes of the templates that ExportTemplate would not have to build.
func (l *Launcher) Templates() []*snapshotv1.TemplateShape {
	if l.config.ColdBoot {
		return nil
	}
	dirs, _ := children(l.state.templates())
	var sizes []*snapshotv1.TemplateShape
	listed := map[string]bool{}
	for _, dir := range dirs {
		if t, err := readTemplate(dir); err == nil && !t.Provisional && !listed[t.Key] && t.Key == l.templates.key(t.Shape) && l.platform.canRun(t.Shape.platform) == nil {
			listed[t.Key] = true
			sizes = append(sizes, &snapshotv1.TemplateShape{Vcpus: t.Shape.VCPUs, MemoryBytes: t.Shape.MemoryMiB * mib})
		}
	}
	return sizes
}

// probe boots a VM of this shape whatever is on disk, and keeps it if there is no template yet.
func (ts *templates) probe(ctx context.Context, s shape) error {
	if ts.find(s) == nil {
		_, err := ts.build(ctx, s, true)
		// A guest that did not boot will not boot for being asked twice. Any other failure is
		// the template's alone, and says nothing of the accelerator.
		if err == nil || errors.Is(err, errNoAgent) {
			return err
		}
	}
	return ts.launcher.withScratchVM(ctx, s, nil, func(context.Context, *VM) error { return nil })
}

// find returns a template from disk that is still whole, or nil.
func (ts *templates) find(s shape) *template {
	dirs, _ := children(ts.launcher.state.templates()) // A build reports what is wrong.
	key := ts.key(s)
	for _, dir := range dirs {
		t, err := readTemplate(dir)
		if err != nil || t.Key != key || s.canRun(t.Shape) != nil {
			continue
		}
		ts.mu.Lock()
		err = touch(dir)
		ts.mu.Unlock()
		if err = errors.Join(err, ts.verify(t)); err == nil {
			return t
		}
		ts.launcher.log.Warn("discarding a damaged template", "dir", dir, "error", err)
		t.retire()
	}
	return nil
}

// verify reads a template's files once in the life of this process.
func (ts *templates) verify(t *template) error {
	if _, done := ts.verified.Load(t.Digest); done {
		_, err := os.Stat(filepath.Join(t.dir, templateMemory))
		return err
	}
	err := t.verify()
	if err == nil {
		ts.verified.Store(t.Digest, true)
	}
	return err
}

func (ts *templates) build(ctx context.Context, s shape, provisional bool) (*template, error) {
	select {
	case ts.builds <- struct{}{}:
		defer func() { <-ts.builds }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	l, began := ts.launcher, time.Now()
	t, err := l.buildTemplate(ctx, s, provisional)
	if err != nil {
		l.metrics.templateBuilds.WithLabelValues("error").Observe(time.Since(began).Seconds())
		return nil, err
	}
	ts.verified.Store(t.Digest, true)
	l.metrics.templateBuilds.WithLabelValues("ok").Observe(time.Since(began).Seconds())
	l.log.Info("built a template", "vcpus", s.VCPUs, "memoryMiB", s.MemoryMiB, "took", time.Since(began))
	return t, nil
}

// discard gives up a template that could not be cloned.
func (ts *templates) discard(t *template) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.retire()
	ts.verified.Delete(t.Digest)
	for _, entry := range ts.entries {
		if entry.template == t {
			entry.template, entry.err, entry.failedAt = nil, errUnclonable, time.Now()
		}
	}
}

// retire keeps a template from being found. Its files stay for as long as a VM pins them.
func (t *template) retire() { _ = os.Remove(filepath.Join(t.dir, templateManifest)) }

// key covers the bundle, the command line, and what the host's processor and kernel show a guest.
func (ts *templates) key(s shape) string {
	// The rate is measured, so it differs a little each time. The processor's model stands for it.
	s.TSCKHz = 0
	cloneArgs := command(record{Shape: s}, attachments{source: clonedMemory, incoming: true}, diskCaps{}).Args
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendln(nil, ts.launcher.bundle.Digest, cloneArgs, hostIdentity())))
}

var hostIdentity = sync.OnceValue(func() string {
	var name unix.Utsname
	_ = unix.Uname(&name)
	identity := []string{unix.ByteSliceToString(name.Release[:])}
	for _, key := range []string{"model", "model name", "stepping", "microcode", "flags"} {
		identity = append(identity, firstProcessor()[key])
	}
	return strings.Join(identity, "\n")
})
