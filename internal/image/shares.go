package image

import (
	"context"
	"sync"
)

// pullsPerOwner leaves a build to others, however slow the registries that one pod names.
const pullsPerOwner = parallelBuilds - 1

// shares limits the pulls that each owner has under way. The zero value is ready.
type shares struct {
	mu      sync.Mutex
	byOwner map[string]*share
}

type share struct {
	slots chan struct{}
	// users have a slot or wait for one.
	users int
}

func (s *shares) enter(ctx context.Context, owner string) (leave func(), err error) {
	own := s.count(owner, 1)
	select {
	case own.slots <- struct{}{}:
		return func() {
			<-own.slots
			s.count(owner, -1)
		}, nil
	case <-ctx.Done():
		s.count(owner, -1)
		return nil, ctx.Err()
	}
}

func (s *shares) count(owner string, change int) *share {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byOwner == nil {
		s.byOwner = map[string]*share{}
	}
	own := s.byOwner[owner]
	if own == nil {
		own = &share{slots: make(chan struct{}, pullsPerOwner)}
		s.byOwner[owner] = own
	}
	if own.users += change; own.users == 0 {
		delete(s.byOwner, owner)
	}
	return own
}
