package leases

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

// leaseAndMargin is the wait with the default lease.
const leaseAndMargin = 24500 * time.Millisecond

func TestRenewalsAndANewLeaderWriteNothing(t *testing.T) {
	w := newWorld(t, 6)
	w.stays("h1", ReasonWitnessed)
	w.elect(settings)
	assert.Zero(t, w.standing("h1"), "nothing is known before the keeper asks")
	w.stays("h1", ReasonWitnessed)
	assert.Empty(t, w.written)
	assert.Empty(t, w.denied)
	assert.Equal(t, w.now, w.machines["h1"].grantedAt)
}

func TestAHostTakesNoPodAndIsNeverGivenUpBeforeItHasStoredTerms(t *testing.T) {
	w := newWorld(t, 3)
	m := w.join("new")
	m.diskFull = true
	for w.standing("new").Reason != ReasonTermsNotStored {
		require.False(t, w.standing("new").Open)
		w.step()
	}
	m.cut()
	w.stays("new", ReasonSilent)

	m.heal()
	m.diskFull = false
	w.until("new", ReasonWitnessed)
	assert.True(t, w.standing("new").Open)
}

func TestASilentHostIsGivenUpAfterItsLeaseAndTheMargin(t *testing.T) {
	for hosts := 3; hosts <= 6; hosts++ {
		w := newWorld(t, hosts)
		w.machines["h1"].cut()
		assert.Equal(t, silentAfter, w.until("h1", ReasonRevoked))
		assert.True(t, w.standing("h1").Silent)
		assert.Empty(t, w.denied, "the record comes first")
		w.step()
		assert.Len(t, w.denied, min(4, hosts-1))
		assert.Equal(t, leaseAndMargin.Round(time.Second), w.until("h1", ReasonExpired))
		assert.True(t, w.standing("h1").GivenUp)
	}
}

func TestAHostThatIsHeardInAnyWayKeepsItsPods(t *testing.T) {
	for name, c := range map[string]struct {
		fault  func(*machine)
		reason string
		open   bool
	}{
		"hostd is down":           {func(m *machine) { m.hostd.Answers = false }, ReasonWitnessed, true},
		"only the leader is lost": {func(m *machine) { m.mute, m.hostd.Answers = true, false }, ReasonVouched, false},
		"its witnesses are lost":  {func(m *machine) { m.ask.Unreachable = []string{"h2", "h3"} }, ReasonWitnessesUnreachable, true},
		"one witness is lost":     {func(m *machine) { m.ask.Unreachable = []string{"h2", "no-witness"} }, ReasonWitnessed, true},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 3)
			c.fault(w.machines["h1"])
			for range 600 {
				w.step()
				require.False(t, w.standing("h1").Silent)
			}
			assert.Equal(t, c.reason, w.standing("h1").Reason)
			assert.Equal(t, c.open, w.standing("h1").Open)
			assert.Empty(t, w.written)
			assert.Empty(t, w.denied)
		})
	}
}

func TestAHostWhoseKeeperNobodyHearsIsSilentButKeepsItsPods(t *testing.T) {
	for hosts, pauses := range map[int]bool{2: false, 3: true} {
		w := newWorld(t, hosts)
		w.machines["h1"].mute, w.machines["h1"].lonely = true, true
		w.stays("h1", ReasonKeeperUnreachable)
		assert.Equal(t, pauses, w.standing("h1").Silent, "%d hosts", hosts)
		assert.Empty(t, w.written)
		assert.Empty(t, w.denied)
	}
}

func TestAHostThatReturnsSoonerGetsTermsThatNobodyHasDenied(t *testing.T) {
	w := newWorld(t, 3)
	m := w.machines["h1"]
	m.cut()
	w.until("h1", ReasonRevoked)
	w.pass(20 * time.Second)
	lastGrant := m.grantedAt

	m.heal()
	m.ask.Paused = true
	w.step()
	assert.Equal(t, lastGrant, m.grantedAt, "nothing is granted before the record says Held")
	assert.Len(t, m.Status.Lease.Terms, 2)
	w.step()
	assert.Greater(t, m.ask.Serial, w.denied["h2"]["h1"])
	assert.True(t, w.standing("h1").Silent, "its VMs are still paused")
	m.ask.Paused = false
	w.stays("h1", ReasonWitnessed)
	assert.Len(t, m.Status.Lease.Terms, 1)
}

