package election

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/leaderelection/resourcelock"

	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

const leaseDuration = 5 * time.Second

type term struct {
	replica string
	epoch   uint64
	ctx     context.Context
	resign  chan<- error
}

// contest runs on the simulated clock of a synctest bubble, so the times that it checks are exact.
type contest struct {
	*testing.T
	kube    *fake.Clientset
	terms   chan term
	leaders atomic.Int32
	outage  atomic.Bool
}

func inContest(t *testing.T, test func(*contest)) {
	// One of the default handlers sleeps by the real clock.
	utilruntime.ErrorHandlers = nil
	synctest.Test(t, func(t *testing.T) {
		c := &contest{T: t, kube: pooltest.NewKube(), terms: make(chan term, 100)}
		c.kube.PrependReactor("*", "*", func(clienttesting.Action) (bool, runtime.Object, error) {
			return c.outage.Load(), nil, errors.New("the API server is away")
		})
		test(c)
	})
}

func (c *contest) join(replica string) (stop func()) {
	ctx, cancel := context.WithCancel(c.Context())
	config := Config{Client: c.kube, Namespace: "ns", Name: "pool", Replica: replica, LeaseDuration: leaseDuration, Logger: slog.New(slog.DiscardHandler)}
	var running sync.WaitGroup
	running.Go(func() {
		assert.NoError(c, Run(ctx, config, func(ctx context.Context, epoch uint64) error {
			assert.EqualValues(c, 1, c.leaders.Add(1), "leaders at one time")
			defer c.leaders.Add(-1)
			resign := make(chan error)
			c.terms <- term{replica, epoch, ctx, resign}
			select {
			case <-ctx.Done():
				return nil
			case err := <-resign:
				return err
			}
		}))
	})
	stop = func() { cancel(); running.Wait() }
	c.Cleanup(stop)
	return stop
}

func (c *contest) nextTerm() term {
	select {
	case next := <-c.terms:
		return next
	case <-time.After(time.Minute):
		require.FailNow(c, "nobody leads")
		return term{}
	}
}

func TestAStoppedLeaderHandsOverWithoutAPoll(t *testing.T) {
	inContest(t, func(c *contest) {
		stop := c.join("a")
		first := c.nextTerm()
		c.join("b")
		time.Sleep(time.Minute)
		require.NoError(c, first.ctx.Err())

		stopped := time.Now()
		stop()
		second := c.nextTerm()
		assert.Equal(c, "b", second.replica)
		assert.Greater(c, second.epoch, first.epoch)
		assert.Zero(c, time.Since(stopped))
	})
}

// renewAs writes the Lease as a replica that is no part of the contest.
func (c *contest) renewAs(holder string) {
	lock := newLock(Config{Client: c.kube, Namespace: "ns", Name: "pool", LeaseDuration: leaseDuration}, holder)
	write := lock.Update
	if _, _, err := lock.Get(c.Context()); err != nil {
		write = lock.Create
	}
	require.NoError(c, write(c.Context(), resourcelock.LeaderElectionRecord{
		HolderIdentity: holder, LeaseDurationSeconds: int(leaseDuration / time.Second), RenewTime: metav1.Now(),
	}))
}

func TestACrashedLeadersLeaseIsTakenTheMomentItLapses(t *testing.T) {
	inContest(t, func(c *contest) {
		c.renewAs("crashed")
		c.join("a")
		c.join("b")
		for range 20 {
			time.Sleep(leaseDuration / 10)
			c.renewAs("crashed")
		}
		crashed := time.Now()
		c.nextTerm()
		assert.Equal(c, leaseDuration, time.Since(crashed))
	})
}

func TestAStandbyWhoseWatchStallsTakesNoLiveLease(t *testing.T) {
	inContest(t, func(c *contest) {
		c.kube.PrependWatchReactor("leases", clienttesting.DefaultWatchReactor(watch.NewFake(), nil))
		c.renewAs("alive")
		c.join("a")
		for range 100 {
			time.Sleep(leaseDuration / 10)
			c.renewAs("alive")
		}
		assert.Empty(c, c.terms)
	})
}

func TestALeaderThatCannotRenewStopsInTimeAndCampaignsAgain(t *testing.T) {
	inContest(t, func(c *contest) {
		c.join("a")
		first := c.nextTerm()
		cut := time.Now()
		c.outage.Store(true)
		<-first.ctx.Done()
		assert.LessOrEqual(c, time.Since(cut), leaseDuration-time.Second)
		c.outage.Store(false)
		assert.Greater(c, c.nextTerm().epoch, first.epoch)
	})
}

func TestADeposedLeaderStopsAndLeavesItsSuccessorsLeaseAlone(t *testing.T) {
	inContest(t, func(c *contest) {
		stop := c.join("a")
		first := c.nextTerm()
		time.Sleep(time.Second + time.Millisecond)
		leases := c.kube.CoordinationV1().Leases("ns")
		lease, err := leases.Get(c.Context(), "pool", metav1.GetOptions{})
		require.NoError(c, err)
		lease.Spec.HolderIdentity = new("successor")
		_, err = leases.Update(c.Context(), lease, metav1.UpdateOptions{})
		require.NoError(c, err)

		synctest.Wait()
		assert.Error(c, first.ctx.Err())
		stop()
		lease, err = leases.Get(c.Context(), "pool", metav1.GetOptions{})
		require.NoError(c, err)
		assert.Equal(c, "successor", holderOf(lease))
	})
}

func TestTheEpochRisesAboveAHostsAndSurvivesADeletedLease(t *testing.T) {
	inContest(t, func(c *contest) {
		stop := c.join("a")
		const fromHost = 1 << 40
		c.nextTerm().resign <- &StaleEpoch{Host: "h", Highest: fromHost}
		assert.EqualValues(c, fromHost+1, c.nextTerm().epoch)
		stop()

		require.NoError(c, c.kube.CoordinationV1().Leases("ns").Delete(c.Context(), "pool", metav1.DeleteOptions{}))
		c.join("b")
		assert.EqualValues(c, fromHost+2, c.nextTerm().epoch)
	})
}

func TestNoEpochIsGivenWithoutTheLeaseOrFromANewerRecord(t *testing.T) {
	inContest(t, func(c *contest) {
		c.join("a")
		c.nextTerm()
		stalled := &candidate{Config: Config{Client: c.kube, Namespace: "ns", Name: "pool", LeaseDuration: leaseDuration}}
		_, err := stalled.nextEpoch(c.Context(), "stalled")
		assert.ErrorIs(c, err, errLeaseLost)

		newer := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "pool-epoch"}, Data: map[string]string{formatKey: "2", epochKey: "7"}}
		_, err = c.kube.CoreV1().ConfigMaps("ns").Update(c.Context(), newer, metav1.UpdateOptions{})
		require.NoError(c, err)
		_, err = stalled.nextEpoch(c.Context(), "stalled")
		assert.ErrorContains(c, err, `its format is "2"`)
	})
}
