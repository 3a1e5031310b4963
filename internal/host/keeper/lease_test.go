package keeper

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
)

// expectPauseIn checks the instant at which the VMs are stopped.
func (f *fixture) expectPauseIn(left time.Duration) {
	f.t.Helper()
	assert.Equal(f.t, f.now()+left, f.vmsNow().limit, "what the kernel is told")
	f.pass(left - 1)
	assert.False(f.t, f.vmsNow().stopped, "just before the deadline")
	f.pass(1)
	assert.True(f.t, f.vmsNow().stopped, "at the deadline")
}

func TestALeaseCountsFromTheAsk(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.give(offer(5, lease, witnesses(4)...))
		f.pass(5 * time.Second)
		s := f.renew()
		early := s.ask()
		f.pass(3 * time.Second)
		s.send(&keeperv1.Grant{Ask: early.Number, Epoch: 1, Serial: 5})
		for _, worthless := range []*keeperv1.Grant{
			{Ask: s.ask().Number + 1, Serial: 5},
			{Ask: s.ask().Number, Serial: 6},
			{Ask: s.ask().Number, Serial: 4, Terms: offer(4, time.Hour)},
		} {
			worthless.Epoch = 1
			s.send(worthless)
		}
		f.expectPauseIn(lease - 3*time.Second)
		assert.True(t, s.ask().Paused)

		// The slot of that ask is another's by now.
		f.pass(2 * openAsks * time.Second)
		s.send(&keeperv1.Grant{Ask: early.Number, Epoch: 1, Serial: 5})
		assert.True(t, f.vmsNow().stopped)
		s.send(&keeperv1.Grant{Ask: s.ask().Number, Epoch: 1, Serial: 5})
		assert.False(t, f.vmsNow().stopped)
		assert.False(t, s.ask().Paused, "the leader hears at once")
		assert.NoError(t, s.end())
	})
}

func TestAHostWithoutWitnessesNeverPauses(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.pass(time.Hour)
		f.give(offer(1, lease))
		f.pass(time.Hour)
		assert.Equal(t, fakeVMs{}, f.vmsNow())

		f.give(offer(2, lease, witnesses(2)...))
		f.expectPauseIn(lease)
		f.give(offer(3, lease))
		f.pass(time.Hour)
		assert.Equal(t, fakeVMs{pauses: 1}, f.vmsNow())
	})
}

func TestHalfOfTheWitnessesRenew(t *testing.T) {
	for count, needed := range map[int]int{2: 1, 3: 2, 4: 2} {
		withKeeper(t, func(t *testing.T, f *fixture) {
			vouching := func(number int) map[string]time.Duration {
				delays := map[string]time.Duration{}
				for _, w := range witnesses(number) {
					delays[w.Name] = 1500 * time.Millisecond
				}
				return delays
			}
			for range 10 {
				f.give(offer(1, lease, witnesses(count)...))
				f.pass(2 * time.Second)
			}
			assert.Zero(t, f.setWitnesses(vouching(needed)), "calls while the leader grants")
			f.pass(10 * time.Minute)
			assert.Zero(t, f.vmsNow().pauses)

			// A round has just begun, and the lease counts from then, not from its answers.
			f.setWitnesses(vouching(needed - 1))
			f.pass(2 * time.Second)
			f.expectPauseIn(lease - 2*time.Second)
			f.pass(time.Minute)
			f.setWitnesses(vouching(needed))
			f.pass(3 * time.Second)
			assert.False(t, f.vmsNow().stopped)
		})
	}
}

func TestNewTermsEndAllThatTheOldOnesGave(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.setWitnesses(map[string]time.Duration{"w1": 2 * time.Second})
		f.give(offer(1, time.Minute, witnesses(2)...))
		f.pass(10 * time.Second)
		f.setWitnesses(nil)
		f.give(offer(2, 8*time.Second, witnesses(2)...))
		assert.Equal(t, uint64(2), f.nextAsk().Serial)
		f.expectPauseIn(8 * time.Second)
		f.restart()
		assert.True(t, f.vmsNow().stopped)
	})
}