func TestAHostThatReturnsLaterGetsNothingUntilItIsEmpty(t *testing.T) {
	w := newWorld(t, 3)
	m := w.machines["h1"]
	m.cut()
	w.until("h1", ReasonExpired)
	lastGrant := m.grantedAt
	m.heal()
	w.elect(settings)
	assert.True(t, w.standing("h1").GivenUp)
	w.stays("h1", ReasonExpired)
	assert.Equal(t, lastGrant, m.grantedAt)

	m.hostd.Empty = true
	w.step()
	assert.False(t, w.standing("h1").Open, "its keeper still has the denied terms")
	w.until("h1", ReasonWitnessed)
	assert.Greater(t, m.ask.Serial, w.denied["h2"]["h1"])
}

func TestANewLeaderDeniesAgainAndAllowsForTheOldOnesGrants(t *testing.T) {
	w := newWorld(t, 3)
	w.machines["h1"].cut()
	w.until("h1", ReasonRevoked)
	w.pass(20 * time.Second)
	clear(w.denied)
	w.elect(settings)
	assert.True(t, w.standing("h1").Silent)
	assert.Equal(t, (settings.ElectionLease + leaseAndMargin).Round(time.Second), w.until("h1", ReasonExpired))
	assert.Len(t, w.denied, 2)
}

func TestTheWaitRunsFromTheLastGrantIfThatIsLaterThanTheDenials(t *testing.T) {
	w := newWorld(t, 3)
	w.pass(time.Minute)
	m := w.machines["h1"]
	for _, witness := range m.witnesses() {
		w.book.Denied(w.machines[witness].peer(), "h1", m.ask.Serial, w.now)
	}
	w.pass(time.Minute)
	m.cut()
	w.until("h1", ReasonExpired)
	assert.GreaterOrEqual(t, w.now.Sub(m.grantedAt), leaseAndMargin)
}

func TestTheWaitBeginsWithTheDenialThatMakesAMajority(t *testing.T) {
	w := newWorld(t, 5)
	w.machines["h2"].diskFull, w.machines["h3"].diskFull = true, true
	w.machines["h1"].cut()
	w.stays("h1", ReasonRevoked)
	assert.Contains(t, w.standing("h1").Message, "spec.dead")
	w.machines["h2"].diskFull = false
	w.step()
	assert.Equal(t, leaseAndMargin.Round(time.Second), w.until("h1", ReasonExpired))
}

func TestEveryListedTermsMustBeDeniedAndTheLongestWaitedFor(t *testing.T) {
	w := newWorld(t, 6)
	m := w.machines["h1"]
	terms := func(serial int64, seconds int32, names ...string) v1alpha1.LeaseTerms {
		terms := v1alpha1.LeaseTerms{Serial: serial, Seconds: seconds}
		for _, name := range names {
			terms.Witnesses = append(terms.Witnesses, v1alpha1.LeaseWitness{Name: name, KeyFingerprint: "key of " + name})
		}
		return terms
	}
	m.cut()
	w.edit("h1", func(host *v1alpha1.VMHost) {
		host.Status.Lease = lease(v1alpha1.LeaseHeld, terms(m.ask.Serial, 80, "h2", "h3"), terms(m.ask.Serial+1, 20, "h4", "h5"))
	})
	w.machines["h2"].diskFull = true
	w.stays("h1", ReasonRevoked)
	w.machines["h2"].diskFull = false
	w.step()
	assert.Equal(t, 92*time.Second, w.until("h1", ReasonExpired))
}

func TestAWitnessThatHasLeftOrChangedItsKeyIsNotTakenToHaveDenied(t *testing.T) {
	for _, lose := range []func(*world){
		func(w *world) { w.leave("h2") },
		func(w *world) {
			w.edit("h2", func(host *v1alpha1.VMHost) { host.Spec.Enrolment.KeyFingerprint = "another" })
		},
	} {
		w := newWorld(t, 3)
		w.machines["h1"].cut()
		lose(w)
		w.stays("h1", ReasonSilent)
	}
}

