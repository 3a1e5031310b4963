package qemu

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	collectInterval = 5 * time.Minute
	// What no VM uses leaves memory after evictAfter, and the disk after removeAfter.
	evictAfter  = 10 * time.Minute
	removeAfter = 24 * time.Hour
	// maxIdle bounds the unused templates, and the blank disks, since users choose their sizes.
	maxIdle = 16
)

// touch records a use.
func touch(path string) error {
	now := time.Now()
	return os.Chtimes(path, now, now)
}

func (l *Launcher) collectPeriodically() {
	ticker := time.NewTicker(collectInterval)
	defer ticker.Stop()
	for {
		if err := l.collect(time.Now()); err != nil {
			l.log.Warn("cannot remove unused bundles and templates", "error", err)
		}
		select {
		case <-ticker.C:
		case <-l.collectNow:
		case <-l.background.Done():
			return
		}
	}
}

func (l *Launcher) collectSoon() {
	select {
	case l.collectNow <- struct{}{}:
	default:
	}
}

// collect removes the bundles, templates, bases and blank disks that are no longer of use.
func (l *Launcher) collect(now time.Time) error {
	return errors.Join(l.collectUnpinned(now), l.state.removeDiscarded(), l.collectBlankDisks(now))
}

func (l *Launcher) collectUnpinned(now time.Time) error {
	l.holds.mu.Lock()
	defer l.holds.mu.Unlock()
	pinned, err := l.state.pins()
	if err != nil {
		return err
	}
	pinned[l.bundle.Digest] = true
	for name := range l.holds.counts {
		pinned[name] = true
	}
	bundles, err := children(l.state.bundles())
	for _, dir := range bundles {
		// A bundle that is being installed has a suffix.
		if digest, _, _ := strings.Cut(filepath.Base(dir), "."); !pinned[filepath.Base(dir)] && l.holds.counts[digest] == 0 {
			err = errors.Join(err, os.RemoveAll(dir))
		}
	}
	return errors.Join(err, l.collectTemplates(now, pinned), l.collectBases(now, pinned), l.collectPins())
}

// pins returns the digests in all records. One that cannot be read may pin anything, so it is an error.
func (s layout) pins() (map[string]bool, error) {
	links, err := s.registered()
	if err != nil {
		return nil, err
	}
	pinned := map[string]bool{}
	for _, link := range links {
		r, err := readRecord(link)
		if errors.Is(err, fs.ErrNotExist) {
			if _, err := os.Stat(link); errors.Is(err, fs.ErrNotExist) {
				_ = os.Remove(link)
			}
			continue
		}
		if err != nil {
			return nil, err
		}
		pinned[r.Bundle], pinned[r.Template], pinned[r.Base] = true, true, true
	}
	return pinned, nil
}

func (l *Launcher) collectTemplates(now time.Time, pinned map[string]bool) error {
	l.templates.mu.Lock()
	defer l.templates.mu.Unlock()
	dirs, err := children(l.state.templates())
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return pinned[filepath.Base(dir)] })
	for rank, unused := range byLastUse(dirs, now) {
		t, readErr := readTemplate(unused.path)
		switch {
		case unused.idle < evictAfter, errors.Is(readErr, errNewerFormat):
			// A VM that is starting has not pinned its template yet.
		case unused.expired(rank), readErr != nil, t.Key != "" && t.Key != l.templates.key(t.Shape):
			err = errors.Join(err, os.RemoveAll(unused.path))
		default:
			err = errors.Join(err, evict(filepath.Join(unused.path, templateMemory)))
		}
	}
	return err
}

func (l *Launcher) collectBlankDisks(now time.Time) error {
	l.blankDisks.Lock()
	defer l.blankDisks.Unlock()
	paths, err := children(l.state.blankDisks())
	for rank, disk := range byLastUse(paths, now) {
		if disk.expired(rank) {
			err = errors.Join(err, os.Remove(disk.path))
		}
	}
	return err
}

type cachedPath struct {
	path string
	idle time.Duration
}

func (c cachedPath) expired(rank int) bool { return rank >= maxIdle || c.idle > removeAfter }

// byLastUse puts the most recently used first.
func byLastUse(paths []string, now time.Time) []cachedPath {
	var cached []cachedPath
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			cached = append(cached, cachedPath{path, now.Sub(info.ModTime())})
		}
	}
	slices.SortFunc(cached, func(a, b cachedPath) int { return int(a.idle - b.idle) })
	return cached
}

// evict drops a file from the page cache.
func evict(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return os.NewSyscallError("fadvise", unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
}
