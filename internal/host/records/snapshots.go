package records

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

// PutSuspension stores how far a pod's suspension has come.
func (s *Store) PutSuspension(uid string, suspension Suspension) error {
	return write(s, s.path("pods", uid, "suspension"), suspension)
}

// DeleteSuspension forgets a pod's suspension. It needs no free space.
func (s *Store) DeleteSuspension(uid string) error {
	return removeDurably(s.path("pods", uid, "suspension"))
}

// SnapshotIDs returns the snapshots that have a record.
func (s *Store) SnapshotIDs() ([]string, error) { return s.list("snapshots") }

// Snapshot returns the record of a snapshot.
func (s *Store) Snapshot(id string) (Snapshot, error) { return read[Snapshot](s.path("snapshots", id)) }

// PutSnapshot replaces the record of a snapshot.
func (s *Store) PutSnapshot(id string, snapshot Snapshot) error {
	return write(s, s.path("snapshots", id), snapshot)
}

// DeleteSnapshot forgets a snapshot. It needs no free space.
func (s *Store) DeleteSnapshot(id string) error { return removeDurably(s.path("snapshots", id)) }

func removeDurably(path string) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return atomicfile.Sync(filepath.Dir(path))
}
