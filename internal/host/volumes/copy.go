package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// copiedFile is the one file in a manifest of KIND_VOLUME.
const copiedFile = "disk"

// reader is a copy of a closed disk that is being made.
type reader struct {
	cancel context.CancelCauseFunc
	done   chan struct{}
}

// lockUnread takes the lock, at a moment at which nothing reads the volume's disk.
func (s *Store) lockUnread(id string) *entry {
	for {
		s.mu.Lock()
		e := s.entryOf(id)
		r := e.reader
		if r == nil {
			return e
		}
		s.mu.Unlock()
		r.cancel(errors.New("the disk was needed for something else"))
		<-r.done
	}
}

// User returns the pod for which a use has begun, if the host has its disk.
func (s *Store) User(id string, serial uint64) (uid string, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.entryOf(id)
	return e.PodUID, e.damage == nil && serial > 0 && e.Serial == serial
}

// Read calls read with the disk of a use. A later use that begins ends the call first. Unless closed
// asks for one that writes no more, it is the caller's to know that nothing does.
func (s *Store) Read(ctx context.Context, id string, serial uint64, closed bool, read func(context.Context, *os.File) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	e := s.lockUnread(id)
	if e.damage != nil || serial == 0 || e.Serial != serial || closed && e.Closed < serial {
		s.mu.Unlock()
		return errors.Join(fmt.Errorf("the host has no disk at rest of the volume's use %d", serial), e.damage)
	}
	r, path := &reader{cancel: cancel, done: make(chan struct{})}, s.path(id, e.File)
	e.reader = r
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		e.reader = nil
		close(r.done)
	}()
	disk, err := os.Open(path)
	if err != nil {
		return err
	}
	defer disk.Close()
	if err = read(ctx, disk); err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// Put stores a disk that nothing writes, and returns its manifest. previous may name an earlier copy.
func Put(ctx context.Context, lease *snapshot.Lease, disk *os.File, namespace, previous string) (none snapshot.Digest, _ error) {
	info, err := disk.Stat()
	if err != nil {
		return none, err
	}
	input := snapshot.Input{Name: copiedFile, Size: info.Size(), Data: disk, Sparse: true}
	if input.Extents, err = snapshot.DataExtents(disk); err != nil {
		return none, err
	}
	if earlier, err := snapshot.ParseDigest(previous); err == nil {
		input.Previous = snapshot.FileRef{Manifest: earlier, Name: copiedFile}
	}
	file, err := lease.PutFile(ctx, input)
	if err != nil {
		return none, err
	}
	return lease.Commit(&snapshotv1.Manifest{
		Kind: snapshotv1.Kind_KIND_VOLUME, Files: []*snapshotv1.File{file}, Origin: &snapshotv1.Origin{Namespace: namespace},
	})
}
