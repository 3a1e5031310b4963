package volumes

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

var (
	noon    = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)
	durable = copies.Status{Manifest: "sha256:aa", Holders: []string{"a", "b"}, Durable: true}
	next    = Pod{UID: "next", Namespace: "team", Name: "next"}
)

// attached is a volume that a pod writes on host a, and that was copied at noon.
func attached() *situation {
	return &situation{
		name: "pvc-1", interval: time.Hour, freshID: "s-new", now: noon.Add(time.Minute), copy: durable,
		Record: Record{
			Serial: 3, Pod: &Pod{UID: "db", Namespace: "team", Name: "db"}, Changed: noon,
			Disk: &Use{Serial: 3, Host: "a", Store: "A", Generation: 1}, Copy: &Copy{ID: "s-old", Serial: 3, Taken: noon},
		},
		hosts: map[string]hostView{"a": {link: ledger.Known, store: "A", disk: &hostv1.VolumeDisk{Serial: 3}}, "b": {link: ledger.Known, store: "B"}},
		owner: ownerView{placed: placement.Placement{Host: "a", Generation: 1}},
	}
}

func lost() *situation {
	s := attached()
	s.hosts["a"], s.owner = hostView{link: ledger.Unreachable, givenUp: true}, ownerView{gone: true}
	return s
}

// settled applies every change that is due, and returns the reasons of the events.
func settled(s *situation) (reasons []string) {
	for c, due := decide(s); due; c, due = decide(s) {
		if s.Record = c.Record; c.answered {
			s.accept = ""
		}
		if c.reason != "" {
			reasons = append(reasons, c.reason)
		}
		s.next = copies.Status{}
	}
	return reasons
}

func TestAPodIsToldWhyItCannotHaveAVolume(t *testing.T) {
	for name, c := range map[string]struct {
		host            hostView
		reason, message string
	}{
		"silent":   {hostView{link: ledger.Unreachable}, ReasonUnavailable, "on host a, which does not answer"},
		"given up": {hostView{link: ledger.Unreachable, givenUp: true}, ReasonLost, "copy of 2026-01-02T12:00:00Z: kubectl annotate pv pvc-1 vmpool.io/accept-older=s-old"},
		"removed":  {hostView{link: ledger.Absent}, ReasonLost, "on host a, which was removed from the pool"},
		"wiped":    {hostView{link: ledger.Known, store: "new"}, ReasonLost, "host a no longer has its disk"},
		"damaged":  {hostView{link: ledger.Known, store: "A", disk: &hostv1.VolumeDisk{Damage: "wrong checksum"}}, ReasonLost, "damaged (wrong checksum)"},
		"in order": {attached().hosts["a"], ReasonWaiting, "being detached from pod team/db"},
	} {
		s := lost()
		s.hosts["a"] = c.host
		assert.Empty(t, settled(s), name)
		_, blocked := grant(s, next, Target{Host: "b", Generation: 1}, "B")
		require.NotNil(t, blocked, name)
		assert.Equal(t, c.reason, blocked.Reason, name)
		assert.Contains(t, blocked.Message, c.message, name)
	}
	assert.Equal(t, &Obstacle{Reason: ReasonInUse, Message: "volume pvc-1: pod team/db has it"}, attached().obstacle(next.UID, false))
}

func TestAnOlderDiskIsGivenOnlyToWhoeverNamesIt(t *testing.T) {
	ask := func(s *situation, value string) []string {
		s.accept = value
		return settled(s)
	}
	s := attached()
	assert.Equal(t, []string{"OlderDiskRefused"}, ask(s, "s-old"), "a request must not wait for a loss")
	s = lost()
	assert.Equal(t, []string{"OlderDiskRefused"}, ask(s, "s-older"))
	assert.Equal(t, lost().Record, s.Record)

	s.hosts["a"] = hostView{link: ledger.Unreachable}
	assert.Empty(t, ask(s, "s-old"), "the VM may be running until its host is given up")

	s = lost()
	assert.Equal(t, []string{"OlderDiskAccepted"}, ask(s, "s-old"))
	record, blocked := grant(s, next, Target{Host: "b", Generation: 1}, "B")
	require.Nil(t, blocked)
	assert.Equal(t, []Use{{Serial: 5, Host: "b", Store: "B", Generation: 1, FromCopy: "s-old"}}, record.Pending)
	s.hosts["a"] = attached().hosts["a"]
	assert.Equal(t, []order{{kind: dropOrder, host: "a", serial: 3}}, orders(s), "what the host comes back with was given up")
	assert.Contains(t, s.obstacle("db", true).Message, "so the pod cannot wake")

	s = lost()
	assert.Equal(t, []string{"OlderDiskAccepted"}, ask(s, "empty"))
	assert.Equal(t, Record{Serial: 3}, s.Record)
}

