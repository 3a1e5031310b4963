package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

func TestALargePoolsHeartbeatsSeldomWakeTheListeners(t *testing.T) {
	l, now := newLedger(t, "10.0.0.0/16"), time.Now()
	l.config.Now = func() time.Time { return now }
	var s *Session
	for i := range 200 {
		s = connect(l, fmt.Sprint("host-", i), 5)
	}
	woken := 0
	l.Listen(Listener{Host: func(string) { woken++ }})
	for range 30 {
		now = now.Add(time.Second)
		s.Observe(&hostv1.WatchResponse{Capacity: capacity(1, 0, 5)})
	}
	assert.Equal(t, 3, woken)

	s.Observe(&hostv1.WatchResponse{Capacity: capacity(2, 0, 6)})
	assert.Equal(t, 4, woken, "a change does not wait")
	assert.EqualValues(t, 6, l.Host("host-199").Capacity.GetOffered().GetPods())
}
