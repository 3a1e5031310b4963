package harness

import (
	"fmt"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
)

// AskToMove gives a pod a host selector that only one host matches.
func (e *Env) AskToMove(name, host string) {
	e.T.Helper()
	patch := fmt.Sprintf(`{"metadata":{"annotations":{%q:%q}}}`, api.AnnotationHostSelector, corev1.LabelHostname+"="+host)
	_, err := e.Kube.CoreV1().Pods(e.Namespace).Patch(e.T.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	require.NoError(e.T, err)
}

// Move moves a running pod, and returns it once it is placed on the host. It fails at once if the pod ends.
func (e *Env) Move(name, host string) *corev1.Pod {
	e.T.Helper()
	e.AskToMove(name, host)
	pod := e.WaitPod(name, "to be on "+host, func(pod *corev1.Pod) bool { return ended(pod) || HostOf(pod) == host })
	require.False(e.T, ended(pod), "pod %s has ended as %s: %s", name, pod.Status.Phase, pod.Status.Message)
	return pod
}
