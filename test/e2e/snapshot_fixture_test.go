//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/vmsnapshots"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// keeperScript holds a secret that is only in its process's memory, and writes it out on SIGUSR1.
const keeperScript = `secret=$(cat /proc/sys/kernel/random/uuid); trap 'exit 0' TERM; trap 'echo $secret > /dev/shm/answer' USR1
mkfifo /dev/shm/answer; echo started $secret; sleep inf & while :; do wait; done`

// keeperPod returns a small pod for a host, with a disk volume at /data.
func keeperPod(name, host string) *corev1.Pod {
	pod := harness.Pod(name, keeperScript)
	pod.Annotations = map[string]string{api.AnnotationHostSelector: onlyHost(host)}
	pod.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
	pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
	pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("128Mi")}
	return pod
}

func onlyHost(host string) string { return corev1.LabelHostname + "=" + host }

// forkOf returns a pod that starts from a snapshot of its like.
func forkOf(pod *corev1.Pod, name, snapshot, host string) *corev1.Pod {
	fork := pod.DeepCopy()
	fork.Name, fork.Annotations = name, map[string]string{api.AnnotationRestoreFrom: snapshot, api.AnnotationHostSelector: onlyHost(host)}
	return fork
}

// A keeper is a running keeperPod, with what it must not lose.
type keeper struct {
	*harness.Env
	name   string
	writes int
	state  string
}

// keeperState covers a process's memory, a file system in memory, a volume and the container's own files.
const keeperState = "kill -USR1 1; cat /dev/shm/answer; md5sum /dev/shm/kept-* /data/kept-* /kept-*"

func startKeeper(e *harness.Env, pod *corev1.Pod) *keeper {
	e.T.Helper()
	e.Start(pod)
	e.WaitLog(pod.Name, "started")
	k := &keeper{Env: e, name: pod.Name}
	k.write(64)
	return k
}

// write adds random files. One stays in the guest's page cache, and one is only on its disk.
func (k *keeper) write(kibibytes int) {
	k.T.Helper()
	k.writes++
	k.state = k.WaitExec(k.name, fmt.Sprintf(`set -e
dd if=/dev/urandom of=/data/kept-%[1]d bs=64k count=1 oflag=direct conv=fsync
dd if=/dev/urandom of=/kept-%[1]d bs=64k count=1
dd if=/dev/urandom of=/dev/shm/kept-%[1]d bs=64k count=%[2]d
%[3]s`, k.writes, kibibytes/64, keeperState))
}

// assertKeptBy checks that a pod, which is the keeper or a fork of it, has all that was written.
func (k *keeper) assertKeptBy(name string) {
	k.T.Helper()
	assert.Equal(k.T, k.state, k.WaitExec(name, keeperState))
	assert.Zero(k.T, k.GetPod(name).Status.ContainerStatuses[0].RestartCount)
}

// annotate applies the members of a JSON object to the keeper's annotations.
func (k *keeper) annotate(members string) {
	k.T.Helper()
	patch := []byte(`{"metadata": {"annotations": {` + members + `}}}`)
	_, err := k.Kube.CoreV1().Pods(k.Namespace).Patch(k.T.Context(), k.name, types.MergePatchType, patch, metav1.PatchOptions{})
	require.NoError(k.T, err)
}

func (k *keeper) askToSleep(value string) {
	k.T.Helper()
	k.annotate(fmt.Sprintf("%q: %q", api.AnnotationHibernate, value))
}

// awaitSleep returns the pod once it is hibernated.
func (k *keeper) awaitSleep() *corev1.Pod {
	k.T.Helper()
	return k.WaitPod(k.name, "to be hibernated", func(pod *corev1.Pod) bool {
		require.Equal(k.T, corev1.PodRunning, pod.Status.Phase, pod.Status.Message)
		return harness.Condition(pod, api.ConditionHibernated).Status == corev1.ConditionTrue
	})
}

