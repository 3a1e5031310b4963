package conformance

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
)

// Side is one of the two places where a case runs.
type Side struct {
	Name, Namespace string
	Kube            kubernetes.Interface
	// Kubectl returns a run of kubectl in the namespace.
	Kubectl func(args ...string) *exec.Cmd
	// NodeSelector and Tolerations are all that is added to a case's pod.
	NodeSelector map[string]string
	Tolerations  []corev1.Toleration
}

// run is a case on one side.
type run struct {
	*Case
	side     Side
	patience time.Duration

	mu sync.Mutex
	// history has every version of the pod, so that no short-lived state is missed.
	history []*corev1.Pod
	// reached is the version that satisfied the last wait.
	reached int
	// waypoints has, for each Await step, the version that first satisfied it.
	waypoints map[int]int
}

// start creates the case's objects, and follows the pod until ctx ends.
func (r *run) start(ctx context.Context) error {
	if r.companions != "" {
		if _, err := r.kubectl(ctx, r.companions, "create", "--validate=false", "--filename=-"); err != nil {
			return err
		}
	}
	pod, pods := r.pod.DeepCopy(), r.side.Kube.CoreV1().Pods(r.side.Namespace)
	pod.Spec.NodeSelector, pod.Spec.Tolerations = r.side.NodeSelector, r.side.Tolerations
	pod, err := pods.Create(ctx, pod, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	r.history, r.waypoints = []*corev1.Pod{pod}, map[int]int{}
	watcher, err := watchtools.NewRetryWatcherWithContext(ctx, pod.ResourceVersion, &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = "metadata.name=" + r.Name
			return pods.Watch(ctx, options)
		},
	})
	if err != nil {
		return err
	}
	go func() {
		for event := range watcher.ResultChan() {
			if pod, isPod := event.Object.(*corev1.Pod); isPod {
				r.mu.Lock()
				r.history = append(r.history, pod)
				r.mu.Unlock()
			}
		}
	}()
	return nil
}

func (r *run) versions() []*corev1.Pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.history
}

func (r *run) newest() *corev1.Pod {
	versions := r.versions()
	return versions[len(versions)-1]
}

