package leases

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/api/v1alpha1"
)

func (w *world) mostDuties() int { return slices.Max(slices.Collect(maps.Values(w.book.duties))) }

func TestWitnessesFollowThePoolsSize(t *testing.T) {
	w := newWorld(t, 1)
	wanted := []int{1: 0, 2: 0, 3: 2, 4: 3, 5: 4, 6: 4}
	check := func() {
		w.pass(4 * time.Second)
		for name, m := range w.machines {
			assert.Len(t, m.witnesses(), wanted[len(w.machines)], "%s of %d hosts", name, len(w.machines))
			assert.NotContains(t, m.witnesses(), name)
			assert.Len(t, m.Status.Lease.Terms, 1)
			assert.True(t, w.standing(name).Open)
		}
	}
	for i := 2; i <= 6; i++ {
		w.join(fmt.Sprint("h", i))
		check()
	}
	for i := 6; i >= 2; i-- {
		w.leave(fmt.Sprint("h", i))
		check()
	}
}

func TestInALargePoolDutiesAreEvenAndOneHostChangesFewTerms(t *testing.T) {
	w := newWorld(t, 300)
	assert.LessOrEqual(t, w.mostDuties(), maxWitnesses+1)

	w.join("new")
	w.pass(4 * time.Second)
	assert.Equal(t, map[string]int{"new": 2}, w.written)

	clear(w.written)
	duties := w.book.duties["h150"]
	w.leave("h150")
	w.pass(4 * time.Second)
	assert.Len(t, w.written, duties)
	assert.Zero(t, w.book.duties["h150"])
}

func TestDutiesStayEvenWhenHostsJoinOneByOne(t *testing.T) {
	w := newWorld(t, 0)
	for i := range 50 {
		w.join(fmt.Sprint("h", i))
		w.pass(3 * time.Second)
	}
	assert.LessOrEqual(t, w.mostDuties(), maxWitnesses+2)
}

func TestTheLossOfAZoneLeavesEnoughWitnessesToRenewTheRestAndGiveItsHostsUp(t *testing.T) {
	w := newWorld(t, 30, "a", "b", "c")
	for _, m := range w.machines {
		byZone := map[string]int{}
		for _, name := range m.witnesses() {
			byZone[w.machines[name].hostd.Zone]++
		}
		assert.LessOrEqual(t, slices.Max(slices.Collect(maps.Values(byZone))), 2)
		if m.hostd.Zone == "a" {
			m.cut()
		}
	}
	w.pass(40 * time.Second)
	for name, m := range w.machines {
		assert.Equal(t, m.hostd.Zone == "a", w.standing(name).GivenUp, name)
	}
}

func TestAHostThatIsAloneInItsZoneDoesNotWitnessAll(t *testing.T) {
	w := newWorld(t, 40, append(make([]string, 39), "lonely")...)
	assert.Equal(t, maxDuties, w.book.duties["h40"])
}

func TestASilentWitnessIsReplacedOnlyByASpareAndAfterAWhile(t *testing.T) {
	w := newWorld(t, 5)
	m, before := w.machines["h1"], w.machines["h1"].witnesses()
	w.machines["h2"].mute = true
	w.pass(time.Minute)
	assert.Equal(t, before, m.witnesses())
	w.join("spare")
	w.pass(4 * time.Second)
	assert.Equal(t, []string{"h3", "h4", "h5", "spare"}, m.witnesses())

	w.machines["h2"].mute, w.machines["h3"].mute = false, true
	w.pass(replaceAfter - time.Second)
	assert.Contains(t, m.witnesses(), "h3")
	w.step()
	assert.Equal(t, []string{"h2", "h4", "h5", "spare"}, m.witnesses())
}

func TestAWitnessThatIsGivenUpIsDroppedUnlessThatLeavesOne(t *testing.T) {
	for hosts, wanted := range map[int][]string{3: {"h2", "h3"}, 4: {"h3", "h4"}} {
		w := newWorld(t, hosts)
		w.machines["h2"].cut()
		w.until("h2", ReasonExpired)
		w.step()
		assert.Equal(t, wanted, w.machines["h1"].witnesses())
	}
}

func TestAKeeperThatHasNeverAnsweredIsNoWitness(t *testing.T) {
	w := newWorld(t, 2)
	w.join("h3").mute = true
	w.stays("h1", ReasonUnfenced)
	assert.Equal(t, ReasonKeeperUnreachable, w.standing("h3").Reason)
}

func TestAWitnessWithANewAddressStaysOne(t *testing.T) {
	w := newWorld(t, 8)
	m := w.machines["h1"]
	before := m.witnesses()
	w.edit(before[0], func(host *v1alpha1.VMHost) { host.Spec.Enrolment.Address = "2001:db8::1" })
	w.pass(4 * time.Second)
	require.Equal(t, before, m.witnesses())
	assert.Equal(t, "[2001:db8::1]:7446", m.Status.Lease.Terms[0].Witnesses[0].Address)
}

func TestAKeeperThatCanGetNoGrantIsNoWitness(t *testing.T) {
	w := newWorld(t, 1)
	w.join("h2").hostd.Answers = false
	w.join("h3").hostd.Answers = false
	w.stays("h1", ReasonUnfenced)

	w.machines["h2"].heal()
	w.machines["h3"].heal()
	w.until("h1", ReasonWitnessed)
}
