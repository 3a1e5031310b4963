package image

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/vmpool/vmpool/internal/image/registry"
	"github.com/vmpool/vmpool/internal/image/rootfs"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	indexFile  = "index.json"
	disksDir   = "disks"
	scratchDir = "scratch"

	// parallelBuilds bounds the images that are being downloaded and flattened at once.
	parallelBuilds = 4
)

// Store is a cache of image disks. It is safe for concurrent use.
type Store struct {
	config   Config
	registry *registry.Client
	metrics  *metrics
	lock     *os.File

	// changing orders edits of the index, and of the files in disksDir with them.
	changing sync.Mutex
	index    atomic.Pointer[index]
	// awaited counts the pulls in progress by normalised name, ID or disk. Their images are not collected.
	awaited map[string]int
	// pulling and downloading are by normalised name. Each download is part of a pull.
	pulling, downloading activity

	fetches    flights[fetched]
	builds     flights[struct{}]
	imports    flights[struct{}]
	exports    flights[snapshot.Digest]
	buildSlots chan struct{}
	shares     shares
	collectNow chan struct{}

	startGrace time.Duration
	now        func() time.Time
	usage      func(dir string) (filesystemUsage, error)
}

// Open loads the store in config.Dir, and clears away what a crash left there.
func Open(config Config) (*Store, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	client, err := registry.NewClient(registry.Config{
		Mirrors:      config.Mirrors,
		CAFiles:      config.CAFiles,
		Insecure:     config.InsecureRegistries,
		Blocked:      config.BlockedRanges,
		StallTimeout: config.StallTimeout,
		Architecture: runtime.GOARCH,
	})
	if err != nil {
		return nil, err
	}
	s := &Store{
		config:     config,
		registry:   client,
		awaited:    map[string]int{},
		buildSlots: make(chan struct{}, parallelBuilds),
		collectNow: make(chan struct{}, 1),
		startGrace: startGrace,
		now:        time.Now,
		usage:      readFilesystemUsage,
	}
	if s.lock, err = lockDirectory(config.Dir); err != nil {
		return nil, fmt.Errorf("open the image store: %w", err)
	}
	if err := s.load(); err != nil {
		return nil, errors.Join(fmt.Errorf("open the image store: %w", err), s.lock.Close())
	}
	s.metrics = newMetrics(config.Registerer, s.index.Load)
	return s, nil
}

func lockDirectory(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("%s is in use by another process: %w", dir, err), lock.Close())
	}
	return lock, nil
}

// load makes the index and the files agree: a crash may have come between a change to one and
// the change to the other.
func (s *Store) load() error {
	loaded, err := loadIndex(s.path(indexFile))
	if err != nil {
		return err
	}
	if err := os.RemoveAll(s.path(scratchDir)); err != nil {
		return err
	}
	for _, dir := range []string{scratchDir, disksDir} {
		if err := os.MkdirAll(s.path(dir), 0o700); err != nil {
			return err
		}
	}
	wanted := map[string]bool{}
	for digest, disk := range loaded.Disks {
		if intact, err := s.intact(digest, disk); err != nil {
			return err
		} else if intact {
			wanted[s.diskPath(digest)] = true
		} else {
			loaded.forget(digest)
		}
	}
	for dir, prefix := range map[string]string{s.path(disksDir): "", s.config.Dir: "." + indexFile} {
		files, err := os.ReadDir(dir)
		if err != nil {
			return err
		}
		for _, file := range files {
			if path := filepath.Join(dir, file.Name()); strings.HasPrefix(file.Name(), prefix) && !wanted[path] {
				if err := os.RemoveAll(path); err != nil {
					return err
				}
			}
		}
	}
	s.index.Store(loaded)
	return nil
}

// intact says whether a disk's file is there with the size that it was given.
func (s *Store) intact(digest string, disk diskRecord) (bool, error) {
	info, err := os.Stat(s.diskPath(digest))
	missing := errors.Is(err, fs.ErrNotExist)
	if err != nil && !missing {
		return false, err
	}
	if missing || info.Size() != disk.Size {
		s.config.Logger.Warn("image disk is missing or cut short, and will be pulled again", "path", s.diskPath(digest))
		return false, nil
	}
	return true, nil
}

// Close cancels the pulls in progress and gives up the directory. Disks and pins stay.
func (s *Store) Close() error {
	s.fetches.close()
	s.builds.close()
	s.imports.close()
	s.exports.close()
	s.registry.Close()
	return s.lock.Close()
}

func (s *Store) path(name string) string { return filepath.Join(s.config.Dir, name) }

func (s *Store) diskPath(digest string) string {
	return filepath.Join(s.config.Dir, disksDir, strings.Replace(digest, ":", "-", 1)+"."+rootfs.Filesystem)
}

// commit publishes an edited clone of the index once it is on disk. The caller holds s.changing.
func (s *Store) commit(edited *index) error {
	if err := edited.save(s.path(indexFile)); err != nil {
		return err
	}
	s.index.Store(edited)
	return nil
}

// Release drops an owner's pins, so that its images can be collected. An unknown owner is no error.
func (s *Store) Release(owner string) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	disks, found := s.index.Load().Pins[owner]
	if !found {
		return nil
	}
	edited := s.index.Load().clone()
	delete(edited.Pins, owner)
	for _, disk := range disks {
		edited.touch(disk, s.now())
	}
	s.requestCollection()
	err := s.commit(edited)
	if errors.Is(err, syscall.ENOSPC) {
		// Releasing is how a full disk gets room again. The next commit stores the change.
		s.index.Store(edited)
		return nil
	}
	return err
}

// Owners lists those that hold pins.
func (s *Store) Owners() []string {
	return slices.Sorted(maps.Keys(s.index.Load().Pins))
}

// Cached lists the normalised names of the cached images, by tag and by digest, in order.
func (s *Store) Cached() []string {
	current := s.index.Load()
	names := slices.AppendSeq(slices.Collect(maps.Keys(current.Tags)), maps.Keys(current.Images))
	slices.Sort(names)
	return names
}
