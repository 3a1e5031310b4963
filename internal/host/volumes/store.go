// Package volumes keeps the disks of persistent volumes on a host.
//
// The leader numbers each use of a volume. A use is prepared, which changes nothing that counts, and
// then begun, which is one durable write that comes before the pod's first. A use that is closed
// never begins, and writes no more. So the host can always say which use its disk is from.
package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
)

// Errors that callers tell apart.
var (
	ErrInUse  = errors.New("a pod still has the volume")
	ErrClosed = errors.New("the leader has taken the volume from this placement")
)

// An ID becomes a path.
var idPattern = regexp.MustCompile(`^pvc-[-a-z0-9]{1,64}$`)

// CheckID says what is wrong with a volume's ID.
func CheckID(id string) error {
	if !idPattern.MatchString(id) {
		return fmt.Errorf(`%.80q is not "pvc-" and up to 64 lower-case letters, digits and dashes`, id)
	}
	return nil
}

// Config is what a Store stands on.
type Config struct {
	Records   *records.Store
	Snapshots *snapshots.Holder
	// Format makes an empty file system in a file.
	Format     func(ctx context.Context, path string) error
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Store is safe for concurrent use.
type Store struct {
	config  Config
	id      string
	changed func()

	// mu also orders the writes of records.
	mu      sync.Mutex
	entries map[string]*entry
	// promised has the uses of each pod that has, or may yet get, a VM.
	promised map[string][]*hostv1.VolumeUse
}

type entry struct {
	records.Volume
	// damage is why the record or its disk cannot be used. The directory is then left alone.
	damage error
	// reader is the copy that is being made of a disk at rest, if any.
	reader *reader
}

// Open reads the volumes' records.
func Open(config Config) (*Store, error) {
	s := &Store{config: config, changed: func() {}, entries: map[string]*entry{}, promised: map[string][]*hostv1.VolumeUse{}}
	var err error
	if s.id, err = config.Records.VolumeStore(); err != nil {
		return nil, fmt.Errorf("open the volumes: %w", err)
	}
	ids, err := config.Records.VolumeIDs()
	if err != nil {
		return nil, fmt.Errorf("list the volumes: %w", err)
	}
	for _, id := range ids {
		if CheckID(id) == nil {
			s.entries[id] = s.load(id)
		}
	}
	promauto.With(config.Registerer).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "vmpool_host_volume_bytes", Help: "The sizes of the persistent volumes that have a disk on the host, or are about to.",
	}, func() float64 { return float64(s.Bytes()) })
	return s, nil
}

func (s *Store) load(id string) *entry {
	record, err := s.config.Records.Volume(id)
	// The record comes before any disk, so a directory with neither was only being made.
	if disks, _ := filepath.Glob(filepath.Join(s.config.Records.VolumeDir(id), "disk.*")); errors.Is(err, fs.ErrNotExist) && len(disks) == 0 {
		return &entry{}
	}
	if err == nil && record.Serial > 0 {
		err = checkSize(s.path(id, record.File), record.Bytes)
	}
	if err != nil {
		s.config.Logger.Error("a volume cannot be used; its files are kept", "volume", id, "error", err)
		return &entry{damage: err}
	}
	return &entry{Volume: record}
}

func checkSize(path string, size int64) error {
	info, err := os.Stat(path)
	if err == nil && info.Size() != size {
		err = fmt.Errorf("%s has %d bytes, and should have %d", path, info.Size(), size)
	}
	return err
}

func diskName(serial uint64) string { return fmt.Sprintf("disk.%d", serial) }

func (s *Store) path(id string, serial uint64) string {
	return filepath.Join(s.config.Records.VolumeDir(id), diskName(serial))
}

// Serve has changed called, with no lock held, after each change to the Inventory. It comes before any order.
func (s *Store) Serve(changed func()) { s.changed = changed }

// Inventory lists the disks, by ID.
func (s *Store) Inventory() *hostv1.VolumeInventory {
	s.mu.Lock()
	defer s.mu.Unlock()
	inventory := &hostv1.VolumeInventory{Store: s.id}
	for _, id := range slices.Sorted(maps.Keys(s.entries)) {
		switch e := s.entries[id]; {
		case e.damage != nil:
			inventory.Disks = append(inventory.Disks, &hostv1.VolumeDisk{Id: id, Damage: strings.ToValidUTF8(fmt.Sprintf("%.300s", e.damage), "?")})
		case e.Serial > 0:
			inventory.Disks = append(inventory.Disks, &hostv1.VolumeDisk{Id: id, Serial: e.Serial, PodUid: e.PodUID, Generation: e.Generation})
		}
	}
	return inventory
}

// ID is the store's name in the inventory.
func (s *Store) ID() string { return s.id }

// Bytes adds up the sizes of the volumes that have a disk here, or are promised one.
func (s *Store) Bytes() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return sum(s.sizes())
}

func (s *Store) sizes() map[string]int64 {
	sizes := map[string]int64{}
	for id, e := range s.entries {
		sizes[id] = e.Bytes
	}
	for _, uses := range s.promised {
		for _, use := range uses {
			sizes[use.Id] = use.SizeBytes
		}
	}
	return sizes
}

func sum(sizes map[string]int64) (total int64) {
	for _, size := range sizes {
		total += size
	}
	return total
}

// Lacking is how much Bytes would grow by with these uses.
func (s *Store) Lacking(uses []*hostv1.VolumeUse) (bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sizes := s.sizes()
	for _, use := range uses {
		bytes += max(use.SizeBytes-sizes[use.Id], 0)
	}
	return bytes
}

