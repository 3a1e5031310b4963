package uninstall

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
)

func (u *uninstaller) nodesWith(ctx context.Context, label labels.Set) ([]corev1.Node, error) {
	nodes, err := u.Kube.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: label.String()})
	if err != nil {
		return nil, err
	}
	return nodes.Items, nil
}

// chartedHosts names the nodes whose hostd is the chart's. Any other host is bare, even on a node.
func (u *uninstaller) chartedHosts(ctx context.Context) (map[string]bool, error) {
	nodes, err := u.nodesWith(ctx, u.nodeRoles()[componentHostd])
	names := map[string]bool{}
	for _, node := range nodes {
		names[node.Name] = true
	}
	return names, err
}

// nodeRoles maps the component of each DaemonSet to the label of the nodes that it has changed.
func (u *uninstaller) nodeRoles() map[string]labels.Set {
	return map[string]labels.Set{
		componentHostd:   {api.LabelHostdOf: u.Pool},
		componentGateway: {api.LabelGateway(u.Pool): "true"},
	}
}

func (u *uninstaller) cleanNodes(ctx context.Context) error {
	roles := u.nodeRoles()
	return each(slices.Collect(maps.Keys(roles)), func(component string) error { return u.cleanAfter(ctx, component, roles[component]) })
}

// cleanAfter replaces a DaemonSet's pod on each node with one run of its `cleanup` command, which
// removes the pool's devices and firewall rules, and any VM that a broken hostd could not.
func (u *uninstaller) cleanAfter(ctx context.Context, component string, nodeLabel labels.Set) (err error) {
	daemonSets := u.Kube.AppsV1().DaemonSets(u.Namespace)
	daemonSet, err := daemonSets.Get(ctx, u.name+"-"+component, metav1.GetOptions{})
	if err != nil {
		return ignoreAbsent(err)
	}
	nodes, err := u.nodesWith(ctx, nodeLabel)
	if err != nil {
		return err
	}
	if err := daemonSets.Delete(ctx, daemonSet.Name, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}); ignoreAbsent(err) != nil {
		return err
	}
	// A dead node's pod never goes, and must not use up the other nodes' time.
	stopping, cancel := context.WithTimeout(ctx, stepTimeout/2)
	defer cancel()
	if err := u.await(stopping, u.labelled(u.componentLabels(component)), unfinished); err != nil {
		u.Logger.Info("waiting no longer for pods to stop", "component", component, "reason", err)
	}

	cleanerLabels := u.componentLabels(component + "-" + componentCleanup)
	cleaners := u.labelled(cleanerLabels)
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		_, deleteErr := u.deletePods(ctx, cleaners, new(int64(0)))
		if err = errors.Join(err, deleteErr); err != nil {
			err = fmt.Errorf("a reboot or `hostd cleanup` finishes the job: %w", err)
		}
	}()
	createErr := each(nodes, func(node corev1.Node) error {
		_, err := u.Kube.CoreV1().Pods(u.Namespace).Create(ctx, u.cleanupPod(daemonSet.Spec.Template.Spec, node.Name, cleanerLabels), metav1.CreateOptions{})
		return err
	})
	return errors.Join(createErr, u.await(ctx, cleaners, func(pod corev1.Pod) bool { return pod.Status.Phase != corev1.PodSucceeded }))
}

// cleanupPod has the DaemonSet's own image, settings and mounts. It retries while hostd still holds the
// state directory.
func (u *uninstaller) cleanupPod(daemon corev1.PodSpec, node string, podLabels labels.Set) *corev1.Pod {
	spec := daemon.DeepCopy()
	// A gateway that has since become a host no longer matches, but may have left state.
	spec.Affinity = nil
	spec.NodeName, spec.RestartPolicy = node, corev1.RestartPolicyOnFailure
	spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
	container := &spec.Containers[0]
	container.Args = append(container.Args, "cleanup")
	container.Ports, container.Resources = nil, corev1.ResourceRequirements{}
	container.StartupProbe, container.LivenessProbe, container.ReadinessProbe = nil, nil, nil
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{GenerateName: u.name + "-cleanup-", Labels: podLabels},
		Spec:       *spec,
	}
}

func (u *uninstaller) releaseHosts(ctx context.Context) error {
	hosts, hostsErr := u.hosts(ctx)
	charted, nodesErr := u.chartedHosts(ctx)
	return errors.Join(hostsErr, nodesErr, u.removeGuards(ctx),
		each(hosts, func(host v1alpha1.VMHost) error {
			return ignoreAbsent(retry.RetryOnConflict(retry.DefaultRetry, func() error { return u.releaseHost(ctx, host.Name, charted) }))
		}),
		each(slices.Collect(maps.Values(u.nodeRoles())), func(label labels.Set) error { return u.unlabel(ctx, label) }))
}

func (u *uninstaller) unlabel(ctx context.Context, label labels.Set) error {
	nodes, err := u.nodesWith(ctx, label)
	for key := range label {
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:null}}}`, key)
		err = errors.Join(err, each(nodes, func(node corev1.Node) error {
			_, err := u.Kube.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{})
			return ignoreAbsent(err)
		}))
	}
	return err
}

func (u *uninstaller) removeGuards(ctx context.Context) error {
	guards := u.labelled(labels.Set{api.LabelGuardOf: u.Pool})
	_, podsErr := u.deletePods(ctx, guards, new(int64(0)))
	client := u.Kube.PolicyV1().PodDisruptionBudgets(u.Namespace)
	budgets, err := client.List(ctx, guards.options)
	if err == nil {
		err = each(budgets.Items, func(budget policyv1.PodDisruptionBudget) error {
			return ignoreAbsent(client.Delete(ctx, budget.Name, metav1.DeleteOptions{}))
		})
	}
	return errors.Join(podsErr, err)
}

// releaseHost deletes the VMHost of a node, which would join a reinstalled pool by itself. That of
// a bare host stays, since it is the only record of the host's key.
func (u *uninstaller) releaseHost(ctx context.Context, name string, charted map[string]bool) error {
	host, err := u.Hosts.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	ours := func(finalizer string) bool { return strings.HasPrefix(finalizer, v1alpha1.GroupVersion.Group+"/") }
	if slices.ContainsFunc(host.Finalizers, ours) {
		host.Finalizers = slices.DeleteFunc(host.Finalizers, ours)
		if host, err = u.Hosts.Update(ctx, host, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	if charted[host.Spec.Enrolment.NodeName] {
		return u.Hosts.Delete(ctx, name, metav1.DeleteOptions{})
	}
	meta.SetStatusCondition(&host.Status.Conditions, metav1.Condition{
		Type: v1alpha1.HostReady, Status: metav1.ConditionFalse, Reason: "PoolUninstalled",
		Message: "The pool has been uninstalled. A reinstall takes this host back.",
	})
	host.Status.Used, host.Status.Summary = nil, v1alpha1.VMHostSummary{State: "PoolUninstalled"}
	_, err = u.Hosts.UpdateStatus(ctx, host, metav1.UpdateOptions{})
	return err
}
