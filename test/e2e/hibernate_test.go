//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	tokenFile           = "/var/run/secrets/kubernetes.io/serviceaccount/token"
	damagedChunksMetric = "vmpool_host_store_corrupt_total"
)

// withSettings mounts the ConfigMap "settings" at /settings.
func withSettings(pod *corev1.Pod) *corev1.Pod {
	source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "settings"}}
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "settings", VolumeSource: corev1.VolumeSource{ConfigMap: source}})
	pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: "settings", MountPath: "/settings"})
	return pod
}

func setSetting(e *harness.Env, value string) {
	e.Apply("apiVersion: v1\nkind: ConfigMap\nmetadata: {name: settings}\ndata: {value: " + value + "}")
}

// podOfToken returns the pod that the API server takes a token to be bound to.
func podOfToken(e *harness.Env, token string) string {
	e.T.Helper()
	request := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
	review, err := e.Kube.AuthenticationV1().TokenReviews().Create(e.T.Context(), request, metav1.CreateOptions{})
	require.NoError(e.T, err)
	require.True(e.T, review.Status.Authenticated, review.Status.Error)
	return strings.Join(review.Status.User.Extra["authentication.kubernetes.io/pod-name"], ",")
}

func TestHibernationAcrossHostsLosesNothing(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)[:2]
	e.WaitEmpty(harness.DefaultPool)
	setSetting(e, "first")
	image := serveOwnImage(e)
	pod := withSettings(keeperPod("sleeper", hosts[0]))
	pod.Spec.Containers[0].Image = image.reference
	k := startKeeper(e, pod)
	image.withdraw()
	before := e.GetPod(k.name)
	e.Exec(k.name, "echo page > /data/index.html; httpd -p 8080 -h /data")
	e.Start(keeperPod("client", hosts[0]))

	k.askToSleep("yes")
	awaitPodEvent(e, k.name, "InvalidAnnotation", `"yes"`)
	e.WaitReady(k.name)

	for round, values := range [][2]string{{"true", `"false"`}, {"True ", "null"}, {"true", `"false"`}} {
		to := hosts[(round+1)%2]
		k.write(1024)
		e.Exec(k.name, fmt.Sprint("echo round ", round, " > /proc/1/fd/1"))
		awake, offered := e.GetPod(k.name), e.PoolNode(harness.DefaultPool).Status.Allocatable

		k.askToSleep(values[0])
		asleep := k.awaitSleep()
		assert.Len(t, holdersOf(e, asleep), 2)
		assert.Equal(t, before.Status.PodIP, asleep.Status.PodIP)
		assert.Equal(t, corev1.ConditionFalse, harness.Condition(asleep, corev1.PodReady).Status)
		waitForNoVM(e, awake)
		assert.Contains(t, e.WaitLog(k.name, fmt.Sprint("round ", round)), "started")
		assert.Contains(t, e.TryKubectl("exec", k.name, "--", "true").Stderr, "asleep")
		if round == 0 {
			awaitRoomFor(e, asleep, offered)
		}
		setting := fmt.Sprint("round-", round)
		setSetting(e, setting)

		asked := time.Now()
		woken := k.wakeOn(to, values[1])
		waking := time.Since(asked)
		assert.Equal(t, before.Status.PodIP, woken.Status.PodIP)
		assert.Equal(t, before.Status.ContainerStatuses[0].State, woken.Status.ContainerStatuses[0].State)
		assert.Equal(t, "page", e.WaitExec("client", "timeout 5 wget -q -O - http://"+woken.Status.PodIP+":8080"))
		assertFreshSurroundings(k, setting, waking)
	}
	assert.Regexp(t, `^started \S+\nround 0\nround 1\nround 2$`, e.Kubectl("logs", k.name))
}

// awaitRoomFor returns once the Node offers a sleeping pod's requests anew, since kube-scheduler still counts them.
func awaitRoomFor(e *harness.Env, asleep *corev1.Pod, before corev1.ResourceList) {
	want := before.Memory().Value() + asleep.Spec.Containers[0].Resources.Requests.Memory().Value()
	e.Eventually("the Node to offer the sleeping pod's memory", func() error {
		if now := e.PoolNode(harness.DefaultPool).Status.Allocatable.Memory(); now.Value() < want {
			return fmt.Errorf("it offers %s, and offered %s", now, before.Memory())
		}
		return nil
	})
}

// The guest is told the time during its wake, so its clock can be late by as long as that took, but not by its sleeps,
// which add up.
func assertFreshSurroundings(k *keeper, setting string, waking time.Duration) {
	earliest := time.Now().Add(-waking).Unix()
	words := strings.Fields(k.Exec(k.name, "date +%s; cat /settings/value; echo; cat "+tokenFile))
	require.Len(k.T, words, 3)
	clock, err := strconv.ParseInt(words[0], 10, 64)
	require.NoError(k.T, err)
	assert.GreaterOrEqual(k.T, clock, earliest)
	assert.LessOrEqual(k.T, clock, time.Now().Unix()+1)
	assert.Equal(k.T, setting, words[1])
	assert.Equal(k.T, k.name, podOfToken(k.Env, words[2]))
}