// Promise notes that a pod has these uses until Release. A pod whose records are damaged is given
// none, and keeps whatever it has begun.
func (s *Store) Promise(uid string, uses []*hostv1.VolumeUse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.promised[uid] = uses
}

// Release says that the pod has no VM, and gets none. It deletes the disks that were only prepared.
func (s *Store) Release(uid string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	uses := s.promised[uid]
	delete(s.promised, uid)
	for _, use := range uses {
		s.tidy(use.Id)
	}
}

// Paths returns the files that are, or will be, the disks of a pod.
func (s *Store) Paths(uid string) (paths []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, use := range s.promised[uid] {
		paths = append(paths, s.path(use.Id, s.fileOf(use)))
	}
	return paths
}

// fileOf needs the lock, as do entryOf, inUse, put and tidy.
func (s *Store) fileOf(use *hostv1.VolumeUse) uint64 {
	if use.GetDisk() != 0 {
		return s.entryOf(use.Id).File
	}
	return use.Serial
}

func (s *Store) entryOf(id string) *entry {
	if s.entries[id] == nil {
		s.entries[id] = &entry{}
	}
	return s.entries[id]
}

// inUse reports whether a VM may have the disk that the record names.
func (s *Store) inUse(id string, e *entry) bool {
	uses, present := s.promised[e.PodUID]
	return e.Serial > e.Closed && present &&
		(uses == nil || slices.ContainsFunc(uses, func(use *hostv1.VolumeUse) bool { return use.Id == id && use.Serial == e.Serial }))
}

// put leaves a record that may or may not have been written as damaged, until hostd reads it again.
func (s *Store) put(id string, e *entry, record records.Volume) error {
	err := s.config.Records.PutVolume(id, record)
	if err == nil {
		e.Volume = record
	} else if stored, readErr := s.config.Records.Volume(id); readErr == nil && stored != e.Volume {
		e.damage = fmt.Errorf("its record may not be on disk: %w", err)
	}
	return err
}

// tidy deletes the files that neither the record nor a pod needs. A failure only costs space.
func (s *Store) tidy(id string) {
	e := s.entryOf(id)
	if e.damage != nil {
		return
	}
	needed := []string{records.VolumeRecordFile, diskName(e.File)}
	for _, uses := range s.promised {
		if uses == nil {
			return // That pod may have any of them.
		}
		for _, use := range uses {
			if use.Id == id {
				needed = append(needed, diskName(use.Serial))
			}
		}
	}
	dir := s.config.Records.VolumeDir(id)
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		if !slices.Contains(needed, file.Name()) {
			if err := os.Remove(filepath.Join(dir, file.Name())); err != nil {
				s.config.Logger.Warn("cannot delete a volume's old file", "error", err)
			}
		}
	}
}

// Sweep tidies every volume, and forgets those that have had no disk since before a time. The
// placements that their records hold off have tombstones of their own. It comes after the Promises
// of the pods that hostd has inherited.
func (s *Store) Sweep(before time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sizes := s.sizes()
	for id, e := range s.entries {
		s.tidy(id)
		dir := s.config.Records.VolumeDir(id)
		if files, _ := os.ReadDir(dir); e.damage != nil || sizes[id] > 0 || len(files) > 1 {
			continue
		}
		if info, err := os.Stat(filepath.Join(dir, records.VolumeRecordFile)); (err != nil || info.ModTime().Before(before)) && os.RemoveAll(dir) == nil {
			delete(s.entries, id)
		}
	}
}

// Close ends every use up to a serial, and returns the last that has begun here, or zero. It fails
// with ErrInUse while that is one of them, and its pod may have a VM.
func (s *Store) Close(id string, serial uint64) (begun uint64, err error) {
	s.mu.Lock()
	e := s.entryOf(id)
	last, damage, busy := e.Volume, e.damage, e.Serial <= serial && s.inUse(id, e)
	s.mu.Unlock()
	switch {
	case damage != nil:
		return 0, damage
	case busy:
		return 0, ErrInUse
	case last.Serial > last.Closed && last.Serial <= serial:
		// Outside the lock, since this can take long.
		if err := atomicfile.Sync(s.path(id, last.File)); err != nil {
			return 0, fmt.Errorf("flush the disk: %w", err)
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if e = s.entryOf(id); e.Volume != last || e.damage != nil || e.Serial <= serial && s.inUse(id, e) {
		return 0, ErrInUse
	}
	if last.Closed < serial {
		last.Closed = serial
		err = s.put(id, e, last)
	}
	return e.Serial, err
}

// Drop deletes the disk of a use, if that is the one that the host has. Zero stands for a damaged one.
func (s *Store) Drop(id string, serial uint64) error {
	defer s.changed()
	e := s.lockUnread(id)
	defer s.mu.Unlock()
	switch {
	case e.damage != nil && (serial != 0 || errors.Is(e.damage, records.ErrNewer)):
		return e.damage
	case e.damage != nil:
		for _, uses := range s.promised {
			if slices.ContainsFunc(uses, func(use *hostv1.VolumeUse) bool { return use.Id == id }) {
				return ErrInUse
			}
		}
		if err := os.RemoveAll(s.config.Records.VolumeDir(id)); err != nil {
			return err
		}
		delete(s.entries, id)
		return nil
	case serial == 0 || e.Serial != serial:
		return nil
	case s.inUse(id, e):
		return ErrInUse
	}
	if err := s.put(id, e, records.Volume{Closed: max(e.Closed, serial)}); err != nil {
		return err
	}
	s.tidy(id)
	s.config.Logger.Info("volume dropped", "volume", id, "serial", serial)
	return nil
}
