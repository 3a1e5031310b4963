package leases

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/vmhosts/vmhoststest"
)

var staleVM = &hostv1.PodReport{Uid: "stale", Generation: 1}

func inPool(t *testing.T, test func(*pool)) {
	synctest.Test(t, func(t *testing.T) { test(newPool(t)) })
}

func TestAKeeperGetsTheRecordedTermsAndRenewalsCallNoAPI(t *testing.T) {
	inPool(t, func(p *pool) {
		time.Sleep(5 * time.Second)
		before, recorded := p.keepers["h1"].state(), p.vmHost("h1").Status.Lease
		require.Len(p, recorded.Terms, 1)
		assert.EqualValues(p, recorded.Terms[0].Serial, before.serial)
		assert.Equal(p, DefaultDuration, before.terms.GetDuration().AsDuration())
		assert.Equal(p, "192.0.2.1:7446", before.terms.GetWitnesses()[0].GetAddress())
		assert.Equal(p, "key of h3", before.terms.GetWitnesses()[1].GetKeyFingerprint())
		assert.Empty(p, p.ledger.Host("h1").Obstacle)
		assert.Nil(p, p.vmHost("foreign").Status.Lease)

		p.edit("h1", func(host *v1alpha1.VMHost) { host.Status.Snapshots++ })
		p.api.ClearActions()
		time.Sleep(time.Minute)
		after := p.keepers["h1"].state()
		assert.InDelta(p, 60, after.grants-before.grants, 1)
		assert.EqualValues(p, 7, after.grant.GetEpoch())
		assert.Nil(p, after.grant.GetTerms())
		assert.Nil(p, after.grant.GetDenials())
		assert.Empty(p, p.api.Actions())
	})
}

func TestACutHostIsGivenUpAndComesBackEmpty(t *testing.T) {
	inPool(t, func(p *pool) {
		p.cut("h1")
		assert.InDelta(p, 33, p.await("h1", ReasonExpired).Seconds(), 1.5)
		before := p.keepers["h1"].state()
		assert.Positive(p, before.redials)
		assert.Equal(p, before.serial, p.keepers["h2"].state().denied["h1"])

		p.heal("h1", staleVM)
		p.keepers["h3"].with(func(s *keeperState) { s.wantsDenials = true })
		time.Sleep(time.Minute)
		assert.Equal(p, map[string]uint64{"h1": before.serial}, p.keepers["h3"].state().grant.GetDenials().GetSerials())
		assert.Equal(p, before.grants, p.keepers["h1"].state().grants)
		assert.Equal(p, ledger.NoLease, p.ledger.Host("h1").Obstacle)
		assert.EqualValues(p, 1, testutil.ToFloat64(p.controller.metrics.leases.WithLabelValues(ReasonExpired)))

		p.hostds["h1"].Removed("stale", 1, nil)
		p.await("h1", ReasonWitnessed)
		assert.Empty(p, p.ledger.Host("h1").Obstacle)
	})
}

func TestNothingFollowsFromAWriteThatHasNotLanded(t *testing.T) {
	inPool(t, func(p *pool) {
		p.api.lose(true, false)
		p.cut("h1")
		assert.LessOrEqual(p, p.await("h1", ReasonSilent), silentAfter+time.Second)
		time.Sleep(time.Minute)
		assert.Empty(p, p.keepers["h2"].state().denied)

		p.api.lose(false, false)
		p.await("h1", ReasonRevoked)
		p.api.lose(true, false)
		time.Sleep(time.Minute)
		assert.False(p, p.lease("h1").GivenUp)

		grants := p.keepers["h1"].state().grants
		p.heal("h1", staleVM)
		time.Sleep(time.Minute)
		assert.Equal(p, grants, p.keepers["h1"].state().grants)
		p.api.lose(false, false)
		p.await("h1", ReasonWitnessed)
	})
}

func TestAWriteWhoseReplyIsLostIsReadBack(t *testing.T) {
	inPool(t, func(p *pool) {
		p.api.lose(false, true)
		p.cut("h1")
		assert.Less(p, p.await("h1", ReasonExpired), 36*time.Second)
	})
}

func TestANewLeaderTrustsNoCacheAndOverwritesNoRival(t *testing.T) {
	inPool(t, func(p *pool) {
		p.resign()
		p.informer = vmhosts.NewInformer(vmhoststest.NewClient(p.vmHost("h1"), p.vmHost("h2"), p.vmHost("h3")), "ours")
		go p.informer.RunWithContext(p.Context())
		expire := func(host *v1alpha1.VMHost) { host.Status.Lease.State = v1alpha1.LeaseExpired }
		p.edit("h1", expire)
		grants := p.keepers["h1"].state().grants
		p.elect()
		p.startHostd("h1", staleVM)
		assert.True(p, p.lease("h1").GivenUp)
		time.Sleep(time.Minute)
		assert.Equal(p, grants, p.keepers["h1"].state().grants)

		// The cache never shows this, so the leader learns of it when it next has something to write.
		p.startHostd("h2", staleVM)
		p.edit("h2", expire)
		p.keepers["h2"].with(func(s *keeperState) { s.serial = 0; s.terms = nil })
		p.await("h2", ReasonExpired)
		assert.Equal(p, v1alpha1.LeaseExpired, p.vmHost("h2").Status.Lease.State)
	})
}

func TestALeaderThatCannotReadTheLeasesDoesNotStart(t *testing.T) {
	_, err := New(t.Context(), Config{Hosts: unlistable{}})
	assert.ErrorIs(t, err, errCut)
}

type unlistable struct{ vmhosts.Client }

func (unlistable) List(context.Context, metav1.ListOptions) (*v1alpha1.VMHostList, error) {
	return nil, errCut
}

func TestABlindLeaderSaysSoAndStillTakesTheOperatorsWord(t *testing.T) {
	inPool(t, func(p *pool) {
		p.cut("h1")
		p.cut("h2")
		assert.Equal(p, "Warning LeaderBlind The leader has lost sight of 2 of 3 hosts, and gives up no pods", <-p.events.Events)
		time.Sleep(2 * time.Minute)
		assert.Equal(p, ReasonLeaderBlind, p.lease("h1").Reason)
		assert.EqualValues(p, 1, testutil.ToFloat64(p.controller.metrics.blind))

		p.edit("h1", func(host *v1alpha1.VMHost) { host.Spec.Dead = true })
		assert.Less(p, p.await("h1", ReasonDeclaredDead), time.Second)
		assert.Contains(p, <-p.events.Events, "LeaderSighted")
	})
}

func TestADeletedHostGetsNoMoreGrantsAndIsDenied(t *testing.T) {
	inPool(t, func(p *pool) {
		require.NoError(p, p.api.Delete(p.Context(), "h1", metav1.DeleteOptions{}))
		p.await("h2", ReasonUnfenced)
		before := p.keepers["h1"].state()
		time.Sleep(time.Minute)
		assert.Equal(p, before.grants, p.keepers["h1"].state().grants)
		assert.Equal(p, before.serial, p.keepers["h3"].state().denied["h1"])
		assert.Zero(p, p.lease("h1"))
	})
}

func TestAnImpossibleSerialIsNotRecorded(t *testing.T) {
	inPool(t, func(p *pool) {
		time.Sleep(5 * time.Second)
		before := p.vmHost("h1").Status.Lease
		p.keepers["h1"].with(func(s *keeperState) { s.serial = math.MaxUint64 })
		p.await("h1", ReasonKeeperUnreachable)
		assert.Equal(p, before, p.vmHost("h1").Status.Lease)
	})
}