func TestABlindLeaderGivesNothingUp(t *testing.T) {
	w := newWorld(t, 9)
	w.machines["h1"].cut()
	w.until("h1", ReasonRevoked)
	w.step()
	lost := []string{"h2", "h3", "h4", "h5"}
	for _, name := range lost {
		w.machines[name].cut()
	}
	w.until("h1", ReasonLeaderBlind)
	clear(w.written)
	w.stays("h1", ReasonLeaderBlind)
	assert.Equal(t, Sight{Unheard: 5, Hosts: 9}, w.book.Survey(w.now))
	assert.True(t, w.standing("h2").Silent)
	assert.Empty(t, w.written)

	for _, name := range lost {
		w.machines[name].heal()
	}
	assert.Equal(t, silentAfter, w.until("h1", ReasonExpired), "it has time to come back too")
	assert.Equal(t, Sight{Hosts: 8}, w.book.Survey(w.now))
}

func TestInASmallPoolOnlyTheOperatorGivesPodsUp(t *testing.T) {
	for hosts := 1; hosts <= 2; hosts++ {
		w := newWorld(t, hosts)
		m := w.machines["h1"]
		assert.Equal(t, ReasonUnfenced, w.standing("h1").Reason)
		assert.True(t, w.standing("h1").Open)
		m.cut()
		w.stays("h1", ReasonSilent)

		w.declareDead("h1", true)
		assert.False(t, w.standing("h1").GivenUp, "not before the record says so")
		assert.Equal(t, time.Second, w.until("h1", ReasonDeclaredDead))
		assert.True(t, w.standing("h1").GivenUp && w.standing("h1").Dead)
	}
}

func TestAHostThatIsDeclaredDeadIsDeniedAndReturnsOnlyWhenThatIsTakenBack(t *testing.T) {
	w := newWorld(t, 3)
	m := w.machines["h1"]
	lastGrant := m.grantedAt
	m.hostd.Empty = true
	w.declareDead("h1", true)
	w.stays("h1", ReasonDeclaredDead)
	assert.Equal(t, lastGrant, m.grantedAt)
	assert.Equal(t, m.ask.Serial, w.denied["h2"]["h1"])
	assert.Equal(t, map[string]int64{"h1": m.ask.Serial}, w.book.Denials(w.machines["h3"].peer()))
	assert.Equal(t, ReasonUnfenced, w.standing("h2").Reason)

	w.declareDead("h1", false)
	w.until("h1", ReasonWitnessed)
	w.until("h2", ReasonWitnessed)
	assert.Empty(t, w.book.Denials(w.machines["h3"].peer()))
}

func TestAHostWithoutALeaseCanBeDeclaredDead(t *testing.T) {
	w := newWorld(t, 3)
	w.join("new").cut()
	w.declareDead("new", true)
	w.until("new", ReasonDeclaredDead)
	assert.NotNil(t, w.machines["new"].Status.Lease.Terms, "the API server refuses a null")
}

func TestADeletedHostIsDeniedAndItsSuccessorIsNot(t *testing.T) {
	for name, remove := range map[string]func(*world){"seen": func(w *world) { w.leave("h1") }, "unseen": func(*world) {}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, 4)
			old := w.machines["h1"].ask.Serial
			remove(w)
			successor := &machine{VMHost: vmHost("h1"), hostd: Hostd{Answers: true}}
			successor.UID, w.machines["h1"] = "another", successor
			w.book.Enter(successor.VMHost, w.now)
			w.until("h1", ReasonWitnessed)
			assert.Equal(t, old, w.denied["h2"]["h1"])
			assert.Greater(t, successor.ask.Serial, old)
			assert.Empty(t, w.book.Errands(w.now))
		})
	}
}

