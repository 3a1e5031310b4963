package act

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

// Fork starts copies of a pod with its processes running, and returns once all run. The forks get
// the given labels, or with none the pod's own. The VMSnapshot between them is deleted at the end.
func (a Actor) Fork(ctx context.Context, pod *corev1.Pod, count int, labels map[string]string) (Outcomes, error) {
	pods := a.Kube.CoreV1().Pods(pod.Namespace)
	template, err := forkTemplate(pod, labels)
	if err == nil {
		// The original is not paused for forks that the API server would refuse.
		_, err = pods.Create(ctx, template, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	}
	if err != nil {
		return Outcomes{}, fmt.Errorf("pod %s cannot be forked: %w", pod.Name, err)
	}
	snapshot, err := a.snapshot(ctx, pod, "", "")
	if err != nil {
		return Outcomes{}, err
	}
	template.Labels[api.LabelForkOf], template.Annotations[api.AnnotationRestoreFrom] = snapshot.Name, snapshot.Name
	selector := api.LabelForkOf + "=" + snapshot.Name
	unfinished := func(err error) error {
		return fmt.Errorf("pod %s is not forked %s: %w\nThe forks that were made stay, and start when they can. To remove them: %s && %s", pod.Name, output.Count(count, "time"), err,
			output.Command("kubectl", "delete", "pods", "-n", pod.Namespace, "-l", selector), output.Command("kubectl", "delete", "vmsnapshot", "-n", pod.Namespace, snapshot.Name))
	}

	for range count {
		if _, err := pods.Create(ctx, template, metav1.CreateOptions{}); err != nil {
			return Outcomes{}, unfinished(err)
		}
	}
	var forks []corev1.Pod
	err = a.await(ctx, func(ctx context.Context) (sighting, error) {
		list, err := pods.List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return sighting{}, err
		}
		forks = list.Items
		return forksOf(forks, count)
	})
	if err != nil {
		return Outcomes{}, unfinished(err)
	}
	var report Outcomes
	for i := range forks {
		what := "has run, and is " + string(forks[i].Status.Phase)
		if host := cluster.HostOf(&forks[i]); host != "" {
			what = "runs on " + host
		}
		report.Items = append(report.Items, podOutcome(&forks[i], what))
	}
	if err := a.deleteSnapshot(ctx, snapshot); err != nil {
		a.say("Warning: %v", err)
	}
	return report, nil
}

func forksOf(forks []corev1.Pod, count int) (sighting, error) {
	if len(forks) < count {
		return sighting{}, errors.New("a fork was deleted meanwhile")
	}
	started := 0
	for i := range forks {
		switch fork := &forks[i]; {
		case fork.Status.Phase == corev1.PodFailed:
			return sighting{}, fmt.Errorf("%s is %s", fork.Name, describeState(fork))
		case fork.Status.Phase == corev1.PodRunning || fork.Status.Phase == corev1.PodSucceeded:
			started++
		case held(fork):
			return sighting{blocked: true, note: fork.Name + " is " + describeState(fork)}, nil
		}
	}
	return sighting{done: started == len(forks), quiet: started == 0, note: fmt.Sprintf("%d of %d forks run", started, count)}, nil
}
