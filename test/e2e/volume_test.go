//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// These tests are not parallel, since others count the hosts' snapshots and disk.

func TestAStatefulSetsDataOutlivesItsPodAndItsHost(t *testing.T) {
	e := harness.Plain(t)
	others := e.Hosts(harness.DefaultPool, 2)
	s := isolateHost(e, e.TemporaryHost(harness.DefaultPool))
	deleteClaimsAfter(e)
	e.Apply(fmt.Sprintf(`
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      runtimeClassName: %[1]s
      containers: [{name: main, image: %[2]s, command: [sh, -c, %[3]q], volumeMounts: [{name: data, mountPath: /data}]}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {storageClassName: %[1]s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 64Mi}}}
`, poolClass, devcluster.BusyboxImage, harness.Idle))
	const sum = "cat /data/* 2>/dev/null | md5sum"
	sums := map[string]string{}
	// Nothing is synced: a pod that is stopped loses no write.
	write := func(pod, file string) {
		sums[pod] = e.WaitExec(pod, "head -c 2000000 /dev/urandom > /data/"+file+" && "+sum)
	}
	replace := func(name string) *corev1.Pod {
		old := e.GetPod(name)
		e.Kubectl("delete", "pod", name, "--wait=false")
		e.WaitPod(name, "to be replaced", func(pod *corev1.Pod) bool { return pod.UID != old.UID })
		pod := e.WaitReady(name)
		require.Equal(t, sums[name], e.WaitExec(name, sum))
		return pod
	}
	for _, name := range []string{"db-0", "db-1"} {
		require.Equal(t, s.host, harness.HostOf(e.WaitReady(name)))
		write(name, "first")
	}
	require.NotEqual(t, sums["db-0"], sums["db-1"])
	for _, host := range others {
		s.setSpec(host, "unschedulable", false)
		s.awaitState(host, "Ready")
	}
	assert.Equal(t, s.host, harness.HostOf(replace("db-0")), "a pod prefers its volume's host, although others are emptier")

	// At the drain one volume is attached, and the other has only just been detached.
	write("db-0", "second")
	write("db-1", "second")
	before, detached := e.GetPod("db-0"), volumeOfClaim(e, "data-db-1")
	e.Kubectl("scale", "statefulset", "db", "--replicas=1")
	e.WaitGone("db-1")
	s.setSpec(s.host, "drain", true)
	e.Kubectl("wait", "vmhost", s.host, "--for=condition=Drained", "--timeout="+harness.Patience.String())
	e.Devcluster("host", "remove", s.host)
	e.Kubectl("delete", "vmhost", s.host)

	moved := e.WaitReady("db-0")
	assert.Equal(t, before.UID, moved.UID)
	assert.Contains(t, others, harness.HostOf(moved))
	copies := strings.Split(awaitVolume(e, detached, "to be on other hosts", func(annotations map[string]string) bool {
		return annotations[api.AnnotationVolumeState] == "Detached" && !strings.Contains(annotations[api.AnnotationVolumeCopies], s.host)
	})[api.AnnotationVolumeCopies], ",")
	assert.GreaterOrEqual(t, len(copies), 2)
	// The next VM reads the disk, and not the memory that came with the move.
	replace("db-0")
	e.Kubectl("scale", "statefulset", "db", "--replicas=2")
	e.WaitReady("db-1")
	assert.Equal(t, sums["db-1"], e.WaitExec("db-1", sum))
}

