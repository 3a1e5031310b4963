package placement

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

var manifest = "sha256:" + strings.Repeat("0f", 32)

func sleeper(condition corev1.PodCondition) *corev1.Pod {
	return &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: "10.0.0.7", Conditions: []corev1.PodCondition{condition}}}
}

func TestAHibernationReadsBackWhateverTheRemark(t *testing.T) {
	address := netip.MustParseAddr("10.0.0.7")
	for _, record := range []Hibernation{
		{Stage: Saving, SnapshotID: "s-1"},
		{Stage: Saving, SnapshotID: "s-1", Manifest: manifest},
		{Stage: Asleep, SnapshotID: "s-1", Manifest: manifest, Holders: []string{"a", "b.example"}, Address: address},
		{Stage: Asleep, SnapshotID: "s-1", Manifest: manifest, Artifact: "[::1]:5000/pool@" + manifest, Address: address},
		{Stage: Waking, SnapshotID: "s-1", Manifest: manifest, Released: 7, Artifact: "registry.test/pool:s-1", Holders: []string{"a"}, Address: address},
	} {
		for _, remark := range []string{"Saved", "a host said: [snapshot other]\n", "[snapshot other, manifest " + manifest + ", on x"} {
			read, err := HibernationOf(sleeper(record.Condition(remark)))
			require.NoError(t, err)
			assert.Equal(t, record, read)
		}
	}
}

func TestPodsThatDependOnNoSnapshot(t *testing.T) {
	ended := sleeper(Hibernation{Stage: Asleep, SnapshotID: "s-1", Manifest: manifest}.Condition(""))
	ended.Status.Phase = corev1.PodFailed
	for _, pod := range []*corev1.Pod{{}, ended, sleeper(NotHibernated(ReasonSaveFailed, "no [snapshot s-1]"))} {
		record, err := HibernationOf(pod)
		require.NoError(t, err)
		assert.Zero(t, record)
	}
}

func TestAnUnreadableHibernationIsAnError(t *testing.T) {
	addressless := sleeper(Hibernation{Stage: Asleep, SnapshotID: "s-1", Manifest: manifest}.Condition(""))
	addressless.Status.PodIP = ""
	for _, pod := range []*corev1.Pod{
		addressless,
		sleeper(Hibernation{Stage: Asleep, SnapshotID: "s-1"}.Condition("")),
		sleeper(Hibernation{Stage: "HibernatedV2", SnapshotID: "s-1", Manifest: manifest}.Condition("")),
		sleeper(corev1.PodCondition{Type: api.ConditionHibernated, Reason: string(Saving), Message: "saving"}),
	} {
		_, err := HibernationOf(pod)
		assert.Error(t, err)
	}
}
