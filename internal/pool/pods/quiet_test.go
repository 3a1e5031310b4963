package pods

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/internal/pool/work"
)

func TestStepsTowardsReadyGoUnwrittenForLongerUnderABacklog(t *testing.T) {
	now, queue := time.Now(), work.NewQueue[types.UID]()
	defer queue.ShutDown()
	left := func(admittedAgo time.Duration) time.Duration {
		noted := &memo{placedAt: now.Add(-time.Minute), admittedAt: now.Add(-admittedAgo)}
		return (&pass{Reconciler: &Reconciler{queue: queue}, memo: noted, situation: situation{now: now}}).quietLeft()
	}
	assert.Equal(t, quietStart, left(0), "the wait for a worker does not count")
	assert.Zero(t, left(quietStart))

	queue.Add("another")
	assert.Equal(t, quietStart, left(2*time.Second))
	assert.Zero(t, left(busyQuietStart))
}
