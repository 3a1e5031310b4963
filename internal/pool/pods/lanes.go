package pods

import (
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/pool/work"
)

// expressTime keeps a pod that never gets Ready from staying ahead of all others.
const expressTime = 30 * time.Second

// starting has the pods that this term has placed and that are not yet Ready.
type starting struct {
	mu       sync.Mutex
	placedAt map[types.UID]time.Time
}

func (s *starting) add(uid types.UID, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.placedAt == nil {
		s.placedAt = map[types.UID]time.Time{}
	}
	s.placedAt[uid] = now
}

func (s *starting) remove(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.placedAt, uid)
}

// laneOf has starts finished before more are begun, or in a backlog each step of a pod would wait for all
// other pods. Pending pods have a lane too, or a new leader would get to them only after the running ones.
func (s *starting) laneOf(uid types.UID, pod *corev1.Pod, now time.Time) work.Lane {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case now.Sub(s.placedAt[uid]) < expressTime:
		return work.ExpressLane
	case pod != nil && pod.Status.Phase == corev1.PodPending:
		return work.FirstLane
	}
	return work.SecondLane
}
