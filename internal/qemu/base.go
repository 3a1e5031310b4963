package qemu

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vmpool/vmpool/internal/qemu/process"
	"github.com/vmpool/vmpool/snapshot"
)

// The files of a base.
const (
	baseMemory  = "memory"
	baseDisk    = "disk"
	baseChanges = "changes.json"
)

const maxIdleBases = 2

// base is a snapshot unpacked for its forks, which map its memory as clones do a template's. No
// QEMU ever holds its files for writing.
type base struct{ dir string }

// changes says where a base's memory differs from its template's, so that a fork can be saved
// after the snapshot is gone.
type changes struct {
	versioned
	Extents []snapshot.Extent `json:"extents"`
}

// baseOf returns a snapshot's base, which need not exist. Its files are never flushed, so it serves
// only until the machine boots again.
func (s layout) baseOf(manifest snapshot.Digest) (*base, error) {
	boot, err := process.BootID()
	return &base{filepath.Join(s.bases(), fmt.Sprintf("%x-%s", manifest[:], boot))}, err
}

func (b base) open() (memory *os.File, changed []snapshot.Extent, err error) {
	var c changes
	if err := readJSON(filepath.Join(b.dir, baseChanges), &c); err != nil {
		return nil, nil, err
	}
	memory, err = os.Open(filepath.Join(b.dir, baseMemory))
	return memory, c.Extents, err
}

// ensureBase makes a base that the caller holds, once for all who ask. t is nil for a VM that booted cold.
func (l *Launcher) ensureBase(ctx context.Context, b *base, from savedVM, t *template) error {
	done, err := l.turns.take(ctx, b.dir)
	if err != nil {
		return err
	}
	defer done()
	if err := touch(b.dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	began := time.Now()
	partial, err := os.MkdirTemp(l.state.scratch(), "base")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	memory, err := os.OpenFile(filepath.Join(partial, baseMemory), os.O_WRONLY|os.O_CREATE, 0o400)
	if err != nil {
		return err
	}
	defer memory.Close()
	if t != nil {
		err = copyFile(ctx, memory, filepath.Join(t.dir, templateMemory))
	} else {
		err = memory.Truncate(from.file(savedMemory).Size)
	}
	if err != nil {
		return err
	}
	changed := snapshot.Extents(from.file(savedMemory))
	if err := checkRoom(memory, totalLength(changed)+from.diskBytes()); err != nil {
		return err
	}
	if err := from.store.Extract(ctx, from.digest, savedMemory, memory, snapshot.ExtractOptions{OverBase: true}); err != nil {
		return err
	}
	if err := from.store.ExtractPath(ctx, from.digest, savedDisk, filepath.Join(partial, baseDisk)); err != nil {
		return err
	}
	if err := writeJSON(filepath.Join(partial, baseChanges), changes{currentVersion, changed}); err != nil {
		return err
	}
	if err := os.Rename(partial, b.dir); err != nil {
		return err
	}
	l.metrics.baseBuilds.Observe(time.Since(began).Seconds())
	l.collectSoon()
	return nil
}

// collectBases keeps unused ones only briefly: they are large, and hold their pods' secrets.
func (l *Launcher) collectBases(now time.Time, pinned map[string]bool) error {
	dirs, err := children(l.state.bases())
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return pinned[filepath.Base(dir)] })
	for rank, b := range byLastUse(dirs, now) {
		if rank >= maxIdleBases || b.idle > evictAfter || l.lacksSnapshotOf(b.path) {
			err = errors.Join(err, os.Rename(b.path, filepath.Join(l.state.scratch(), discardedPrefix+filepath.Base(b.path))))
		}
	}
	return err
}

// discardedPrefix marks a base that has been moved to scratch. Removing it there takes no lock that
// a paused VM waits for, and leaves no half of one to be found.
const discardedPrefix = "discarded-"

func (s layout) removeDiscarded() error {
	paths, err := children(s.scratch())
	for _, path := range paths {
		if strings.HasPrefix(filepath.Base(path), discardedPrefix) {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return err
}

func (l *Launcher) lacksSnapshotOf(dir string) bool {
	digits, _, _ := strings.Cut(filepath.Base(dir), "-")
	manifest, err := snapshot.ParseDigest("sha256:" + digits)
	if err != nil || l.config.Store == nil {
		return false
	}
	_, err = l.config.Store.ManifestBytes(manifest)
	return errors.Is(err, snapshot.ErrNotFound)
}