// One pod goes through each fault in turn, starting on a host that ends up destroyed.
func TestASleepingPodOutlivesFaults(t *testing.T) {
	e := harness.Plain(t)
	others := e.Hosts(harness.DefaultPool, 2)
	// With nothing kept free, a full disk fails the save only after the pod has been paused.
	doomed, err := e.AddHostWithDisk(t.Context(), harness.DefaultPool, "4Gi", "--reserve-disk=1Gi", "--snapshot-min-free=0")
	require.NoError(t, err)
	t.Cleanup(func() {
		e.Kubectl("delete", "pods", "--all", "--force", "--grace-period=0")
		_ = harness.Try(harness.DevclusterCommand(e.Dir, "host", "remove", doomed)) // fails if the test has done it
		e.Kubectl("delete", "vmhost", doomed, "--ignore-not-found")
	})
	deleteSnapshotsAfter(e)
	k := startKeeper(e, keeperPod("sleeper", doomed))
	for _, step := range []struct {
		name string
		run  func(k *keeper, doomed string, others []string)
	}{
		{"a full disk", sleepOnAFullDisk},
		{"kills in mid-save", sleepThroughKills},
		{"a flipped bit", wakeWithAFlippedBit},
		{"a drain and a lost host", wakeAfterADrainAndALoss},
	} {
		require.True(t, t.Run(step.name, func(t *testing.T) {
			k.Env = e.For(t)
			step.run(k, doomed, others)
		}))
	}
}

func sleepOnAFullDisk(k *keeper, host string, _ []string) {
	k.write(8 << 10)
	require.NoError(k.T, k.FillDisk(k.T.Context(), host, 2*mebibyte))
	k.askToSleep("true")
	awaitPodEvent(k.Env, k.name, "HibernateFailed", "no space left")
	k.assertKeptBy(k.name)

	require.NoError(k.T, k.FreeDisk(k.T.Context(), host))
	k.awaitSleep()
	k.wakeOn(host, "null")
}

func sleepThroughKills(k *keeper, host string, _ []string) {
	k.write(16 << 10)
	before := chunkFiles(k.Env, host)
	k.askToSleep("true")
	// Eventually polls too slowly to catch the save at its start.
	require.Eventually(k.T, func() bool { return len(addedChunks(k.Env, host, before)) > 0 }, harness.Patience, time.Millisecond)
	leaderKilled := make(chan error, 1)
	go func() {
		_, err := k.StopLeader(k.T.Context(), harness.DefaultPool, syscall.SIGKILL)
		leaderKilled <- err
	}()
	require.NoError(k.T, errors.Join(k.RestartHost(k.T.Context(), host), <-leaderKilled))
	k.awaitSleep()
	k.wakeOn(host, "null")
}

func addedChunks(e *harness.Env, host string, before map[string]int64) map[string]int64 {
	added := chunkFiles(e, host)
	maps.DeleteFunc(added, func(path string, _ int64) bool { return before[path] != 0 })
	return added
}

func wakeWithAFlippedBit(k *keeper, host string, _ []string) {
	k.write(1024)
	chunks := chunkFiles(k.Env, host)
	k.askToSleep("true")
	require.Contains(k.T, holdersOf(k.Env, k.awaitSleep()), host)

	// The largest is of the random bytes just written.
	added := addedChunks(k.Env, host, chunks)
	require.NotEmpty(k.T, added)
	path := slices.MaxFunc(slices.Collect(maps.Keys(added)), func(a, b string) int { return int(added[a] - added[b]) })
	found := k.HostMetric(host, damagedChunksMetric, nil)
	content, err := os.ReadFile(path)
	require.NoError(k.T, err)
	content[len(content)/2] ^= 1
	require.NoError(k.T, os.WriteFile(path, content, 0o600))

	k.wakeOn(host, "null")
	assert.Greater(k.T, k.HostMetric(host, damagedChunksMetric, nil), found)
}

func wakeAfterADrainAndALoss(k *keeper, doomed string, others []string) {
	k.write(64)
	createSnapshot(k.Env, "kept", "podName: "+k.name)
	require.Contains(k.T, awaitSnapshotCondition(k.Env, "kept", v1alpha1.SnapshotReady).Hosts, doomed)
	k.askToSleep("true")
	holders := holdersOf(k.Env, k.awaitSleep())
	require.Contains(k.T, holders, doomed)
	awaitHolders := func(without string) {
		k.T.Helper()
		enough := func(hosts []string) bool { return len(hosts) == 2 && !slices.Contains(hosts, without) }
		k.WaitPod(k.name, "to have two copies apart from "+without, func(pod *corev1.Pod) bool { return enough(holdersOf(k.Env, pod)) })
		awaitSnapshot(k.Env, "kept", "to have two copies apart from "+without, func(status v1alpha1.VMSnapshotStatus) bool { return enough(status.Hosts) })
	}

	drained := hostOutside(k.Env, holders, doomed)
	drain := func(on bool) {
		k.Kubectl("patch", "vmhost", drained, "--type=merge", fmt.Sprintf(`--patch={"spec":{"drain":%t}}`, on))
	}
	drain(true)
	k.T.Cleanup(func() { drain(false) })
	k.Kubectl("wait", "vmhost/"+drained, "--for=condition=Drained", "--timeout="+harness.Patience.String())
	awaitHolders(drained)
	drain(false)

	// The pod wakes from the copy that the drain made, while the pool still hopes for its last host.
	k.Devcluster("host", "remove", doomed)
	k.wakeOn(drained, "null")

	k.Kubectl("delete", "vmhost", doomed)
	copied := awaitSnapshot(k.Env, "kept", "to have its lost copy again", func(status v1alpha1.VMSnapshotStatus) bool {
		return status.Copies == 2 && !slices.Contains(status.Hosts, doomed)
	})
	assert.Subset(k.T, others, copied.Hosts)
}
