//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	forkCount = 20
	// sharedMiB is what the source has in memory for its forks to share.
	sharedMiB = 24
)

// announcer waits until it finds itself in a fork, and at once says who it is. It starts no process
// to read these, so it would see any that was set only after it had resumed.
const announcer = `(while read name < /proc/sys/kernel/hostname; [ $name = source ]; do sleep 0.2; done
read random < /proc/sys/kernel/random/uuid; read token < ` + tokenFile + `; read setting < /settings/value
echo "fork $name $random $token $setting $(ip -o -4 address show scope global | wc -l) $(ip -o -4 address show scope global)") &
`

var announcement = regexp.MustCompile(`(?m)^fork (\S+) (\S+) (\S+) (\S+) 1 .* inet ([\d.]+)/`)

func TestSnapshotsAndForks(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	e.WaitEmpty(harness.DefaultPool)
	deleteSnapshotsAfter(e)
	setSetting(e, "old")
	source := withSettings(keeperPod("source", hosts[0]))
	source.Spec.RestartPolicy = corev1.RestartPolicyAlways
	source.Spec.Containers[0].Command[2] = announcer + keeperScript
	source.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}
	k := startKeeper(e, source)
	e.Exec(k.name, fmt.Sprint("dd if=/dev/urandom of=/dev/shm/shared bs=1M count=", sharedMiB))

	require.True(t, t.Run("during a streaming exec", func(t *testing.T) { snapshotDuringAStream(e.For(t)) }))
	t.Run("refusals", func(t *testing.T) { refuseForks(e.For(t), source, hosts[0]) })
	t.Run("a Deployment of forks", func(t *testing.T) {
		k.Env = e.For(t)
		deployForks(k, source)
	})
	t.Run("on delete, and expiry", func(t *testing.T) {
		k.Env = e.For(t)
		snapshotOnDelete(k, source, hosts[1])
	})
}

func snapshotDuringAStream(e *harness.Env) {
	stream := e.KubectlCommand("exec", "source", "--", "sh", "-c", `i=0; until [ -e /dev/shm/stop ]; do echo $i; i=$((i+1)); sleep 0.02; done; echo end`)
	output, err := stream.StdoutPipe()
	require.NoError(e.T, err)
	require.NoError(e.T, stream.Start())
	e.T.Cleanup(func() { _ = stream.Process.Kill() })
	lines := bufio.NewScanner(output)
	require.True(e.T, lines.Scan())

	createSnapshot(e, "base", "podName: source")
	status := awaitSnapshotCondition(e, "base", v1alpha1.SnapshotReady)
	assert.EqualValues(e.T, 2, status.Copies)
	assert.Greater(e.T, status.SizeBytes, int64(sharedMiB*mebibyte))
	assert.Regexp(e.T, `base +source +True .* \d+(\.\d+)?Mi +2/2`, e.Kubectl("get", "vmsnapshots"))

	e.Exec("source", "touch /dev/shm/stop")
	for next := 0; lines.Text() != "end"; next++ {
		require.Equal(e.T, strconv.Itoa(next), lines.Text())
		require.True(e.T, lines.Scan(), "the stream broke")
	}
	require.NoError(e.T, stream.Wait())
}

func refuseForks(e *harness.Env, source *corev1.Pod, host string) {
	different := forkOf(source, "different", "base", host)
	different.Spec.Containers[0].Command = []string{"true"}
	e.Create(different)
	assert.Contains(e.T, awaitRefusal(e, "different", "SnapshotMismatch"), "command")

	elsewhere := e.In(e.NewNamespace(nil))
	setSetting(elsewhere, "other")
	elsewhere.Create(forkOf(source, "outsider", "base", host))
	assert.Contains(e.T, awaitRefusal(elsewhere, "outsider", "WaitingForSnapshot"), "base")
}

