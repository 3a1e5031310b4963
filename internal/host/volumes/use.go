package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
)

// Occasion is why a VM needs its disks.
type Occasion int

const (
	// First is for the placement's first VM, booted or moved here.
	First Occasion = iota
	// Again is for a later one. The pod may have written, so nothing is made anew.
	Again
	// Wake is for a restored one. The kernel of an earlier try may have written, so all is made anew.
	Wake
)

// Prepare makes the file that a use starts with, and flushes it. source gives the newest word on
// where its copy is.
func (s *Store) Prepare(ctx context.Context, use *hostv1.VolumeUse, occasion Occasion, source func() *snapshotv1.Source) error {
	path, err := s.toPrepare(use, occasion)
	if err != nil || path == "" {
		return err
	}
	file, err := create(path, use.SizeBytes)
	if err != nil {
		return err
	}
	defer file.Close()
	switch {
	case use.GetCopy() != nil:
		err = s.extract(ctx, use, source, file)
	case use.GetBlank() != nil && !use.GetBlank().Block:
		err = s.config.Format(ctx, path)
	}
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), atomicfile.Sync(filepath.Dir(path)))
}

// toPrepare returns the file to make, or nothing if the use has its disk.
func (s *Store) toPrepare(use *hostv1.VolumeUse, occasion Occasion) (string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entryOf(use.Id)
	if e.damage != nil {
		// A new use that needs nothing of this host's is the leader's word that the volume has gone on elsewhere.
		if occasion == Again || use.GetDisk() != 0 || errors.Is(e.damage, records.ErrNewer) {
			return "", e.damage
		}
		if err := s.config.Records.SetVolumeAside(use.Id); err != nil {
			return "", err
		}
		*e = entry{}
	}
	switch {
	case use.Serial <= e.Closed || use.Serial < e.Serial:
		return "", ErrClosed
	case use.Serial == e.Serial && occasion != Wake:
		return "", checkSize(s.path(use.Id, e.File), use.SizeBytes)
	case occasion == Again:
		return "", errors.New("the host no longer has the disk that the pod has used")
	case use.GetDisk() != 0:
		return "", s.checkHandover(use, e)
	case use.Serial == e.Serial:
		// The file is about to be incomplete, so no record may name it.
		return s.path(use.Id, use.Serial), s.put(use.Id, e, records.Volume{Closed: e.Closed})
	}
	return s.path(use.Id, use.Serial), s.put(use.Id, e, e.Volume)
}

// checkHandover says why a use cannot go on with the disk that the host has.
func (s *Store) checkHandover(use *hostv1.VolumeUse, e *entry) error {
	switch {
	case e.Serial != use.GetDisk():
		return fmt.Errorf("the host does not have the disk of its use %d", use.GetDisk())
	case e.Closed < e.Serial:
		return ErrInUse
	}
	return checkSize(s.path(use.Id, e.File), use.SizeBytes)
}

// create never writes into a file that an earlier VM may still have open.
func create(path string, size int64) (*os.File, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := file.Truncate(size); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func (s *Store) extract(ctx context.Context, use *hostv1.VolumeUse, source func() *snapshotv1.Source, into *os.File) error {
	return s.config.Snapshots.Use(ctx, use.GetCopy().GetSubject().GetManifest(), source, func(contents *snapshots.Contents) error {
		files := contents.Manifest.Files
		if contents.Manifest.Kind != snapshotv1.Kind_KIND_VOLUME || len(files) != 1 || files[0].Size != use.SizeBytes {
			return fmt.Errorf("%s is no copy of a volume of %d bytes", contents.Digest, use.SizeBytes)
		}
		return s.config.Snapshots.Store().Extract(ctx, contents.Digest, copiedFile, into, snapshot.ExtractOptions{})
	})
}

// Begin makes a prepared disk the volume. The pod may write once it has returned. It may be repeated.
func (s *Store) Begin(use *hostv1.VolumeUse, uid string, generation uint64) error {
	defer s.changed()
	e := s.lockUnread(use.Id)
	defer s.mu.Unlock()
	var err error
	switch {
	case e.damage != nil:
		return e.damage
	case use.Serial <= e.Closed || use.Serial < e.Serial:
		return ErrClosed
	case use.Serial == e.Serial:
		return nil
	case s.inUse(use.Id, e):
		return ErrInUse
	case use.GetDisk() != 0:
		err = s.checkHandover(use, e)
	default:
		err = checkSize(s.path(use.Id, use.Serial), use.SizeBytes)
	}
	if err != nil {
		return err
	}
	// The disk that this replaces goes at the next Sweep or Release, since a move's pause is waiting.
	return s.put(use.Id, e, records.Volume{
		Serial: use.Serial, File: s.fileOf(use), Bytes: use.SizeBytes, PodUID: uid, Generation: generation, Closed: e.Closed,
	})
}