func TestVolumesTravelWithMovesAndHibernation(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	deleteClaimsAfter(e)
	// Copies run beside the moves, and must not get in their way.
	class := createClass(e, "eager", "parameters: {copyInterval: 2s},")
	createClaim(e, "data", class, "")
	createClaim(e, "raw", poolClass, "volumeMode: Block,")
	pod := pinnedTo(hosts[0], withDevice(claimant("writer", "data"), "raw"))
	// Each line has its own number, so a lost or repeated write shows.
	pod.Spec.Containers[0].Command[2] = `trap 'exit 0' TERM; i=0; while :; do i=$((i+1)); echo $i >> /data/log; sync /data/log; sleep 0.05; done`
	e.Start(pod)
	const rawSum = "head -c 1048576 /dev/raw | md5sum"
	raw := e.WaitExec("writer", "dd if=/dev/urandom of=/dev/raw bs=64k count=16 conv=fsync && "+rawSum)
	volume := volumeOfClaim(e, "data")
	awaitVolume(e, volume, "to be copied", func(annotations map[string]string) bool { return annotations[api.AnnotationVolumeCopies] != "" })

	e.Move("writer", hosts[1])
	awaitNoDiskOn(e, hosts[0], volume)
	assert.Equal(t, raw, e.WaitExec("writer", rawSum))
	e.Exec("writer", "echo unsynced > /data/note")

	e.Kubectl("annotate", "pod", "writer", api.AnnotationHibernate+"=true")
	e.Kubectl("wait", "pod", "writer", "--for=condition="+api.ConditionHibernated, "--timeout="+harness.Patience.String())
	awaitVolumeState(e, volume, "Asleep")
	e.Create(withDevice(claimant("reader", "data"), "raw"))
	assert.Contains(t, awaitWaiting(e, "reader", "VolumeInUse"), "pod "+e.Namespace+"/writer has it")
	e.Kubectl("annotate", "pod", "writer", "--overwrite", api.AnnotationHibernate+"=false", api.AnnotationHostSelector+"="+onlyHost(hosts[0]))
	woken := e.WaitPod("writer", "to be awake", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, api.ConditionHibernated).Reason == "Awake"
	})
	require.Equal(t, hosts[0], harness.HostOf(woken))
	lines := e.WaitExec("writer", "wc -l < /data/log")
	assert.Equal(t, corev1.PodPending, e.GetPod("reader").Status.Phase)

	e.Kubectl("delete", "pod", "writer")
	e.WaitReady("reader")
	assert.Equal(t, "whole unsynced", e.WaitExec("reader",
		`n=$(wc -l < /data/log); [ $n -ge `+lines+` ] && seq $n | cmp - /data/log && echo whole $(cat /data/note) || echo broken`))
	assert.Equal(t, raw, e.Exec("reader", rawSum))

	e.Exec("reader", "echo before sleep > /data/note")
	e.Kubectl("annotate", "pod", "reader", api.AnnotationHibernate+"=true")
	e.Kubectl("wait", "pod", "reader", "--for=condition="+api.ConditionHibernated, "--timeout="+harness.Patience.String())
	e.Kubectl("delete", "pod", "reader")
	e.Start(claimant("heir", "data"))
	assert.Equal(t, "before sleep", e.Exec("heir", "cat /data/note"), "a pod that never woke had not synced this")
}

func TestClaims(t *testing.T) {
	e := harness.Plain(t)
	for name, run := range map[string]func(*harness.Env){
		"an ephemeral volume has its group and its size, and goes with its pod": ephemeralVolume,
		"a block device is open only to the containers that ask for it":         blockDevice,
		"a retained volume outlives its claim":                                  retainedVolume,
		"what the pool cannot give is refused by name":                          refusedClaims,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := e.For(t)
			e = e.In(e.NewNamespace(nil))
			deleteClaimsAfter(e)
			run(e)
		})
	}
}

func ephemeralVolume(e *harness.Env) {
	pod := claimant("scratch", "work")
	pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
	pod.Spec.Volumes[0].VolumeSource = corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &poolClass, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("20Mi")}},
		},
	}}}
	host, volume := harness.HostOf(e.Start(pod)), volumeOfClaim(e, "scratch-work")
	assert.Equal(e.T, "2000 2775\n2000 644", e.WaitExec("scratch", "touch /work/file && stat -c '%g %a' /work /work/file"))
	assert.Contains(e.T, e.Exec("scratch", "dd if=/dev/zero of=/work/file bs=1M count=21 2>&1 || true"), "No space left on device")
	assert.Equal(e.T, "written", e.Exec("scratch", "dd if=/dev/zero of=/work/file bs=1M count=8 && echo written"))

	createSnapshot(e, "saved", "podName: scratch")
	deleteSnapshotsAfter(e)
	awaitSnapshotCondition(e, "saved", "Ready")
	fork := harness.Pod("fork", harness.Idle)
	fork.Annotations = map[string]string{api.AnnotationRestoreFrom: "saved"}
	e.Create(fork)
	assert.Contains(e.T, awaitWaiting(e, "fork", "SnapshotMismatch"), "spec.volumes[work] of the saved pod was a claim")

	require.Len(e.T, disksOn(e, host, volume), 1)
	e.Kubectl("delete", "pod", "scratch")
	awaitVolumeGone(e, volume)
	assert.Empty(e.T, disksOn(e, host, volume))
}

