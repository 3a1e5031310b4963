package snapshot

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// Remote is a place to fetch from. Nothing that it returns is trusted. Its methods are called
// concurrently, and must return soon after their context ends. If it is a [fmt.Stringer], errors name it so.
type Remote interface {
	// Manifest returns an encoded manifest, of at most [MaxManifestSize].
	Manifest(ctx context.Context, d Digest) ([]byte, error)
	// Chunks calls yield with the compressed form of those of the chunks that it has: one at a time,
	// each once, in any order. They are some of [Chunks] of the manifest, in that order. It stops
	// if yield fails, and yield does not keep the bytes.
	Chunks(ctx context.Context, manifest Digest, chunks []Digest, yield func(d Digest, compressed []byte) error) error
}

// AsRemote returns the store as a source for another.
func (s *Store) AsRemote() Remote { return storeRemote{s} }

type storeRemote struct{ store *Store }

func (r storeRemote) String() string { return r.store.dir }

func (r storeRemote) Manifest(_ context.Context, d Digest) ([]byte, error) {
	return r.store.ManifestBytes(d)
}

func (r storeRemote) Chunks(ctx context.Context, _ Digest, chunks []Digest, yield func(Digest, []byte) error) error {
	for _, d := range chunks {
		if err := ctx.Err(); err != nil {
			return err
		}
		compressed, err := r.store.CompressedChunk(d)
		if lost(err) {
			continue
		}
		if err == nil {
			err = yield(d, compressed)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var errSilent = errors.New("it sent nothing in time")

// contact is a remote in one fetch.
type contact struct {
	Remote
	// silent saves waiting for a dead remote again for each manifest of a closure.
	silent atomic.Bool
}

func contacts(remotes ...Remote) []*contact {
	all := make([]*contact, len(remotes))
	for i, remote := range remotes {
		all[i] = &contact{Remote: remote}
	}
	return all
}

// call runs a request that is cancelled when silence fires. The request resets that as it hears.
func (c *contact) call(ctx context.Context, patience time.Duration, request func(ctx context.Context, silence *time.Timer) error) error {
	if c.silent.Load() {
		return errSilent
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(patience, func() { cancel(errSilent) })
	defer silence.Stop()
	err := request(ctx, silence)
	if err != nil && errors.Is(context.Cause(ctx), errSilent) {
		c.silent.Store(true)
		return errSilent
	}
	return err
}

// blame names the remote that an error came from.
func (c *contact) blame(err error) error {
	if named, ok := c.Remote.(fmt.Stringer); ok {
		return fmt.Errorf("%s: %w", named, err)
	}
	return err
}
