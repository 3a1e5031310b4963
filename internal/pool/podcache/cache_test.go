package podcache

import (
	"context"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/internal/pool/placement"
)

func placedPod(uid types.UID, generation uint64) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "p", UID: uid},
		Status:     corev1.PodStatus{PodIP: "10.0.0.1", Conditions: []corev1.PodCondition{placement.Placement{Host: "a", Generation: generation}.Condition()}},
	}
}

func TestDeletionsInAGapOfTheWatchAreSeen(t *testing.T) {
	c, err := New(fake.NewClientset(), "node")
	require.NoError(t, err)
	var changed []types.UID
	handler := c.handler(func(uid types.UID) { changed = append(changed, uid) }, c.noteFreed)

	handler.OnUpdate(placedPod("replaced", 1), placedPod("successor", 1))
	handler.OnDelete(cache.DeletedFinalStateUnknown{Obj: placedPod("missed", 1)})

	assert.Equal(t, []types.UID{"replaced", "successor", "missed"}, changed)
	assert.True(t, c.SawDeleted("replaced"))
	assert.True(t, c.SawDeleted("missed"))
	assert.False(t, c.SawDeleted("successor"))
	assert.Equal(t, netip.MustParseAddr("10.0.0.1"), c.RecentlyFreed()[0].Address)
}

func TestCatchUpWaitsForTheLastLeadersPlacements(t *testing.T) {
	kube := fake.NewClientset(placedPod("p", 2))
	c, err := New(kube, "node")
	require.NoError(t, err)
	lists := uint64(0)
	kube.PrependReactor("list", "pods", func(clienttesting.Action) (bool, runtime.Object, error) {
		// The cache has nothing at the first list, and gains one generation with each later one.
		if lists > 0 {
			assert.NoError(t, c.GetStore().Update(placedPod("p", lists)))
		}
		lists++
		return false, nil, nil
	})
	require.NoError(t, c.CatchUp(context.Background()))
	assert.EqualValues(t, 3, lists)
}
