package snapshots

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clienttesting "k8s.io/client-go/testing"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

func (f *fixture) fail(failing string, err error) {
	f.hosts.Before(func(_ context.Context, call, _ string) error {
		if call == failing {
			return err
		}
		return nil
	})
}

func TestASnapshotIsTakenOnceOutlivesItsPodAndGoesWithItsObject(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		require.Equal(t, "True Ready: Held by a, b", f.ready("s"), "without any timer")
		status := f.status("s")
		assert.Equal(t, v1alpha1.VMSnapshotSummary{Size: "1000", Copies: "2/2"}, status.Summary)
		f.deletePod("web")
		f.elect()
		settle(time.Hour)
		assert.Equal(t, status, f.status("s"))
		assert.Equal(t, []string{"capture a", "hold b"}, f.hosts.Orders())

		found, err := f.Lookup(namespace, "s")
		require.NoError(t, err)
		assert.Equal(t, status.ID, found.ID)
		_, err = f.Lookup("other", "s")
		assert.ErrorContains(t, err, "only in its own namespace")

		f.delete("s")
		assert.Empty(t, f.hosts.Holders(status.ID))
	})
}

func TestAPodThatCannotBeSavedIsNamed(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		require.NoError(t, f.kube.Tracker().Add(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "vmpool-green", Labels: map[string]string{api.LabelPool: "green"}}}))
		for _, pod := range []*corev1.Pod{
			newPod("ended", "vmpool-blue", corev1.PodSucceeded), newPod("pending", "vmpool-blue", corev1.PodPending),
			newPod("unscheduled", "", corev1.PodPending), newPod("plain", "worker", corev1.PodRunning),
			newPod("green", "vmpool-green", corev1.PodRunning),
		} {
			f.addPod(pod)
		}
		for pod, want := range map[string]string{
			"missing": reasonPodNotFound, "ended": reasonPodEnded, "pending": reasonPodNotRunning,
			"unscheduled": reasonPodNotRunning, "plain": reasonPodNotInPool,
		} {
			f.create(pod, of(pod))
			assert.Contains(t, f.ready(pod), "False "+want+": Pod "+pod)
			assert.Empty(t, f.status(pod).Pool)
		}
		f.create("green", of("green"))
		f.create("imported", v1alpha1.VMSnapshotSpec{Artifact: "registry.invalid/a:b", Pool: "green"})
		assert.Zero(t, f.status("green"))
		assert.Zero(t, f.status("imported"))
		f.runPod("web")
		f.create("namesake", v1alpha1.VMSnapshotSpec{PodName: "web", PodUID: "earlier"})
		assert.Contains(t, f.ready("namesake"), reasonPodNotFound)
		assert.Empty(t, f.hosts.Orders())

		f.runPod("missing")
		assert.Contains(t, f.ready("missing"), "True")
	})
}

func TestNoHostHearsOfAnAttemptBeforeItIsRecorded(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.client.PrependReactor("update", "*", func(clienttesting.Action) (bool, runtime.Object, error) { return true, nil, errors.New("etcd is down") })
		f.create("s", of("web"))
		settle(time.Minute)
		assert.Empty(t, f.hosts.Orders())
	})
}

func TestAFailedCaptureIsSaidAndRepeatedUnderANewLeaderToo(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.fail("capture", errors.New("the disk is full"))
		f.create("s", of("web"))
		settle(time.Minute)
		assert.Equal(t, "False CaptureFailed: Host a could not save the pod, and is asked again: the disk is full", f.ready("s"))
		assert.Len(t, f.hosts.Orders(), 6, "after 0, 1, 3, 7, 15 and 31 seconds")
		id := f.status("s").ID
		f.hosts.Before(nil)
		f.elect()
		assert.Contains(t, f.ready("s"), "True")
		assert.Equal(t, id, f.status("s").ID)
	})
}

func TestACaptureThatEndedUnheardIsKeptAlthoughThePodIsGone(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.fail("capture", errors.New("the connection broke"))
		f.create("s", of("web"))
		f.hosts.Stop("a")
		f.deletePod("web")
		settle(time.Hour)
		f.hosts.Save("a", nameOf(f.Informer.Get(namespace, "s")))
		f.hosts.Start("a")
		settle(time.Second)
		assert.Contains(t, f.ready("s"), "True")
	})
}

func TestASleepingPodsSnapshotIsReused(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		pod, sleep := newPod("web", "vmpool-blue", corev1.PodRunning), placement.Hibernation{Stage: placement.Asleep, SnapshotID: "sleep"}
		f.Copies.Want(copies.Want{Name: sleep.Name(pod)})
		sleep.Manifest = f.hosts.Save("a", sleep.Name(pod))
		pod.Status.Conditions = append(pod.Status.Conditions, sleep.Condition("Asleep"))
		f.addPod(pod)
		f.create("s", of("web"))
		f.deletePod("web")
		settle(time.Second)
		assert.Equal(t, sleep.Manifest, f.status("s").Manifest)
		assert.NotContains(t, f.hosts.Orders(), "capture a")
		assert.Empty(t, f.hosts.Holders("sleep"))
		assert.Equal(t, []string{"a", "b"}, f.hosts.Holders(f.status("s").ID))
	})
}

