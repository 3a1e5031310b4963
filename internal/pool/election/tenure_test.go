package election

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

type requestLog []string

func (l *requestLog) RoundTrip(request *http.Request) (*http.Response, error) {
	*l = append(*l, request.Method)
	return httptest.NewRecorder().Result(), nil
}

func TestAThawedTermChangesNothingBeforeItsContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lock := newLock(Config{Client: pooltest.NewKube(), Namespace: "ns", Name: "pool", LeaseDuration: leaseDuration}, "a")
		held := resourcelock.LeaderElectionRecord{HolderIdentity: "a"}
		require.NoError(t, lock.Create(t.Context(), held))
		term := context.WithValue(t.Context(), lockKey{}, lock)

		var sent requestLog
		send := func(ctx context.Context, method string) error {
			response, err := GuardWrites(&sent).RoundTrip(httptest.NewRequestWithContext(ctx, method, "/", nil))
			if err != nil {
				return err
			}
			return response.Body.Close()
		}
		events := record.NewFakeRecorder(10)
		recorder := GuardEvents(term, events)
		require.NoError(t, send(term, http.MethodPatch))
		recorder.Event(&corev1.Pod{}, corev1.EventTypeNormal, "Before", "")

		time.Sleep(leaseDuration)
		assert.False(t, Holds(term))
		assert.ErrorIs(t, send(term, http.MethodPut), ErrNotLeading)
		assert.NoError(t, send(term, http.MethodGet))
		assert.NoError(t, send(t.Context(), http.MethodPost), "a standby's own work")
		assert.Equal(t, requestLog{http.MethodPatch, http.MethodGet, http.MethodPost}, sent)
		recorder.Eventf(&corev1.Pod{}, corev1.EventTypeNormal, "After", "")
		assert.Len(t, events.Events, 1)

		// Another replica may have had a whole term meanwhile, and left the Lease vacant.
		require.NoError(t, lock.Update(t.Context(), held))
		assert.False(t, Holds(term), "after a late renewal")
	})
}

func TestATermHoldsWhileItIsRenewed(t *testing.T) {
	inContest(t, func(c *contest) {
		c.join("a")
		first := c.nextTerm()
		time.Sleep(time.Minute)
		assert.True(c, Holds(first.ctx))
		c.outage.Store(true)
		time.Sleep(leaseDuration)
		assert.False(c, Holds(context.WithoutCancel(first.ctx)))
	})
}
