package records

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	volumeStoreFile = "store"
	// VolumeRecordFile is the name of the record in a volume's directory.
	VolumeRecordFile = "record"
)

// Volume is what the host has of a persistent volume.
type Volume struct {
	// Serial is that of the last use that has begun here. Zero means that the host has no disk.
	Serial uint64 `json:"serial,omitempty"`
	// File is the serial in the disk's name: that of the use which made the file.
	File       uint64 `json:"file,omitempty"`
	Bytes      int64  `json:"bytes,omitempty"`
	PodUID     string `json:"podUID,omitempty"`
	Generation uint64 `json:"generation,omitempty"`
	// Closed is the latest use that may write no more, or never.
	Closed uint64 `json:"closed,omitempty"`
}

// Uses returns those of the pod's persistent volumes, in the order of its claims.
func (d Desired) Uses() (uses []*hostv1.VolumeUse) {
	for _, use := range d.Volumes {
		uses = append(uses, use.Message)
	}
	return uses
}

type volumeStore struct {
	ID string `json:"id"`
}

// VolumeStore returns the random name of this directory's volumes, which it draws if there is none.
// To draw another costs nothing but the host's word on uses that it has no record of.
func (s *Store) VolumeStore() (string, error) {
	path := s.path("volumes", volumeStoreFile)
	stored, err := read[volumeStore](path)
	if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, ErrCorrupt) {
		return stored.ID, err
	}
	if err := errors.Join(os.MkdirAll(s.path("volumes"), 0o700), atomicfile.Sync(s.dir)); err != nil {
		return "", err
	}
	stored.ID = rand.Text()
	return stored.ID, write(s, path, stored)
}

// VolumeIDs returns the volumes that have a directory.
func (s *Store) VolumeIDs() ([]string, error) {
	names, err := s.list("volumes")
	return slices.DeleteFunc(names, func(name string) bool { return name == volumeStoreFile }), err
}

// VolumeDir holds a volume's record and its disks.
func (s *Store) VolumeDir(id string) string { return s.path("volumes", id) }

// Volume returns the record of a volume.
func (s *Store) Volume(id string) (Volume, error) {
	return read[Volume](s.path("volumes", id, VolumeRecordFile))
}

// PutVolume replaces the record of a volume. The first one makes its directory.
func (s *Store) PutVolume(id string, volume Volume) error {
	err := os.Mkdir(s.VolumeDir(id), 0o700)
	if err == nil || errors.Is(err, fs.ErrExist) {
		err = atomicfile.Sync(s.path("volumes"))
	}
	if err != nil {
		return err
	}
	return write(s, s.path("volumes", id, VolumeRecordFile), volume)
}

// SetVolumeAside moves a damaged volume's directory, unchanged, out of the way.
func (s *Store) SetVolumeAside(id string) error {
	if err := os.MkdirAll(s.path("damaged"), 0o700); err != nil {
		return err
	}
	return atomicfile.Rename(s.VolumeDir(id), s.path("damaged", id+"-"+strconv.FormatInt(time.Now().UnixNano(), 10)))
}

// VolumeSource returns the newest word on where the copy is that the use with this index starts from.
func (d Desired) VolumeSource(index int) *snapshotv1.Source {
	stored := d.Volumes[index].Message.GetCopy()
	for _, source := range d.VolumeSources {
		if source.GetSubject().GetManifest() == stored.GetSubject().GetManifest() {
			return source
		}
	}
	return stored
}