// wakeOn wakes the pod on a host by a JSON value of the annotation, and checks that it lost nothing.
func (k *keeper) wakeOn(host, value string) *corev1.Pod {
	k.T.Helper()
	k.annotate(fmt.Sprintf("%q: %s, %q: %q", api.AnnotationHibernate, value, api.AnnotationHostSelector, onlyHost(host)))
	pod := k.WaitReady(k.name)
	assert.Equal(k.T, host, harness.HostOf(pod))
	assert.Equal(k.T, corev1.ConditionFalse, harness.Condition(pod, api.ConditionHibernated).Status)
	k.assertKeptBy(k.name)
	return pod
}

// holdersOf returns the hosts that a sleeping pod's condition names.
func holdersOf(e *harness.Env, pod *corev1.Pod) []string {
	record, err := placement.HibernationOf(pod)
	require.NoError(e.T, err)
	return record.Holders
}

// createSnapshot makes a VMSnapshot from the members of its spec in YAML.
func createSnapshot(e *harness.Env, name, spec string) {
	e.T.Helper()
	e.Apply(fmt.Sprintf("apiVersion: vmpool.io/v1alpha1\nkind: VMSnapshot\nmetadata: {name: %s}\nspec: {%s}", name, spec))
}

// deleteSnapshotsAfter spares later tests the wait for the namespace's deletion.
func deleteSnapshotsAfter(e *harness.Env) {
	e.T.Cleanup(func() {
		if e.T.Failed() {
			e.T.Log(e.TryKubectl("get", "vmsnapshots", "--output=yaml").Stdout)
		}
		e.Kubectl("delete", "vmsnapshots", "--all", "--timeout="+harness.Patience.String())
	})
}

func awaitSnapshot(e *harness.Env, name, what string, condition func(v1alpha1.VMSnapshotStatus) bool) (status v1alpha1.VMSnapshotStatus) {
	e.T.Helper()
	client, err := vmsnapshots.NewClient(e.REST)
	require.NoError(e.T, err)
	e.Eventually("VMSnapshot "+name+" "+what, func() error {
		snapshot, err := client.In(e.Namespace).Get(e.T.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if status = snapshot.Status; !condition(status) {
			return fmt.Errorf("its status is %+v", status)
		}
		return nil
	})
	return status
}

func awaitSnapshotCondition(e *harness.Env, name, condition string) v1alpha1.VMSnapshotStatus {
	e.T.Helper()
	return awaitSnapshot(e, name, "to be "+condition, func(status v1alpha1.VMSnapshotStatus) bool {
		return meta.IsStatusConditionTrue(status.Conditions, condition)
	})
}

// awaitRefusal returns the message of a pod that is held for a reason.
func awaitRefusal(e *harness.Env, name, reason string) string {
	e.T.Helper()
	pod := e.WaitPod(name, "to be held as "+reason, func(pod *corev1.Pod) bool { return pod.Status.Reason == reason })
	assert.Equal(e.T, corev1.PodPending, pod.Status.Phase)
	assert.Empty(e.T, harness.HostOf(pod))
	return pod.Status.Message
}

var chunkPath = regexp.MustCompile(`/store/(chunks|staged)/`)

// chunkFiles returns the sizes of the files that hold a host's chunks, staged ones too, by their paths as the test sees them.
func chunkFiles(e *harness.Env, host string) map[string]int64 {
	e.T.Helper()
	dir, err := e.Path(e.T.Context(), host, devcluster.HostStateDir+"/store")
	require.NoError(e.T, err)
	sizes := map[string]int64{}
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && chunkPath.MatchString(path) {
			var info fs.FileInfo
			if info, err = entry.Info(); err == nil {
				sizes[path] = info.Size()
			}
		}
		// The collector may be at work.
		if errors.Is(err, fs.ErrNotExist) && path != dir {
			return nil
		}
		return err
	})
	require.NoError(e.T, err)
	return sizes
}

// hostOutside returns one of hosts that is not excluded.
func hostOutside(e *harness.Env, hosts []string, excluded ...string) string {
	e.T.Helper()
	at := slices.IndexFunc(hosts, func(host string) bool { return !slices.Contains(excluded, host) })
	require.GreaterOrEqual(e.T, at, 0, "all of %v are among %v", hosts, excluded)
	return hosts[at]
}
