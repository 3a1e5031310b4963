package probe

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/durationpb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/podclock"
)

// The probe is due at 10s, 20s and so on by the pod's clock, and always times out after a second.
func TestOnlyFailuresAwayFromAFreezeCount(t *testing.T) {
	for name, c := range map[string]struct {
		freezeAt, suspendedFor time.Duration
		want                   string
	}{
		"between probes":         {freezeAt: time.Second, want: "probe 1h0m10s, warn, settled"},
		"during a probe":         {freezeAt: 10500 * time.Millisecond, want: "probe 10s, probe 1h0m20s, warn, settled"},
		"shortly before a probe": {freezeAt: 9 * time.Second, want: "probe 1h0m10s, probe 1h0m20s, warn, settled"},
		"suspended":              {freezeAt: time.Second, suspendedFor: 25 * time.Second, want: "probe 1h0m30s, warn, settled"},
	} {
		synctest.Test(t, func(t *testing.T) {
			clock, began, got := &podclock.Clock{}, time.Now(), ""
			time.AfterFunc(c.freezeAt, clock.Stop)
			time.AfterFunc(c.freezeAt+time.Hour, clock.Resume)
			exec := func([]string) (func(context.Context) (int32, string, error), error) {
				got += fmt.Sprintf("probe %s, ", time.Since(began))
				return func(ctx context.Context) (int32, string, error) {
					<-ctx.Done()
					return 0, "", ctx.Err()
				}, nil
			}
			Watch{
				Target: Target{Exec: exec, Clock: clock}, Kind: Liveness, StartedAt: began,
				Probe:     &podv1.Probe{Action: &podv1.Action{Kind: &podv1.Action_Exec_{Exec: &podv1.Action_Exec{}}}, FailureThreshold: 1},
				Suspended: func() bool { return clock.Now().Sub(began) < c.suspendedFor },
				Warn:      func(string, string) { got += "warn, " },
			}.Run(t.Context(), func(bool) bool {
				got += "settled"
				return false
			})
			assert.Equal(t, c.want, got, name)
		})
	}
}

func TestSleepHookLeavesOutAFreeze(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		target, began := Target{Clock: &podclock.Clock{}}, time.Now()
		time.AfterFunc(time.Second, target.Clock.Stop)
		time.AfterFunc(time.Second+time.Hour, target.Clock.Resume)
		assert.NoError(t, target.RunHook(t.Context(), &podv1.Action{Kind: &podv1.Action_Sleep{Sleep: durationpb.New(time.Minute)}}))
		assert.Equal(t, time.Hour+time.Minute, time.Since(began))
	})
}

func TestHTTPHookThatAFreezeBrokeIsSentAgain(t *testing.T) {
	target := Target{Address: loopback.Address, Clock: &podclock.Clock{}}
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		if calls.Add(1) == 1 {
			target.Clock.Stop()
			target.Clock.Resume()
		}
		panic(http.ErrAbortHandler)
	}))
	defer server.Close()
	assert.Error(t, target.RunHook(t.Context(), get(&podv1.Action_HTTP{Port: portOf(server.Listener)})))
	assert.EqualValues(t, 2, calls.Load())
}