func deployForks(k *keeper, source *corev1.Pod) {
	e, labels := k.Env, map[string]string{"app": "fork"}
	setSetting(e, "new")
	_, err := e.Kube.AppsV1().Deployments(e.Namespace).Create(e.T.Context(), &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: "fork"},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(forkCount)),
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{
				ObjectMeta: metav1.ObjectMeta{Labels: labels, Annotations: map[string]string{api.AnnotationRestoreFrom: "base"}},
				Spec:       source.Spec,
			},
		},
	}, metav1.CreateOptions{})
	require.NoError(e.T, err)
	e.Kubectl("rollout", "status", "deployment/fork", "--timeout="+harness.Patience.String())
	forks, err := e.Kube.CoreV1().Pods(e.Namespace).List(e.T.Context(), metav1.ListOptions{LabelSelector: "app=fork"})
	require.NoError(e.T, err)
	require.Len(e.T, forks.Items, forkCount)

	addresses, randoms := map[string]bool{e.GetPod("source").Status.PodIP: true}, map[string]bool{}
	for _, fork := range forks.Items {
		log := e.WaitLog(fork.Name, " inet ")
		said := announcement.FindStringSubmatch(log)
		require.NotNil(e.T, said, log)
		assert.Equal(e.T, fork.Name, said[1])
		assert.Equal(e.T, fork.Name, podOfToken(e, said[3]))
		assert.Equal(e.T, "new", said[4])
		assert.Equal(e.T, fork.Status.PodIP, said[5])
		addresses[said[5]], randoms[said[2]] = true, true
	}
	assert.Len(e.T, addresses, forkCount+1)
	assert.Len(e.T, randoms, forkCount)

	// A fork reads the source's memory without a copy of its own, and its writes reach no other.
	first, second := &forks.Items[0], &forks.Items[1]
	for i := 2; harness.HostOf(second) != harness.HostOf(first); i++ {
		second = &forks.Items[i]
	}
	e.Exec(first.Name, "cat /dev/shm/shared > /dev/null; echo mine | tee /dev/shm/kept-1 /data/kept-1 /kept-1; sync")
	assert.Less(e.T, privateGuestBytes(e, first), int64(sharedMiB*mebibyte))
	k.assertKeptBy(second.Name)
	k.assertKeptBy("source")

	e.Kubectl("delete", "deployment", "fork")
	e.Kubectl("delete", "pods", "--selector=app=fork", "--grace-period=1", "--wait=false")
}

// privateGuestBytes returns how much of a guest's RAM its QEMU has a copy of for itself.
func privateGuestBytes(e *harness.Env, pod *corev1.Pod) (bytes int64) {
	path, err := e.Path(e.T.Context(), harness.HostOf(pod), "/proc/"+e.VMProcess(pod)+"/smaps")
	require.NoError(e.T, err)
	mappings, err := os.ReadFile(path)
	require.NoError(e.T, err)
	ram := regexp.MustCompile(`(?s)\nSize: +262144 kB.*?\nAnonymous: +(\d+) kB`).FindAllStringSubmatch(string(mappings), -1)
	require.NotEmpty(e.T, ram, "no mapping is as large as the guest's RAM")
	for _, mapping := range ram {
		kibibytes, err := strconv.ParseInt(mapping[1], 10, 64)
		require.NoError(e.T, err)
		bytes += kibibytes << 10
	}
	return bytes
}

func snapshotOnDelete(k *keeper, source *corev1.Pod, host string) {
	e := k.Env
	k.write(64)
	k.annotate(fmt.Sprintf(`%q: "last"`, api.AnnotationSnapshotOnDelete))
	e.Kubectl("delete", "pod", "source", "--wait=false")
	e.WaitGone("source")
	awaitSnapshotCondition(e, "last", v1alpha1.SnapshotReady)
	e.Start(forkOf(source, "heir", "last", host))

	e.Kubectl("patch", "vmsnapshot", "last", "--type=merge", `--patch={"spec":{"ttl":"1s"}}`)
	e.Kubectl("wait", "vmsnapshot/last", "--for=delete", "--timeout="+harness.Patience.String())
	assert.Equal(e.T, []string{"vmsnapshot.vmpool.io/base"}, strings.Fields(e.Kubectl("get", "vmsnapshots", "--output=name")))
	k.assertKeptBy("heir")
}