// remove deletes the pod, which gives its room to the next case.
func (r *run) remove(ctx context.Context) error {
	if len(r.versions()) == 0 {
		return nil
	}
	pods := r.side.Kube.CoreV1().Pods(r.side.Namespace)
	_, err := pods.Patch(ctx, r.Name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	if err == nil {
		err = pods.Delete(ctx, r.Name, *metav1.NewDeleteOptions(1))
	}
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// play takes the steps, and waits for the final status.
func (r *run) play(ctx context.Context) error {
	if err := r.start(ctx); err != nil {
		return err
	}
	for i, step := range r.steps {
		if err := r.take(ctx, step); err != nil {
			return fmt.Errorf("step %d: %w", i+1, err)
		}
		if step.Await != nil {
			r.waypoints[i] = r.reached
		}
	}
	return r.await(ctx, r.status)
}

func (r *run) take(ctx context.Context, step Step) error {
	args := step.Kubectl
	switch {
	case step.Await != nil:
		return r.await(ctx, step.Await)
	case step.Event != "":
		return retry(ctx, r.patience, time.Second, func() error {
			events, err := r.listEvents(ctx)
			return errors.Join(err, hasReasons(events, step.Event))
		})
	case step.Exec != "":
		args = []string{"exec", r.Name, "--container", cmp.Or(step.Container, mainContainer), "--", "sh", "-c", step.Exec}
	case step.Output == nil:
		_, err := r.kubectl(ctx, "", args...)
		return err
	}
	return retry(ctx, r.patience, 2*time.Second, func() error {
		output, err := r.kubectl(ctx, "", args...)
		if err == nil && step.Output != nil && output != *step.Output {
			err = fmt.Errorf("kubectl %q printed %q, want %q", args, output, *step.Output)
		}
		return err
	})
}

func (r *run) await(ctx context.Context, wanted conditions) error {
	next, unmet := r.reached, error(nil)
	return retry(ctx, r.patience, 100*time.Millisecond, func() error {
		for versions := r.versions(); next < len(versions); next++ {
			if unmet = wanted.check(versions[next]); unmet == nil {
				r.reached = next
				break
			}
		}
		return unmet
	})
}

// statusesAt returns the statuses that the pod went through while an Await step's lines were true.
func (r *run) statusesAt(step int) (statuses []string) {
	for _, pod := range r.versions()[r.waypoints[step]:] {
		if r.steps[step].Await.check(pod) != nil {
			break
		}
		statuses = append(statuses, normalStatus(pod))
	}
	return statuses
}

// result is what is compared between the sides.
type result struct {
	Status string
	Logs   map[logKey]string
	Events []string
}

// observe returns the newest result, and what in it is against the expectations.
func (r *run) observe(ctx context.Context) (result, error) {
	var pod *corev1.Pod
	for _, pod = range slices.Backward(r.versions()) {
		if r.status.check(pod) == nil {
			break
		}
	}
	events, err := r.listEvents(ctx)
	unmet := errors.Join(err, hasReasons(events, r.events...))
	seen := result{Status: normalStatus(pod), Logs: map[logKey]string{}, Events: normalEvents(pod, events, r.timingDependent)}

	logs := slices.Collect(maps.Keys(r.logs))
	// A kubelet removes the logs of a pod that is deleted or evicted.
	if pod.DeletionTimestamp == nil && pod.Status.Reason != "Evicted" {
		for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
			if key := (logKey{Container: container.Name}); container.State.Waiting == nil && !slices.Contains(logs, key) {
				logs = append(logs, key)
			}
		}
	}
	for _, key := range logs {
		options := &corev1.PodLogOptions{Container: key.Container, Previous: key.Previous}
		text, err := r.side.Kube.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, options).Do(ctx).Raw()
		seen.Logs[key] = anonymise(pod, string(text))
		if want, expected := r.logs[key]; err != nil {
			unmet = errors.Join(unmet, fmt.Errorf("log of %s: %w: %s", key.Container, err, text))
		} else if expected && seen.Logs[key] != want {
			unmet = errors.Join(unmet, fmt.Errorf("log %+v:\n%s", key, diff("expected", want, r.side.Name, seen.Logs[key])))
		}
	}
	return seen, unmet
}

func (r *run) listEvents(ctx context.Context) ([]corev1.Event, error) {
	list, err := r.side.Kube.CoreV1().Events(r.side.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "involvedObject.uid=" + string(r.newest().UID)})
	if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func hasReasons(events []corev1.Event, reasons ...string) (missing error) {
	for _, reason := range reasons {
		if !slices.ContainsFunc(events, func(event corev1.Event) bool { return event.Reason == reason }) {
			missing = errors.Join(missing, fmt.Errorf("no event has the reason %s", reason))
		}
	}
	return missing
}

// describe says where a pod that missed its expectations stands.
func (r *run) describe(ctx context.Context) string {
	if len(r.versions()) == 0 {
		return "no pod"
	}
	status, _ := json.Marshal(r.newest().Status)
	lines := []string{"status: " + string(status)}
	events, _ := r.listEvents(ctx)
	for _, event := range events {
		lines = append(lines, fmt.Sprintf("event: %s %s %s", event.Reason, event.InvolvedObject.FieldPath, event.Message))
	}
	return strings.Join(lines, "\n")
}

func (r *run) kubectl(ctx context.Context, stdin string, args ...string) (string, error) {
	command := r.side.Kubectl(args...)
	var stdout, stderr strings.Builder
	command.Stdin, command.Stdout, command.Stderr = strings.NewReader(stdin), &stdout, &stderr
	err := command.Start()
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, r.patience)
		defer cancel()
		defer context.AfterFunc(ctx, func() { _ = command.Process.Kill() })()
		err = command.Wait()
	}
	if err != nil {
		err = fmt.Errorf("kubectl %q: %w: %s%s", args, err, &stdout, &stderr)
	}
	return stdout.String(), err
}

// retry repeats attempt until it succeeds, or returns its last error once patience has run out.
func retry(ctx context.Context, patience, interval time.Duration, attempt func() error) error {
	for deadline := time.After(patience); ; {
		err := attempt()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(interval):
		case <-deadline:
			return err
		case <-ctx.Done():
			return err
		}
	}
}
