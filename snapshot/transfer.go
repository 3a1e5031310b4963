package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// With two, a remote's link is busy while a chunk is verified and between requests.
	requestsPerRemote = 2
	maxBatch          = 32
	// hedgeAfter is how long a request may be silent before other remotes are asked for its chunks too.
	hedgeAfter = 500 * time.Millisecond
)

// transfer gets one manifest's missing chunks from one tier of remotes.
type transfer struct {
	*fetch
	of    Digest
	batch int
	// stop ends every request: with nil when nothing is missing, or with this host's own failure.
	stop func(error)

	state    sync.Mutex
	wanted   []*wanted
	left     int
	failures []error
	// changed is closed and replaced when a request ends.
	changed chan struct{}
}

type wanted struct {
	digest  Digest
	arrived bool
	// asked has the remotes that are being asked for it or have answered without it.
	asked []*source
	// request is the latest to ask for it, while that lasts.
	request *request
}

type source struct {
	remote       *contact
	dead, blamed bool
}

type request struct {
	source *source
	chunks []Digest
	// pending has the chunks that it has not answered.
	pending map[Digest]*wanted
	heard   time.Time
}

func newTransfer(f *fetch, manifest Digest, missing []Digest) *transfer {
	t := &transfer{fetch: f, of: manifest, left: len(missing), changed: make(chan struct{})}
	for _, d := range missing {
		t.wanted = append(t.wanted, &wanted{digest: d})
	}
	return t
}

// run returns when the remotes have nothing more to give. A fallback gets one request for all,
// which it can serve in one pass over an archive.
func (t *transfer) run(ctx context.Context, remotes []*contact, fallback bool) error {
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	var failure error
	var once sync.Once
	t.stop = func(err error) {
		once.Do(func() { failure = err })
		cancel()
	}
	requests := requestsPerRemote
	t.batch = min(t.left/max(len(remotes)*requests, 1)+1, maxBatch)
	if fallback {
		requests, t.batch = 1, t.left
	}
	var working sync.WaitGroup
	for _, remote := range remotes {
		src := &source{remote: remote}
		for range requests {
			working.Go(func() {
				for r := t.next(running, src); r != nil; r = t.next(running, src) {
					t.finish(r, t.ask(running, r))
				}
			})
		}
	}
	working.Wait()
	return errors.Join(failure, ctx.Err())
}

// next waits for chunks to ask src for. It returns nil once there will be none.
func (t *transfer) next(ctx context.Context, src *source) *request {
	for ctx.Err() == nil {
		r, changed := t.claim(src, time.Now())
		if r != nil || changed == nil {
			return r
		}
		select {
		case <-changed:
		case <-time.After(hedgeAfter / 4):
		case <-ctx.Done():
		}
	}
	return nil
}

// claim returns a request, or a channel if other requests may yet leave something for src.
func (t *transfer) claim(src *source, now time.Time) (*request, <-chan struct{}) {
	t.state.Lock()
	defer t.state.Unlock()
	if src.dead {
		return nil, nil
	}
	for len(t.wanted) > 0 && t.wanted[0].arrived {
		t.wanted = t.wanted[1:]
	}
	var free, slow []*wanted
	var changed chan struct{}
	for _, w := range t.wanted {
		switch {
		case w.arrived || slices.Contains(w.asked, src):
		case w.request == nil:
			free = append(free, w)
		case now.Sub(w.request.heard) >= hedgeAfter:
			slow = append(slow, w)
		default:
			changed = t.changed
		}
		if len(free) == t.batch {
			break
		}
	}
	// Asking twice comes last, since the slow link may be this host's own.
	if len(free) == 0 {
		free = slow[:min(len(slow), t.batch)]
	}
	if len(free) == 0 {
		return nil, changed
	}
	r := &request{source: src, pending: map[Digest]*wanted{}, heard: now}
	for _, w := range free {
		w.asked, w.request = append(w.asked, src), r
		r.chunks, r.pending[w.digest] = append(r.chunks, w.digest), w
	}
	return r, nil
}

func (t *transfer) ask(ctx context.Context, r *request) error {
	remote, patience := r.source.remote, t.options.Patience
	return remote.call(ctx, patience, func(ctx context.Context, silence *time.Timer) error {
		return remote.Chunks(ctx, t.of, r.chunks, func(d Digest, compressed []byte) error {
			// A slow disk here is not the remote's fault.
			silence.Stop()
			defer silence.Reset(patience)
			return t.receive(r, d, compressed)
		})
	})
}

func (t *transfer) receive(r *request, d Digest, compressed []byte) error {
	t.state.Lock()
	w := r.pending[d]
	delete(r.pending, d)
	r.heard = time.Now()
	t.state.Unlock()
	if w == nil {
		return fmt.Errorf("it sent chunk %s unasked", d)
	}

	plain := newBuffer()
	_, err := t.store.codec.expand(d, compressed, plain)
	plain.free()
	if err != nil {
		t.count(FetchStats{Rejected: 1})
		t.state.Lock()
		defer t.state.Unlock()
		t.blame(r.source, fmt.Errorf("its chunk %s is corrupt: %w", d, err))
		w.release(r)
		return nil
	}
	if _, err := t.store.stage(d, compressed); err != nil {
		t.stop(err)
		return err
	}

	t.state.Lock()
	defer t.state.Unlock()
	r.heard = time.Now()
	if !w.arrived {
		w.arrived = true
		t.count(FetchStats{Chunks: 1, Bytes: int64(len(compressed))})
		if t.left--; t.left == 0 {
			t.stop(nil)
		}
	}
	return nil
}

func (w *wanted) release(r *request) {
	if w.request == r {
		w.request = nil
	}
}

// finish frees what a request left unanswered. A remote that broke off is asked again for as long
// as each request gets somewhere.
func (t *transfer) finish(r *request, err error) {
	t.state.Lock()
	defer t.state.Unlock()
	if err != nil && len(r.pending) == len(r.chunks) {
		r.source.dead = true
		t.blame(r.source, err)
	}
	for _, w := range r.pending {
		w.release(r)
		if err != nil {
			w.asked = slices.DeleteFunc(w.asked, func(s *source) bool { return s == r.source })
		}
	}
	close(t.changed)
	t.changed = make(chan struct{})
}

// blame keeps each remote's first failure.
func (t *transfer) blame(src *source, err error) {
	if !src.blamed {
		src.blamed = true
		t.failures = append(t.failures, src.remote.blame(err))
	}
}

func (t *transfer) missing() []Digest {
	var missing []Digest
	for _, w := range t.wanted {
		if !w.arrived {
			missing = append(missing, w.digest)
		}
	}
	return missing
}
