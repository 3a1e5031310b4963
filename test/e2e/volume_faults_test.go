//go:build e2e

package e2e

import (
	"context"
	"errors"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// exposed is a claim whose pods run on a host that loses unsynced writes with its power.
type exposed struct {
	scaleIn
	other, volume string
}

func TestAVolumeIsNeverOlderThanItsLastSyncedWriteUnlessAskedFor(t *testing.T) {
	e := harness.Plain(t)
	others := e.Hosts(harness.DefaultPool, 2)
	t.Cleanup(func() {
		assert.NoError(t, errors.Join(e.HealAll(context.Background()), e.SetControllerArgs(context.Background(), harness.DefaultPool)))
	})
	require.NoError(t, e.SetControllerArgs(t.Context(), harness.DefaultPool, "--host-lease-duration="+shortLease.String(), "--volume-copy-interval=2s"))
	x := &exposed{scaleIn: scaleIn{Env: e, host: e.Devcluster("host", "add", "--pool="+harness.DefaultPool, "--disk=8Gi")}, other: others[0]}
	e.RemoveHostAfter(x.host)
	deleteClaimsAfter(e)
	createClaim(e, "data", poolClass, "")
	for _, step := range []struct {
		name string
		run  func(*exposed)
	}{
		{"a synced write survives the host's power loss", syncedWriteSurvives},
		{"through a partition the next pod waits for the newest data", partitionedVolumeWaits},
		{"a hibernated pod needs nothing of its last host", sleeperOutlivesItsHost},
		{"a lost host is never drained, and its volume goes back only when asked", lostVolumeGoesBack},
	} {
		require.True(t, t.Run(step.name, func(t *testing.T) {
			x.Env = e.For(t)
			step.run(x)
		}))
	}
}

func (x *exposed) write(pod, text string) {
	x.T.Helper()
	x.WaitExec(pod, "echo "+text+" | dd of=/data/file conv=fsync && sync /data")
}

func syncedWriteSurvives(x *exposed) {
	pod := pinnedTo(x.host, claimant("first", "data"))
	pod.Spec.RestartPolicy = corev1.RestartPolicyAlways
	x.Start(pod)
	x.volume = volumeOfClaim(x.Env, "data")
	x.write("first", "synced")
	x.Devcluster("host", "kill", x.host)
	x.Devcluster("host", "start", x.host)
	// On a slow machine the host is given up first. Either way another VM gets the disk.
	x.Kubectl("delete", "pod", "first", "--grace-period=1")
	x.Start(pinnedTo(x.host, claimant("second", "data")))
	assert.Equal(x.T, "synced", x.WaitExec("second", "cat /data/file"))
}

func partitionedVolumeWaits(x *exposed) {
	x.Create(pinnedTo(x.other, claimant("third", "data")))
	awaitWaiting(x.Env, "third", "VolumeInUse")
	x.awaitState(x.host, "Ready")
	x.write("second", "newest")
	x.Devcluster("host", "cut", x.host)
	// Not even a pod that Kubernetes has forgotten lets go of the volume.
	x.Kubectl("delete", "pod", "second", "--force", "--grace-period=0")
	assert.Contains(x.T, awaitWaiting(x.Env, "third", "VolumeLost"), "its newest data is on host "+x.host+", which is lost")

	x.Devcluster("host", "heal", x.host)
	x.WaitReady("third")
	assert.Equal(x.T, "newest", x.WaitExec("third", "cat /data/file"))
	awaitNoDiskOn(x.Env, x.host, x.volume)
}

func sleeperOutlivesItsHost(x *exposed) {
	x.awaitState(x.host, "Ready")
	x.Move("third", x.host)
	x.write("third", "asleep")
	x.Kubectl("annotate", "pod", "third", api.AnnotationHibernate+"=true")
	x.Kubectl("wait", "pod", "third", "--for=condition="+api.ConditionHibernated, "--timeout="+harness.Patience.String())
	x.Devcluster("host", "kill", x.host)
	x.Kubectl("annotate", "pod", "third", "--overwrite", api.AnnotationHibernate+"=false", api.AnnotationHostSelector+"="+onlyHost(x.other))
	x.WaitReady("third")
	// From the disk, and not from the guest's cache.
	assert.Equal(x.T, "asleep", x.WaitExec("third", "dd if=/data/file iflag=direct bs=4096"))
	x.Devcluster("host", "start", x.host)
	awaitNoDiskOn(x.Env, x.host, x.volume)
}

func lostVolumeGoesBack(x *exposed) {
	x.awaitState(x.host, "Ready")
	x.Move("third", x.host)
	x.write("third", "copied")
	written := time.Now()
	awaitVolume(x.Env, x.volume, "to be copied while it is attached", func(annotations map[string]string) bool {
		copied, _ := time.Parse(time.RFC3339, annotations[api.AnnotationVolumeCopied])
		return copied.After(written)
	})
	x.Devcluster("host", "remove", x.host)
	x.setSpec(x.host, "dead", true)
	x.setSpec(x.host, "drain", true)
	x.awaitDrainReason("HandingOverVolumes", x.volume)

	x.Create(claimant("fourth", "data"))
	awaitWaiting(x.Env, "fourth", "VolumeLost")
	x.Kubectl("annotate", "pv", x.volume, api.AnnotationAcceptOlder+"=yes")
	awaitOutput(x.Env, "OlderDiskRefused", "events", "--namespace=default", "--for=persistentvolume/"+x.volume)
	asked := regexp.MustCompile(`go on from the copy of \S+: kubectl annotate pv ` + x.volume + ` (\S+)$`).FindStringSubmatch(awaitWaiting(x.Env, "fourth", "VolumeLost"))
	require.NotNil(x.T, asked, x.GetPod("fourth").Status.Message)
	x.Kubectl("annotate", "pv", x.volume, asked[1])
	x.WaitReady("fourth")
	assert.Equal(x.T, "copied", x.WaitExec("fourth", "cat /data/file"))
	assert.NotContains(x.T, awaitVolumeState(x.Env, x.volume, "Attached"), api.AnnotationAcceptOlder)
	x.Kubectl("wait", "vmhost", x.host, "--for=condition=Drained", "--timeout="+harness.Patience.String())
}

func TestTheAutoscalerKeepsTheHostThatHasAVolumesOnlyCopy(t *testing.T) {
	s := scaleSecondPool(harness.Plain(t), "--autoscale-hold=2s", "--autoscale-headroom=0")
	deleteClaimsAfter(s.Env)
	createClaim(s.Env, "data", api.NodeName(harness.SecondPool), "")
	doomed := scaleIn{Env: s.Env, host: harness.HostOf(s.Start(harness.OnPool(claimant("first", "data"), harness.SecondPool)))}
	s.WaitExec("first", "echo only | dd of=/data/file conv=fsync && sync /data")
	s.cordonFixed(false)

	// The autoscaler removes a dead host without a hold, as soon as it is drained.
	s.Devcluster("host", "cut", doomed.host)
	doomed.setSpec(doomed.host, "dead", true)
	doomed.awaitDrainReason("HandingOverVolumes", volumeOfClaim(s.Env, "data"))
	s.Create(harness.OnPool(claimant("second", "data"), harness.SecondPool))
	awaitWaiting(s.Env, "second", "VolumeLost")
	require.Equal(t, "draining", doomed.vmHost().Annotations[api.AnnotationScaleIn])

	s.Devcluster("host", "heal", doomed.host)
	s.WaitReady("second")
	assert.Equal(t, "only", s.WaitExec("second", "cat /data/file"))
	s.Kubectl("wait", "vmhost", doomed.host, "--for=delete", "--timeout="+harness.Patience.String())
}
