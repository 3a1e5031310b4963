package harness

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
)

// Idle is a script that runs until the pod is told to stop.
const Idle = "trap 'exit 0' TERM; sleep inf & wait"

// Pod returns a pod for DefaultPool whose one container, "main", runs a script in busybox, once.
func Pod(name, script string) *corev1.Pod {
	pod := &corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			RestartPolicy: corev1.RestartPolicyNever,
			Containers:    []corev1.Container{{Name: "main", Image: devcluster.BusyboxImage, Command: []string{"sh", "-c", script}}},
		},
	}
	return OnPool(pod, DefaultPool)
}

// OnPool sends a pod to a pool, by the node label and the toleration, and returns it.
func OnPool(pod *corev1.Pod, pool string) *corev1.Pod {
	pod.Spec.NodeSelector = map[string]string{api.LabelPool: pool}
	toleration := corev1.Toleration{Key: api.TaintKey, Value: api.TaintValue, Effect: corev1.TaintEffectNoSchedule}
	if !slices.Contains(pod.Spec.Tolerations, toleration) {
		pod.Spec.Tolerations = append(pod.Spec.Tolerations, toleration)
	}
	return pod
}

// OnRealNode sends a pod to the stock kubelet, and returns it.
func OnRealNode(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: devcluster.RealNode}
	return pod
}

// Untargeted takes a pod's node selector and tolerations away, and returns it.
func Untargeted(pod *corev1.Pod) *corev1.Pod {
	pod.Spec.NodeSelector, pod.Spec.Tolerations = nil, nil
	return pod
}

// HostOf returns the host that runs or ran a pod.
func HostOf(pod *corev1.Pod) string { return pod.Annotations[api.AnnotationHost] }

// Condition returns one of a pod's conditions, which is empty if the pod lacks it.
func Condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return corev1.PodCondition{}
}

// Create gives pods to `kubectl create`.
func (e *Env) Create(pods ...*corev1.Pod) {
	e.T.Helper()
	var manifests strings.Builder
	for _, pod := range pods {
		require.NoError(e.T, json.NewEncoder(&manifests).Encode(pod))
	}
	cmd := e.KubectlCommand("create", "--validate=false", "--filename=-")
	cmd.Stdin = strings.NewReader(manifests.String())
	e.Must(cmd)
}

// Start creates a pod, and returns it once it is ready.
func (e *Env) Start(pod *corev1.Pod) *corev1.Pod {
	e.T.Helper()
	e.Create(pod)
	return e.WaitReady(pod.Name)
}

// GetPod returns a pod as it is now.
func (e *Env) GetPod(name string) *corev1.Pod {
	e.T.Helper()
	pod, err := e.Kube.CoreV1().Pods(e.Namespace).Get(e.T.Context(), name, metav1.GetOptions{})
	require.NoError(e.T, err)
	return pod
}

// WaitPod returns a pod once a condition is true of it. What completes "waiting for pod NAME".
func (e *Env) WaitPod(name, what string, condition func(*corev1.Pod) bool) (pod *corev1.Pod) {
	e.T.Helper()
	e.Eventually("pod "+name+" "+what, func() (err error) {
		if pod, err = e.Kube.CoreV1().Pods(e.Namespace).Get(e.T.Context(), name, metav1.GetOptions{}); err != nil || condition(pod) {
			return err
		}
		return fmt.Errorf("its phase is %s", pod.Status.Phase)
	})
	return pod
}

func ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// WaitReady returns a pod once it is ready. It fails at once if the pod ends.
func (e *Env) WaitReady(name string) *corev1.Pod {
	e.T.Helper()
	pod := e.WaitPod(name, "to be ready", func(pod *corev1.Pod) bool {
		return ended(pod) || Condition(pod, corev1.PodReady).Status == corev1.ConditionTrue
	})
	require.False(e.T, ended(pod), "pod %s has ended as %s", name, pod.Status.Phase)
	return pod
}

// WaitPhase returns a pod once it is in a phase. It fails at once if the pod ends in another.
func (e *Env) WaitPhase(name string, phase corev1.PodPhase) *corev1.Pod {
	e.T.Helper()
	pod := e.WaitPod(name, "to be "+string(phase), func(pod *corev1.Pod) bool { return ended(pod) || pod.Status.Phase == phase })
	require.Equal(e.T, phase, pod.Status.Phase, "the phase of pod %s", name)
	return pod
}

// WaitGone returns once no pod has the name.
func (e *Env) WaitGone(name string) {
	e.T.Helper()
	e.Eventually("pod "+name+" to go", func() error {
		_, err := e.Kube.CoreV1().Pods(e.Namespace).Get(e.T.Context(), name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			return nil
		}
		return errors.Join(errors.New("it is still there"), err)
	})
}

// Exec runs a script in a pod's first container through `kubectl exec`, and returns its output.
func (e *Env) Exec(pod, script string) string {
	e.T.Helper()
	return e.Kubectl("exec", pod, "--", "sh", "-c", script)
}

// WaitExec is Exec, repeated until it succeeds: for a server that is starting, or after a failover.
func (e *Env) WaitExec(pod, script string) string {
	e.T.Helper()
	var result Result
	e.Eventually("a script to succeed in pod "+pod, func() error {
		result = e.TryKubectl("exec", pod, "--", "sh", "-c", script)
		return result.Err
	})
	return strings.TrimSuffix(result.Stdout, "\n")
}

// WaitLog returns the log of a pod's first container once it contains a text.
func (e *Env) WaitLog(pod, text string) string {
	e.T.Helper()
	var result Result
	e.Eventually(fmt.Sprintf("%q in the log of pod %s", text, pod), func() error {
		if result = e.TryKubectl("logs", pod); result.Err != nil || strings.Contains(result.Stdout, text) {
			return result.Err
		}
		return fmt.Errorf("the log is %q", result.Stdout)
	})
	return result.Stdout
}
