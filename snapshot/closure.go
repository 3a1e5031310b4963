package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// ManifestBytes returns a manifest as a [Remote] gives it, after verifying it.
func (s *Store) ManifestBytes(d Digest) ([]byte, error) {
	defer s.lockFiles(d)()
	f, err := os.Open(s.path(manifestsDir, d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("manifest %s: %w", d, ErrNotFound)
	}
	if err != nil {
		return nil, err
	}
	encoded, err := io.ReadAll(io.LimitReader(f, MaxManifestSize+1))
	if err := errors.Join(err, f.Close()); err != nil && !errors.Is(err, syscall.EIO) {
		return nil, err
	}
	if Sum(encoded) != d {
		return nil, errors.Join(fmt.Errorf("%w: manifest %s does not match its digest", ErrDamaged, d), s.setAside(manifestsDir, d))
	}
	return encoded, nil
}

// Manifest returns a manifest, which is the caller's to change.
func (s *Store) Manifest(d Digest) (*snapshotv1.Manifest, error) {
	encoded, err := s.ManifestBytes(d)
	if err != nil {
		return nil, err
	}
	m, err := ParseManifest(encoded)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d, err)
	}
	return m, nil
}

// member is one manifest of a closure.
type member struct {
	digest   Digest
	manifest *snapshotv1.Manifest // nil if it can't be read
}

// members lists root's closure, root last. It goes on past a manifest that it can't read.
func (s *Store) members(root Digest) ([]member, error) {
	var members []member
	var errs []error
	seen := map[Digest]bool{}
	var visit func(Digest)
	visit = func(d Digest) {
		if seen[d] {
			return
		}
		seen[d] = true
		m, err := s.Manifest(d)
		if d != root {
			err = asDamage("manifest", d, err)
		}
		errs = append(errs, err)
		for _, dep := range m.GetRequires() {
			visit(manifestOf(dep))
		}
		members = append(members, member{d, m})
	}
	visit(root)
	return members, errors.Join(errs...)
}

// Closure lists a manifest after all that it requires, each once. With [ErrDamaged] it still
// returns the manifests that can be read.
func (s *Store) Closure(d Digest) ([]Digest, error) {
	members, err := s.members(d)
	var digests []Digest
	for _, m := range members {
		if m.manifest != nil {
			digests = append(digests, m.digest)
		}
	}
	return digests, err
}

// Check tells whether the store has every part of a manifest's closure. It reads no chunk, so it
// knows only of the corruption that a read has met. The manifest's own absence is [ErrNotFound].
func (s *Store) Check(d Digest) error {
	members, err := s.members(d)
	if err != nil {
		return err
	}
	for _, m := range members {
		for _, c := range Chunks(m.manifest) {
			_, exists, err := sizeOf(s.path(chunksDir, c))
			if err != nil {
				return err
			}
			if !exists {
				return asDamage("chunk", c, ErrNotFound)
			}
		}
	}
	return nil
}

// Verify reads a manifest's whole closure and sets aside all that is corrupt, so that one
// [Lease.Fetch] mends it. It uses one core.
func (s *Store) Verify(ctx context.Context, d Digest) error { return s.verify(ctx, d, true) }

// VerifyOwn is [Store.Verify] that only checks what the manifest requires, without reading it. With
// [Store.Closure], it lets a scrub read once what many manifests share.
func (s *Store) VerifyOwn(ctx context.Context, d Digest) error { return s.verify(ctx, d, false) }

func (s *Store) verify(ctx context.Context, d Digest, closure bool) error {
	lease := s.Begin()
	defer lease.Close()
	if err := lease.Hold(d); err != nil {
		return err
	}
	members, first := s.members(d)
	if !closure {
		members = members[len(members)-1:]
	}
	plain := newBuffer()
	defer plain.free()
	seen := map[chunk]bool{}
	for _, m := range members {
		for _, f := range m.manifest.GetFiles() {
			for _, c := range chunksOf(f) {
				if err := ctx.Err(); err != nil {
					return err
				}
				if seen[c] {
					continue
				}
				seen[c] = true
				if _, err := s.readPart(c, plain); first == nil {
					first = err
				}
			}
		}
	}
	if first != nil {
		return first
	}
	// A chunk that is only staged reads well, but is not durable.
	return s.Check(d)
}

// StoredBytes returns the compressed size of those of a manifest's own chunks that the store has.
func (s *Store) StoredBytes(d Digest) (int64, error) {
	m, err := s.Manifest(d)
	if err != nil {
		return 0, err
	}
	var total int64
	for _, c := range Chunks(m) {
		size, _, err := sizeOf(s.path(chunksDir, c))
		if err != nil {
			return 0, err
		}
		total += size
	}
	return total, nil
}
