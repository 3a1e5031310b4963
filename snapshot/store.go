package snapshot

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	versionFile = "version"
	// chunksDir holds only chunks that were synced before they got there.
	chunksDir = "chunks"
	// stagedDir holds chunks that a crash may tear.
	stagedDir    = "staged"
	manifestsDir = "manifests"
	pinsDir      = "pins"
	damagedDir   = "damaged"
	tempDir      = "tmp"
)

// Options are the settings of a store.
type Options struct {
	// OnDamage is called when a read has found a chunk or manifest corrupt or missing. [Store.Check]
	// then tells which pins that affects. It must not block or call the store.
	OnDamage func()
}

// Store is a directory of chunks and manifests. It is safe for concurrent use.
type Store struct {
	dir      string
	disk     disk
	codec    codec
	onDamage func()
	lock     *os.File
	temps    atomic.Uint64

	// Locks are taken in the order of the fields below.

	collecting sync.Mutex
	// roots is held for writing while a collection decides which manifests stay.
	roots sync.RWMutex
	// pinning orders changes to the pins' files.
	pinning sync.Mutex
	// stripes guard the files of a chunk or manifest, by the first byte of its digest.
	stripes [256]sync.Mutex

	mu   sync.Mutex
	pins map[string]Pin
	// heldManifests and heldChunks count leases.
	heldManifests, heldChunks map[Digest]int
	// spared is, during a collection, every chunk that has been held since it began.
	spared map[Digest]bool
	// staged has the staged chunks that this process wrote or verified.
	staged map[Digest]bool
	// resumable says until when the chunks of a broken fetch wait for the next one.
	resumable map[Digest]time.Time
	fetching  map[Digest]chan struct{}
	stats     Stats
}

// Stats describes a store. Sizes are of compressed chunks.
type Stats struct {
	// What it holds now.
	Chunks, Bytes int64
	Pins          int

	// Totals since Open.
	PutBytes, FetchedBytes, CollectedBytes int64
	// Corrupt counts the chunks and manifests that were set aside, Rejected those that a Remote got wrong.
	Corrupt, Rejected int64
}

// Open opens the store in dir, making it if need be. It fails while another has it open.
func Open(dir string, options Options) (*Store, error) {
	s, err := open(dir, options, osDisk{})
	if err != nil {
		return nil, fmt.Errorf("open the snapshot store %s: %w", dir, err)
	}
	return s, nil
}

func open(dir string, options Options, disk disk) (*Store, error) {
	codec, err := sharedCodec()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, asFull(err)
	}
	lock, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, errors.Join(fmt.Errorf("it is in use: %w", err), lock.Close())
	}
	s := &Store{
		dir: filepath.Clean(dir), disk: disk, codec: codec, onDamage: options.OnDamage, lock: lock,
		pins: map[string]Pin{}, heldManifests: map[Digest]int{}, heldChunks: map[Digest]int{},
		staged: map[Digest]bool{}, resumable: map[Digest]time.Time{}, fetching: map[Digest]chan struct{}{},
	}
	for _, step := range []func() error{s.prepare, s.loadPins, s.measure} {
		if err := step(); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

// prepare needs no free space in a store that exists, so a host with a full disk can start and collect.
func (s *Store) prepare() error {
	text, err := os.ReadFile(filepath.Join(s.dir, versionFile))
	fresh := errors.Is(err, fs.ErrNotExist)
	if !fresh {
		if err != nil {
			return err
		}
		version, err := strconv.Atoi(strings.TrimSpace(string(text)))
		if err != nil || version < 1 {
			return invalid("store", "its version is %.20q", text)
		}
		if version > Version {
			return fmt.Errorf("it was %w: its format is version %d, and this release reads up to %d", ErrNewerVersion, version, Version)
		}
	}
	for _, name := range []string{chunksDir, stagedDir, manifestsDir, pinsDir, damagedDir, tempDir} {
		if err := os.MkdirAll(filepath.Join(s.dir, name), 0o700); err != nil {
			return asFull(err)
		}
	}
	if err := s.empty(tempDir); err != nil {
		return err
	}
	if !fresh {
		return nil
	}
	if err := s.replace(filepath.Join(s.dir, versionFile), fmt.Appendln(nil, Version)); err != nil {
		return err
	}
	return errors.Join(s.syncDir("."), s.syncDir(".."))
}

func (s *Store) empty(dir string) error {
	entries, err := os.ReadDir(filepath.Join(s.dir, dir))
	for _, entry := range entries {
		err = errors.Join(err, s.disk.remove(filepath.Join(s.dir, dir, entry.Name())))
	}
	return err
}

func (s *Store) measure() error {
	for _, dir := range []string{chunksDir, stagedDir} {
		digests, err := s.list(dir)
		if err != nil {
			return err
		}
		for _, d := range digests {
			size, _, err := sizeOf(s.path(dir, d))
			if err != nil {
				return err
			}
			s.stats.Chunks++
			s.stats.Bytes += size
		}
	}
	return nil
}

// Close lets another open the directory. No call may be under way.
func (s *Store) Close() error {
	// A child that is between fork and exec shares the descriptor, and would keep the lock.
	return errors.Join(unix.Flock(int(s.lock.Fd()), unix.LOCK_UN), s.lock.Close())
}

// Stats returns the store's figures without touching the disk.
func (s *Store) Stats() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Pins = len(s.pins)
	return stats
}

func (s *Store) locked(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	do()
}

// lockFiles locks the files named d, and returns the function that unlocks them.
func (s *Store) lockFiles(d Digest) func() {
	s.stripes[d[0]].Lock()
	return s.stripes[d[0]].Unlock
}

func (s *Store) path(dir string, d Digest) string { return filepath.Join(s.dir, dir, d.hex()) }

func (s *Store) tempPath() string {
	return filepath.Join(s.dir, tempDir, strconv.FormatUint(s.temps.Add(1), 10))
}

func (s *Store) reportDamage() {
	if s.onDamage != nil {
		s.onDamage()
	}
}

// setAside takes a corrupt file out of use, and leaves it for inspection until the next collection.
func (s *Store) setAside(dir string, d Digest) error {
	err := s.disk.rename(s.path(dir, d), s.path(damagedDir, d))
	if err != nil {
		// Renaming can take space.
		err = s.disk.remove(s.path(dir, d))
	}
	if err == nil {
		s.locked(func() { s.stats.Corrupt++ })
		s.reportDamage()
	}
	return err
}
