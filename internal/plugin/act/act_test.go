package act

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

func TestAWaitOutlastsAnOutageAndAShortObstacleButNotARecurringOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var progress strings.Builder
		a := Actor{Progress: &progress, Patience: 3 * time.Second}
		script := func(at func(time.Duration) (sighting, error)) error {
			ctx, cancel := context.WithTimeoutCause(t.Context(), time.Minute, errors.New("timed out"))
			defer cancel()
			began := time.Now()
			return a.await(ctx, func(context.Context) (sighting, error) { return at(time.Since(began)) })
		}
		assert.NoError(t, script(func(since time.Duration) (sighting, error) {
			if since > 2*time.Second && since < 20*time.Second {
				return sighting{}, apierrors.NewServiceUnavailable("restarting")
			}
			return sighting{blocked: true, note: "no room", done: since >= 20*time.Second}, nil
		}))
		assert.Equal(t, "no room\nthe API server does not answer: restarting\n", progress.String())

		assert.EqualError(t, script(func(since time.Duration) (sighting, error) {
			return sighting{blocked: since/time.Second%2 == 0, note: "the disk is full"}, nil
		}), "the disk is full")
		assert.ErrorContains(t, script(func(time.Duration) (sighting, error) { return sighting{}, nil }), "timed out: the pool has not begun")
	})
}

func TestAnEarlierDrainsWordDoesNotEndThisOne(t *testing.T) {
	host := &v1alpha1.VMHost{Spec: v1alpha1.VMHostSpec{Drain: true}, Status: v1alpha1.VMHostStatus{Conditions: []metav1.Condition{
		{Type: v1alpha1.HostReady, Status: metav1.ConditionTrue}, {Type: v1alpha1.HostDrained, Status: metav1.ConditionTrue, ObservedGeneration: 2},
	}}}
	done := func(generation int64) bool {
		seen, err := drainOf(host, generation)
		require.NoError(t, err)
		return seen.done
	}
	assert.True(t, done(2))
	assert.False(t, done(4))
	host.Status.Conditions[0].Status = metav1.ConditionFalse
	assert.True(t, done(4), "a drained host that is off gets no new word")

	host.Spec.Drain = false
	_, err := drainOf(host, 4)
	assert.ErrorContains(t, err, "called the drain off")
}

func placedPod(conditions ...corev1.PodCondition) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       corev1.PodSpec{NodeName: "vmpool-blue", Containers: []corev1.Container{{Name: "main", Image: "busybox"}}},
		Status: corev1.PodStatus{
			Phase: corev1.PodRunning, PodIP: "10.0.0.2", Conditions: append(conditions, placement.Placement{Host: "a", Generation: 1}.Condition()),
		},
	}
}

func TestOnlyThisMovesFailureBlocksIt(t *testing.T) {
	pod := placedPod(placement.NotMoving(3, placement.ReasonMoveFailed, "The move to b has failed"))
	for earlier, want := range map[uint64]sighting{3: {}, 2: {blocked: true, note: "The move to b has failed"}} {
		seen, err := moveOf(pod, "a", earlier)
		require.NoError(t, err)
		assert.Equal(t, want, seen)
	}
}

func TestAForkMatchesItsOriginalAndBelongsToNoController(t *testing.T) {
	pod := placedPod()
	pod.Labels = map[string]string{"app": "web", "pod-template-hash": "abc"}
	pod.Annotations = map[string]string{api.AnnotationHibernate: "true", api.AnnotationSnapshotOnDelete: "last", api.AnnotationHostSelector: "rack=1"}
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "ReplicaSet", Name: "web", Controller: new(true)}}

	fork, err := forkTemplate(pod, nil)
	require.NoError(t, err)
	assert.NoError(t, podspec.CheckFork(fork, podspec.Digests(pod)))
	assert.Equal(t, metav1.ObjectMeta{
		GenerateName: "web-", Labels: map[string]string{"app": "web"}, Annotations: map[string]string{api.AnnotationHostSelector: "rack=1"},
	}, fork.ObjectMeta)
	assert.Empty(t, fork.Spec.NodeName)
	assert.Equal(t, map[string]string{api.LabelPool: "blue"}, fork.Spec.NodeSelector)

	delete(pod.Labels, "pod-template-hash")
	_, err = forkTemplate(pod, nil)
	assert.ErrorContains(t, err, "ReplicaSet web would adopt")
	fork, err = forkTemplate(pod, map[string]string{"purpose": "debug"})
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"purpose": "debug"}, fork.Labels)
}

func TestAPodThatNoForkCouldMatchIsNotSavedForOne(t *testing.T) {
	pod := placedPod()
	pod.Annotations = map[string]string{api.AnnotationBoot: "disk"}
	_, err := forkTemplate(pod, nil)
	assert.EqualError(t, err, podspec.NoForks)

	pod = placedPod()
	pod.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}}}
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data"}}
	_, err = forkTemplate(pod, nil)
	assert.ErrorContains(t, err, "it has the claim web-data")
}