func TestAnAttachedVolumeIsCopiedAtItsInterval(t *testing.T) {
	s := attached()
	settled(s)
	assert.Nil(t, s.Next)
	s.now = noon.Add(time.Hour)
	settled(s)
	assert.Equal(t, []order{{kind: copyOrder, host: "a", serial: 3, copy: "s-new"}}, orders(s))

	s.next = copies.Status{Manifest: "sha256:bb", Holders: []string{"a"}}
	settled(s)
	assert.Equal(t, "s-old", s.Copy.ID, "the last copy stays until another host has the next")
	s.next = durable
	settled(s)
	assert.Equal(t, &Copy{ID: "s-new", Manifest: durable.Manifest, Serial: 3, Taken: s.now}, s.Copy)
	assert.Nil(t, s.Next)

	s.interval, s.now = 0, noon.AddDate(1, 0, 0)
	settled(s)
	assert.Nil(t, s.Next)
}

func TestAHostIsNeededUntilOthersHaveAllOfItsDisk(t *testing.T) {
	s := attached()
	assert.Equal(t, []string{"a"}, s.needed())
	damaged := attached()
	damaged.hosts["a"].disk.Damage = "its record cannot be read"
	assert.Equal(t, []string{"a"}, damaged.needed(), "the disk itself may be whole")
	assert.Equal(t, []string{"a"}, lost().needed(), "a dead host has the only copy of the last writes")

	s.owner = ownerView{gone: true}
	require.Equal(t, []order{{kind: closeOrder, host: "a", serial: 3}}, orders(s))
	s.Record = s.closed(3, "A", 3, s.now)
	settled(s)
	require.True(t, s.Next.Whole)
	assert.Equal(t, []string{"a"}, s.needed())
	s.next = durable
	settled(s)
	assert.Empty(t, s.needed())
	state, _ := s.describe()
	assert.Equal(t, Detached, state)

	s.copy = copies.Status{Holders: []string{"a"}}
	assert.Equal(t, []string{"a"}, s.needed(), "another host has been lost")
}

func TestARecordThatWasSetBackYieldsToANewerDisk(t *testing.T) {
	s := attached()
	s.owner, s.hosts["a"] = ownerView{gone: true}, hostView{link: ledger.Known, store: "A"}
	s.hosts["b"] = hostView{link: ledger.Known, store: "B", disk: &hostv1.VolumeDisk{Serial: 7, PodUid: "later", Generation: 2}}
	assert.NotContains(t, orders(s), order{kind: dropOrder, host: "b", serial: 7})
	assert.Equal(t, []string{"NewerDiskFound"}, settled(s))
	assert.Equal(t, &Use{Serial: 7, Host: "b", Store: "B", Generation: 2}, s.Disk)
}

func TestAVolumeIsErasedOnlyOnceItsHostsHaveDroppedIt(t *testing.T) {
	s := attached()
	s.doomed = true
	assert.False(t, s.erased())
	settled(s)
	assert.Empty(t, s.copies())
	assert.Equal(t, []order{{kind: dropOrder, host: "a", serial: 3}}, orders(s))
	for host, erased := range map[*hostView]bool{
		new(s.hosts["a"]): false, {link: ledger.Unreachable}: false, {link: ledger.Unreachable, givenUp: true}: true, {link: ledger.Known}: true,
	} {
		s.hosts["a"] = *host
		assert.Equal(t, erased, s.erased(), "%+v", host)
	}
}