func blockDevice(e *harness.Env) {
	createClaim(e, "raw", poolClass, "volumeMode: Block,")
	pod := withDevice(harness.Pod("first", harness.Idle), "raw")
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "other", Image: devcluster.BusyboxImage, Command: []string{"sh", "-c", harness.Idle}})
	e.Start(pod)
	assert.Equal(e.T, "33554432 0", e.WaitExec("first", `echo $(blockdev --getsize64 /dev/raw) $(head -c 65536 /dev/raw | tr -d '\0' | wc -c)`))
	numbers := e.Exec("first", `printf greeting > /dev/raw && stat -c '0x%t 0x%T' /dev/raw`)
	denied := e.TryKubectl("exec", "first", "--container=other", "--", "sh", "-c", "mknod /dev/own b $(printf '%d ' "+numbers+") && head -c 8 /dev/own")
	assert.Contains(e.T, denied.Stderr, "/dev/own: Operation not permitted")
	e.Kubectl("delete", "pod", "first")

	second := withDevice(harness.Pod("second", harness.Idle), "raw")
	second.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	e.Start(second)
	assert.Equal(e.T, "greeting", e.WaitExec("second", "! printf other > /dev/raw && head -c 8 /dev/raw"))
	e.Create(claimant("mistaken", "raw"))
	assert.Contains(e.T, awaitWaiting(e, "mistaken", "UnsupportedPodSpec"), "claim raw has volumeMode Block, and is in volumeMounts")
}

func retainedVolume(e *harness.Env) {
	class := createClass(e, "kept", "reclaimPolicy: Retain,")
	createClaim(e, "data", class, "")
	host, volume := harness.HostOf(e.Start(claimant("first", "data"))), volumeOfClaim(e, "data")
	e.WaitExec("first", "echo kept > /data/file && chmod 600 /data/file")
	e.Kubectl("delete", "pod/first", "pvc/data")
	awaitOutput(e, "Released", "get", "pv", volume, "--output=jsonpath={.status.phase}")

	e.Kubectl("patch", "pv", volume, "--type=merge", `--patch={"spec":{"claimRef":null}}`)
	awaitOutput(e, "Available", "get", "pv", volume, "--output=jsonpath={.status.phase}")
	createClaim(e, "again", class, "volumeName: "+volume+",")
	awaitOutput(e, "Bound", "get", "pvc", "again", "--output=jsonpath={.status.phase}")
	second := claimant("second", "again")
	second.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
	e.Start(second)
	assert.Equal(e.T, "kept", e.WaitExec("second", "cat /again/file"), "the group is given root's file too")

	e.Kubectl("delete", "pod/second", "pvc/again")
	e.Kubectl("delete", "pv", volume, "--wait=false")
	awaitOutput(e, "VolumeRetained", "events", "--namespace=default", "--for=persistentvolume/"+volume)
	require.Len(e.T, disksOn(e, host, volume), 1)
	e.Kubectl("patch", "pv", volume, "--type=merge", `--patch={"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)
	awaitVolumeGone(e, volume)
	assert.Empty(e.T, disksOn(e, host, volume))
}

func refusedClaims(e *harness.Env) {
	e.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: %s},
  spec: {storageClassName: nfs, accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, nfs: {server: nfs.test, path: /}}}`, e.Namespace))
	awaitOutput(e, "Available", "get", "pv", e.Namespace, "--output=jsonpath={.status.phase}")
	createClaim(e, "foreign", "nfs", "volumeName: "+e.Namespace+",")
	awaitOutput(e, "Bound", "get", "pvc", "foreign", "--output=jsonpath={.status.phase}")
	e.Create(claimant("stranger", "foreign"))
	assert.Contains(e.T, awaitWaiting(e, "stranger", "UnsupportedPodSpec"), `spec.volumes[foreign] is refused: claim foreign has the storage class "nfs"`)
	e.Kubectl("delete", "pod/stranger", "pvc/foreign", "pv/"+e.Namespace)

	e.Apply(fmt.Sprintf(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: shared},
  spec: {storageClassName: %s, accessModes: [ReadWriteMany], resources: {requests: {storage: 32Mi}}}}`, poolClass))
	e.Create(claimant("sharer", "shared"))
	awaitOutput(e, "spec.accessModes ReadWriteMany is refused", "events", "--for=persistentvolumeclaim/shared")
	assert.Empty(e.T, volumeOfClaim(e, "shared"))
}