func TestADeposedLeaderRenewsNothing(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.give(offer(1, lease, witnesses(2)...))
		require.NoError(t, f.grantOnce(&keeperv1.Grant{Epoch: 7, Serial: 1}))
		f.restart()
		f.pass(time.Second)
		assert.Equal(t, codes.FailedPrecondition, status.Code(f.grantOnce(&keeperv1.Grant{Epoch: 6, Serial: 1})))
		f.expectPauseIn(lease - time.Second)
	})
}

func TestVMsThatHostdStoppedRunOnOnlyUnderALease(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.give(offer(1, lease, witnesses(2)...))
		f.mu.Lock()
		f.fake.stopped = true
		f.mu.Unlock()
		f.answer(question{Recheck: true})
		f.expectPauseIn(lease)
		f.answer(question{Recheck: true})
		assert.True(t, f.vmsNow().stopped)
	})
}

func TestAKeeperIsAbandonedOnlyWithNoVMAndNoCaller(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.pass(abandonedAfter)
		assert.False(t, f.abandoned())
		f.mu.Lock()
		f.fake.none = true
		f.mu.Unlock()
		assert.True(t, f.abandoned())
		for _, call := range []func(){func() { f.give(offer(1, lease)) }, func() { _ = f.vouchFor("a", 0) }} {
			call()
			f.pass(abandonedAfter - 1)
			assert.False(t, f.abandoned())
			f.pass(1)
			assert.True(t, f.abandoned())
		}
	})
}

func TestBadTermsAreRefused(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		for want, spoil := range map[string]func(*keeperv1.Terms){
			"no serial":              func(t *keeperv1.Terms) { t.Serial = 0 },
			"different serials":      func(t *keeperv1.Terms) { t.Serial = 2 },
			"not 0s":                 func(t *keeperv1.Terms) { t.Duration = nil },
			"at most 16 witnesses":   func(t *keeperv1.Terms) { t.Witnesses = offer(1, lease, witnesses(17)...).Witnesses },
			"named twice":            func(t *keeperv1.Terms) { t.Witnesses[1].Name = "w1" },
			"not the name of a host": func(t *keeperv1.Terms) { t.Witnesses[1].Name = "" },
			"not an IP address":      func(t *keeperv1.Terms) { t.Witnesses[1].Address = "w2:7446" },
			"the key of witness w2":  func(t *keeperv1.Terms) { t.Witnesses[1].KeyFingerprint = "" },
		} {
			sent := offer(1, lease, witnesses(2)...)
			spoil(sent)
			err := f.grantOnce(&keeperv1.Grant{Epoch: 1, Serial: 1, Terms: sent})
			assert.Equal(t, codes.InvalidArgument, status.Code(err), want)
			assert.ErrorContains(t, err, want)
		}
		newer := offer(1, lease)
		newer.ProtoReflect().SetUnknown([]byte{15 << 3, 1})
		assert.ErrorContains(t, f.grantOnce(&keeperv1.Grant{Epoch: 1, Serial: 1, Terms: newer}), "does not know")
		assert.Zero(t, f.nextAsk().Serial)
	})
}

func TestTheLeaderHearsOfWitnessesThatCannotBeReached(t *testing.T) {
	withKeeper(t, func(t *testing.T, f *fixture) {
		f.setWitnesses(map[string]time.Duration{"w1": 0, "w3": 0})
		f.give(offer(1, time.Hour, witnesses(3)...))
		f.pass(probeInterval + vouchTimeout)
		assert.Empty(t, f.nextAsk().UnreachableWitnesses, "after one miss")
		f.pass(probeInterval)
		assert.Equal(t, []string{"w2"}, f.nextAsk().UnreachableWitnesses)
		f.setWitnesses(map[string]time.Duration{"w1": 0, "w2": 0, "w3": 0})
		f.pass(probeInterval)
		assert.Empty(t, f.nextAsk().UnreachableWitnesses)
	})
}