func TestASnapshotOverQuotaIsDroppedAndTakenAgainWhenThereIsRoom(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.quota = pooltest.SnapshotBytes * 3 / 2
		f.elect()
		f.runPod("web")
		f.create("first", of("web"))
		f.hosts.Orders()
		f.create("second", of("web"))
		settle(time.Hour)
		assert.Contains(t, f.ready("second"), "False QuotaExceeded")
		assert.Equal(t, []string{"capture a", "drop a"}, f.hosts.Orders())
		f.delete("first")
		settle(time.Minute)
		assert.Contains(t, f.ready("second"), "True")
	})
}

func TestReadyFollowsTheCopies(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		for _, turn := range [][2]string{{"a", "True Degraded"}, {"b", "False Unavailable"}} {
			f.hosts.Stop(turn[0])
			f.hosts.Wipe(turn[0])
			settle(time.Second)
			assert.Contains(t, f.ready("s"), turn[1])
		}
		f.elect()
		assert.Contains(t, f.ready("s"), "False Lost")
		_, err := f.Lookup(namespace, "s")
		assert.ErrorContains(t, err, "no host of the pool has a copy")
	})
}

func TestASnapshotExpires(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", v1alpha1.VMSnapshotSpec{PodName: "web", TTL: "1h"})
		id := f.status("s").ID
		assert.Equal(t, time.Hour, time.Until(f.status("s").ExpiresAt.Time))
		settle(time.Hour - time.Second)
		assert.NotNil(t, f.Informer.Get(namespace, "s"))
		settle(2 * time.Second)
		assert.Nil(t, f.Informer.Get(namespace, "s"))
		assert.Empty(t, f.hosts.Holders(id))
	})
}

func TestAnArtifactIsPushedImportedAndDeletedOnlyByItsOwner(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.registry = f.hosts
		f.elect()
		f.runPod("web")
		f.create("kept", v1alpha1.VMSnapshotSpec{PodName: "web", RetainArtifact: true})
		f.create("plain", of("web"))
		kept := f.status("kept")
		assert.True(t, meta.IsStatusConditionTrue(kept.Conditions, v1alpha1.SnapshotPushed))
		assert.Len(t, f.hosts.Artifacts(), 2)
		f.delete("kept")
		f.delete("plain")
		require.Equal(t, []string{kept.Artifact}, f.hosts.Artifacts())

		f.create("imported", v1alpha1.VMSnapshotSpec{Artifact: kept.Artifact, Pool: "blue"})
		assert.Contains(t, f.ready("imported"), "True Ready")
		assert.Equal(t, kept.Manifest, f.status("imported").Manifest)
		f.delete("imported")
		assert.Equal(t, []string{kept.Artifact}, f.hosts.Artifacts())

		f.create("typo", v1alpha1.VMSnapshotSpec{Artifact: kept.Artifact + "x", Pool: "blue"})
		assert.Regexp(t, "False ImportFailed: .*no source has the snapshot", f.ready("typo"))
	})
}

func TestARegistryThatIsDownDelaysADeletionAndDoesNotWedgeIt(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.registry = f.hosts
		f.elect()
		f.runPod("web")
		f.create("s", of("web"))
		f.fail("erase", errors.New("connection refused"))
		f.delete("s")
		assert.Empty(t, f.hosts.Holders(f.status("s").ID))
		settle(deletionPatience + time.Minute)
		assert.Nil(t, f.Informer.Get(namespace, "s"))
	})
}

func TestSaveOnDeleteTrustsOnlyItsOwnSnapshot(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		pod := f.runPod("web")
		f.create("earlier", v1alpha1.VMSnapshotSpec{PodName: "web", PodUID: pod.UID})
		var notReady *NotReady
		require.ErrorAs(t, f.SaveOnDelete(t.Context(), pod, "earlier"), &notReady)
		assert.True(t, notReady.Failed)

		f.fail("hold", errors.New("the disk is full"))
		require.ErrorAs(t, f.SaveOnDelete(t.Context(), pod, "last"), &notReady)
		assert.False(t, notReady.Failed)
		settle(time.Second)
		assert.ErrorContains(t, f.SaveOnDelete(t.Context(), pod, "last"), "the disk is full")
		settle(time.Hour)
		f.hosts.Before(nil)
		mended := time.Now()
		settle(5 * time.Minute)
		assert.NoError(t, f.SaveOnDelete(t.Context(), pod, "last"))
		assert.False(t, f.status("last").TakenAt.Time.Before(mended.Truncate(time.Second)), "the hour for which the pod ran on is saved too")
	})
}

func TestASnapshotWhoseObjectVanishedUnseenIsKeptUntilItsNameIsReused(t *testing.T) {
	withFixture(t, func(t *testing.T, f *fixture) {
		f.runPod("web")
		f.create("s", of("web"))
		id := f.status("s").ID
		f.resign()
		// As after a restore of etcd.
		lost := f.Informer.Get(namespace, "s").DeepCopy()
		lost.Finalizers = nil
		_, err := f.client.In(namespace).Update(t.Context(), lost, metav1.UpdateOptions{})
		require.NoError(t, err)
		f.delete("s")
		f.elect()
		settle(time.Hour)
		assert.Len(t, f.hosts.Holders(id), 2)
		f.create("s", of("web"))
		settle(time.Hour)
		assert.Empty(t, f.hosts.Holders(id))
	})
}
