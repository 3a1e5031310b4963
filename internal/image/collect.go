package image

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"math"
	"os"
	"slices"
	"syscall"
	"time"
)

const collectInterval = 30 * time.Second

type filesystemUsage struct{ used, capacity int64 }

func readFilesystemUsage(dir string) (filesystemUsage, error) {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(dir, &stat); err != nil {
		return filesystemUsage{}, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	// As in df, blocks that are reserved for root count as neither used nor available.
	used := int64(stat.Blocks-stat.Bfree) * stat.Bsize
	return filesystemUsage{used: used, capacity: used + int64(stat.Bavail)*stat.Bsize}, nil
}

// demand is how much room to make, from images that have been unused for how long.
type demand struct {
	bytes  int64
	minAge time.Duration
}

var everythingUnused = demand{bytes: math.MaxInt64}

// Run collects unused images until ctx ends.
func (s *Store) Run(ctx context.Context) {
	ticker := time.NewTicker(collectInterval)
	defer ticker.Stop()
	for {
		if _, err := s.Collect(); err != nil {
			s.config.Logger.Error("image garbage collection failed", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		case <-s.collectNow:
		}
	}
}

func (s *Store) requestCollection() {
	select {
	case s.collectNow <- struct{}{}:
	default:
	}
}

// Collect removes unused images, the least recently used first, while the file system or the
// cache is too full. It returns the bytes that it freed.
func (s *Store) Collect() (int64, error) {
	usage, err := s.usage(s.config.Dir)
	if err != nil {
		return 0, err
	}
	freed, err := s.collect(demand{bytes: excess(s.config, usage, s.index.Load().size()), minAge: s.config.MinAge})
	return freed, errors.Join(err, s.unpinRemoved())
}

// excess returns how many bytes the store should give up.
func excess(config Config, usage filesystemUsage, cached int64) (bytes int64) {
	percent := func(n int) int64 { return usage.capacity * int64(n) / 100 }
	if config.HighPercent < 100 && usage.used >= percent(config.HighPercent) {
		bytes = usage.used - percent(config.LowPercent)
	}
	if config.CacheBytes > 0 {
		bytes = max(bytes, cached-config.CacheBytes)
	}
	return bytes
}

// victims returns the disks to remove in order to meet a demand as far as it can be met.
func (x *index) victims(want demand, awaited map[string]int, now time.Time) (disks []string) {
	spared := x.pinned()
	for name := range awaited {
		spared[cmp.Or(x.Images[x.idOf(name)].Disk, name)] = true
	}
	oldestFirst := func(a, b string) int {
		return cmp.Or(x.Disks[a].LastUsed.Compare(x.Disks[b].LastUsed), cmp.Compare(a, b))
	}
	for _, digest := range slices.SortedFunc(maps.Keys(x.Disks), oldestFirst) {
		// A use that lies in the future means that the clock was set back.
		if disk := x.Disks[digest]; want.bytes > 0 && !spared[digest] && now.Sub(disk.LastUsed).Abs() >= want.minAge {
			disks = append(disks, digest)
			want.bytes -= disk.Size
		}
	}
	return disks
}

func (s *Store) collect(want demand) (freed int64, err error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	victims := s.index.Load().victims(want, s.awaited, s.now())
	if len(victims) == 0 {
		return 0, nil
	}
	// Files go first, because a full disk has no room for a new index. After a crash in between,
	// Open forgets the disks that are missing.
	edited := s.index.Load().clone()
	for _, digest := range victims {
		if failure := os.Remove(s.diskPath(digest)); failure != nil && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, failure)
			continue
		}
		size := edited.Disks[digest].Size
		edited.forget(digest)
		freed += size
		s.metrics.collectedBytes.Add(float64(size))
		s.config.Logger.Info("unused image disk removed", "disk", digest, "bytes", size)
	}
	s.index.Store(edited)
	return freed, errors.Join(err, s.commit(edited))
}
