//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

// withSpec lays part of a spec, in YAML, over a pod's.
func withSpec(t *testing.T, pod *corev1.Pod, spec string) *corev1.Pod {
	require.NoError(t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec))
	return pod
}

func awaitPodEvent(e *harness.Env, pod, reason, text string) {
	e.T.Helper()
	startKubectl(e, nil, "get", "events", "--watch", "--field-selector=involvedObject.name="+pod+",reason="+reason).await(text)
}

// reviewPodToken returns the token that a pod has now, having checked that it is bound to the pod.
func reviewPodToken(e *harness.Env, pod *corev1.Pod) string {
	token := e.WaitExec(pod.Name, "cat /var/run/secrets/kubernetes.io/serviceaccount/token")
	review := &authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}
	review, err := e.Kube.AuthenticationV1().TokenReviews().Create(e.T.Context(), review, metav1.CreateOptions{})
	require.NoError(e.T, err)
	require.True(e.T, review.Status.Authenticated, review.Status.Error)
	assert.EqualValues(e.T, []string{string(pod.UID)}, review.Status.User.Extra["authentication.kubernetes.io/pod-uid"])
	return token
}

func TestAPodWaitsForItsSourcesAndFollowsThem(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Create(withSpec(t, harness.Pod("reader", harness.Idle), `
		containers: [{volumeMounts: [{name: all, mountPath: /all}, {name: config, mountPath: /config}, {name: config, mountPath: /fixed, subPath: colour}]}],
		volumes: [{name: config, configMap: {name: settings}}, {name: all, projected: {sources: [
			{secret: {name: keys, optional: true}}, {downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}]}}]`))
	awaitPodEvent(e, "reader", "FailedMount", `volume "config" : configmap "settings" not found`)
	assert.ErrorContains(t, e.TryKubectl("logs", "reader").Err, "is waiting to start: ContainerCreating")

	e.Kubectl("create", "configmap", "settings", "--from-literal=colour=red", "--from-literal=old=1")
	pod := e.WaitReady("reader")
	assert.Equal(t, "red labels", e.Exec("reader", `echo $(cat /config/colour) $(ls /all)`))
	reviewPodToken(e, pod)

	e.Kubectl("patch", "configmap", "settings", "--patch", `{"data": {"colour": "blue", "old": null}}`)
	e.Kubectl("create", "secret", "generic", "keys", "--from-literal=password=one")
	e.Kubectl("label", "pod", "reader", "tier=front")
	e.WaitExec("reader", `grep blue /config/colour && ! ls /config/old && grep one /all/password && grep 'tier="front"' /all/labels`)
	assert.Equal(t, "red", e.Exec("reader", "cat /fixed"), "a subPath mount never changes")

	e.Kubectl("delete", "configmap/settings", "secret/keys")
	e.WaitExec("reader", "! ls /all/password")
	assert.Equal(t, "blue", e.Exec("reader", "cat /config/colour"), "a required source's files stay")
	assert.Zero(t, e.GetPod("reader").Status.ContainerStatuses[0].RestartCount)
	e.Kubectl("delete", "pod", "reader")
}

func TestWhatThePoolCannotGiveIsNamed(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	e.Create(withSpec(t, harness.Pod("refused", harness.Idle), `hostPID: true, volumes: [{name: root, hostPath: {path: /}}]`))
	pod := e.WaitPod("refused", "to be refused", func(pod *corev1.Pod) bool { return strings.Contains(pod.Status.Message, "spec.hostPID is refused") })
	assert.Equal(t, corev1.PodPending, pod.Status.Phase)
	assert.Equal(t, "UnsupportedPodSpec", pod.Status.Reason)
	assert.Empty(t, harness.HostOf(pod))
	awaitPodEvent(e, "refused", "UnsupportedPodSpec", `spec.volumes\[0\].hostPath is refused`)

	e.Start(withSpec(t, harness.Pod("resized", harness.Idle), `containers: [{resources: {limits: {memory: 64Mi}}}]`))
	e.Kubectl("patch", "pod", "resized", "--subresource=resize", "--patch", `{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "1Gi"}}}]}}`)
	pod = e.WaitPod("resized", "to refuse its resize", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, corev1.PodResizePending).Reason == corev1.PodReasonInfeasible
	})
	assert.Equal(t, "64Mi", pod.Status.ContainerStatuses[0].Resources.Limits.Memory().String())
	assert.Equal(t, pod.Generation, pod.Status.ObservedGeneration)
}
