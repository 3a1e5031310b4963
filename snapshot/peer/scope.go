package peer

import (
	"bytes"
	"errors"
	"slices"

	"github.com/vmpool/vmpool/snapshot"
)

// A scope is all that a grant lets its holder read: one manifest's closure.
type scope struct {
	manifests []snapshot.Digest
	chunks    []snapshot.Digest // sorted
}

// scopeOf covers as much of a damaged closure as can be read.
func scopeOf(store *snapshot.Store, root snapshot.Digest) (*scope, error) {
	manifests, err := store.Closure(root)
	if err != nil && !errors.Is(err, snapshot.ErrDamaged) {
		return nil, err
	}
	s := &scope{manifests: manifests}
	for _, digest := range manifests {
		manifest, err := store.Manifest(digest)
		if err != nil {
			return nil, err
		}
		s.chunks = append(s.chunks, snapshot.Chunks(manifest)...)
	}
	slices.SortFunc(s.chunks, compareDigests)
	return s, nil
}

func (s *scope) hasChunk(digest snapshot.Digest) bool {
	_, found := slices.BinarySearchFunc(s.chunks, digest, compareDigests)
	return found
}

func compareDigests(a, b snapshot.Digest) int { return bytes.Compare(a[:], b[:]) }