// As after a restore of etcd, or the loss of the keeper's record.
func TestADeletedHostThatJoinsAgainResumesNoVM(t *testing.T) {
	w := newWorld(t, 3)
	serial := w.machines["h1"].ask.Serial
	w.leave("h1")
	m := w.join("h1")
	m.ask = Ask{Serial: serial, Paused: true}
	w.stays("h1", ReasonExpired)
	assert.Zero(t, m.grantedAt)

	m.hostd.Empty, m.ask.Paused = true, false
	w.until("h1", ReasonWitnessed)
}

func TestAKeeperWithTermsThatAreNotListedIsUnfencedUntilItHasKnownOnes(t *testing.T) {
	for _, serial := range []int64{0, maxSerial} {
		w := newWorld(t, 3)
		m := w.machines["h1"]
		m.ask.Serial, m.diskFull = serial, true
		w.step()
		m.cut()
		w.elect(settings)
		w.stays("h1", ReasonSilent)

		m.heal()
		m.diskFull = false
		w.until("h1", ReasonWitnessed)
		assert.Greater(t, m.ask.Serial, serial)
	}
}

func TestTheRecordOfAHostThatNeverStoresTermsStaysBounded(t *testing.T) {
	w := newWorld(t, 3)
	m := w.machines["h1"]
	m.diskFull = true
	for range maxTerms {
		m.cut()
		w.until("h1", ReasonRevoked)
		m.heal()
		w.pass(2 * time.Second)
	}
	w.until("h1", ReasonExpired)
	assert.Len(t, m.Status.Lease.Terms, maxTerms)
}

func TestAStateFromALaterVersionIsLeftAlone(t *testing.T) {
	w := newWorld(t, 3)
	lastGrant := w.machines["h1"].grantedAt
	w.edit("h1", func(host *v1alpha1.VMHost) { host.Status.Lease.State = "Later" })
	w.pass(time.Minute)
	assert.Empty(t, w.written)
	assert.Equal(t, lastGrant, w.machines["h1"].grantedAt)
	assert.False(t, w.standing("h1").Open)
}

func TestANewDurationBecomesNewTerms(t *testing.T) {
	w := newWorld(t, 5)
	before := w.machines["h1"].witnesses()
	w.elect(Settings{Duration: time.Minute})
	w.pass(4 * time.Second)
	require.Len(t, w.machines["h1"].Status.Lease.Terms, 1)
	assert.EqualValues(t, 60, w.machines["h1"].Status.Lease.Terms[0].Seconds)
	assert.Equal(t, before, w.machines["h1"].witnesses())
}

func TestDurationsAreChecked(t *testing.T) {
	assert.NoError(t, CheckDuration(DefaultDuration))
	for _, duration := range []time.Duration{0, 7 * time.Second, 20500 * time.Millisecond, 2 * time.Hour} {
		assert.ErrorContains(t, CheckDuration(duration), "whole number of seconds", duration)
	}
}

func TestAnAskIsNewsUnlessItRepeatsARecentOne(t *testing.T) {
	now, keeper := time.Now(), Peer{Name: "h1"}
	book, host := NewBook(settings, now), &v1alpha1.VMHost{}
	host.Name = keeper.Name
	book.Enter(host, now)
	assert.True(t, book.Asked(keeper, Ask{}, now))
	assert.False(t, book.Asked(keeper, Ask{}, now.Add(time.Second)))
	now = now.Add(time.Second + missedAfter)
	for _, ask := range []Ask{{}, {Serial: 1}, {Serial: 1, Paused: true}, {Serial: 1, Paused: true, Unreachable: []string{"h2"}}} {
		assert.True(t, book.Asked(keeper, ask, now), "%+v", ask)
	}
}

func TestTimeAloneChangesNoSteadyStanding(t *testing.T) {
	w := newWorld(t, 6)
	w.stays("h1", ReasonWitnessed)
	require.True(t, w.book.Steady("h1", w.now))
	for later := w.now; later.Sub(w.now) < time.Minute; later = later.Add(roundInterval) {
		if w.book.Steady("h1", later) {
			assert.Equal(t, w.book.Standing("h1", w.now), w.book.Standing("h1", later))
		}
	}
	assert.False(t, w.book.Steady("h1", w.now.Add(missedAfter)))
}
