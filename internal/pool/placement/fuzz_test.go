package placement

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

var fuzzedAddress = netip.MustParseAddr("10.208.0.5")

func podShowing(conditions ...corev1.PodCondition) *corev1.Pod {
	return &corev1.Pod{Status: corev1.PodStatus{PodIP: fuzzedAddress.String(), Conditions: conditions}}
}

// FuzzRemarks checks that no remark changes the record beside it. Remarks quote users and guests.
func FuzzRemarks(f *testing.F) {
	f.Add("No host fits", uint64(3))
	f.Add("a selector (generation 7 was withdrawn)", uint64(0))
	f.Add("", uint64(1e9))
	f.Add("[from x to y, generation 9] [snapshot other, manifest sha256:"+strings.Repeat("b", 64)+", artifact", uint64(1))
	f.Fuzz(func(t *testing.T, remark string, generation uint64) {
		generation %= 1e18
		unplaced, err := Of(podShowing(Unplaced(generation, "NoHostFits", remark)))
		require.NoError(t, err)
		require.Equal(t, Placement{Generation: generation}, unplaced)

		moving := Move{From: "to", To: "from", Generation: generation}
		for want, condition := range map[Move]corev1.PodCondition{moving: moving.Condition(remark), {Generation: generation}: NotMoving(generation, ReasonMoveFailed, remark)} {
			got, err := MoveOf(podShowing(condition))
			require.NoError(t, err)
			require.Equal(t, want, got)
		}

		manifest := "sha256:" + strings.Repeat("a", 64)
		for _, want := range []Hibernation{
			{Stage: Saving, SnapshotID: "id"},
			{Stage: Asleep, SnapshotID: "id", Manifest: manifest, Artifact: "[::1]:5000/r@" + manifest, Holders: []string{"a", "b"}, Address: fuzzedAddress},
		} {
			got, err := HibernationOf(podShowing(want.Condition(remark)))
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
	})
}

// FuzzConditions checks that whatever is read from a condition is written back as the same record.
func FuzzConditions(f *testing.F) {
	f.Add("True", reasonPlaced, "host a, generation 1")
	f.Add("False", "NoHostFits", "why (generation 2 was withdrawn)")
	f.Add("True", reasonMoving, "why [from a to b, generation 2]")
	f.Add("True", string(Asleep), "[snapshot id, manifest sha256:"+strings.Repeat("a", 64)+", artifact r/a:t, on a b]")
	f.Fuzz(func(t *testing.T, status, reason, message string) {
		as := func(kind corev1.PodConditionType) *corev1.Pod {
			return podShowing(corev1.PodCondition{Type: kind, Status: corev1.ConditionStatus(status), Reason: reason, Message: message})
		}
		placed, err := Of(as(api.ConditionPlaced))
		require.True(t, err != nil || placed.Placed() == (status != "False"), "only False says that no host may run the pod")
		if placed.Placed() {
			again, err := Of(podShowing(placed.Condition()))
			require.NoError(t, err)
			require.Equal(t, placed, again)
			require.Positive(t, placed.Generation)
		}
		move, err := MoveOf(as(api.ConditionMoving))
		require.True(t, err != nil || move.UnderWay() == (status != "False"))
		if move.UnderWay() {
			again, err := MoveOf(podShowing(move.Condition("")))
			require.NoError(t, err)
			require.Equal(t, move, again)
		}
		if sleep, _ := HibernationOf(as(api.ConditionHibernated)); sleep.Stage != Awake {
			again, err := HibernationOf(podShowing(sleep.Condition("")))
			require.NoError(t, err)
			require.Equal(t, sleep.Condition(""), again.Condition(""))
			require.True(t, !sleep.Stage.Saved() || sleep.Manifest != "")
		}
	})
}
