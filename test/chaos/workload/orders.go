package workload

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/test/chaos/history"
	"github.com/vmpool/vmpool/test/chaos/schedule"
)

// onOne acts on the candidate that an order's choice picks, if there is any.
func onOne[T any](order schedule.Order, candidates []T, act func(T) error) error {
	if picked, ok := schedule.Pick(order.Choice, candidates); ok {
		return act(picked)
	}
	return nil
}

func (w *Workload) give(ctx context.Context, order schedule.Order) error {
	h := w.Log.History()
	pods, snapshots, hosts := filter(h.PodsNow(), present), h.SnapshotsNow(), h.HostsNow()
	with := func(roles ...history.Role) []history.Pod {
		return filter(pods, func(p history.Pod) bool { return slices.Contains(roles, p.Role) })
	}
	// Orders pile up on a pod that is moving or being saved, as they would from several users.
	running := filter(with(history.Server, history.Member, history.Forked), func(p history.Pod) bool {
		return p.Ready && slices.ContainsFunc(h.Beats, func(b history.Beat) bool { return b.Pod == p.UID })
	})
	asleep := filter(pods, func(p history.Pod) bool { return p.WantsSleep })

	switch action := order.Action; {
	case action == history.Create && len(with(history.Server)) < mostServers:
		return w.create(ctx, action, history.Server)
	case action == history.RunOnce && len(with(history.Once, history.Retried)) < mostJobs:
		return onOne(order, []history.Role{history.Once, history.Retried}, func(role history.Role) error { return w.create(ctx, action, role) })
	case action == history.Delete:
		return onOne(order, pods, func(pod history.Pod) error { return w.delete(ctx, pod) })
	case action == history.Hibernate && len(asleep) < mostAsleep:
		return onOne(order, running, func(pod history.Pod) error { return w.hibernate(ctx, pod, true) })
	case action == history.Hibernate, action == history.Wake:
		return onOne(order, asleep, func(pod history.Pod) error { return w.hibernate(ctx, pod, false) })
	case action == history.Move:
		return onOne(order, running, func(pod history.Pod) error {
			return w.annotate(ctx, action, pod, api.AnnotationHostSelector, corev1.LabelHostname+"!="+pod.Host)
		})
	case action == history.TakeSnapshot && len(snapshots) < mostSnapshots, action == history.Fork && len(snapshots) == 0:
		return onOne(order, running, func(pod history.Pod) error { return w.snapshot(ctx, pod) })
	case action == history.DeleteSnapshot && len(snapshots) >= mostSnapshots, action == history.TakeSnapshot:
		return onOne(order, snapshots, func(snapshot history.Snapshot) error { return w.deleteSnapshot(ctx, snapshot) })
	case action == history.Fork && len(with(history.Forked)) < mostForks:
		ready := filter(snapshots, func(s history.Snapshot) bool { return s.Ready })
		return onOne(order, ready, func(snapshot history.Snapshot) error { return w.fork(ctx, w.nextName("fork"), snapshot) })
	case action == history.Drain && !slices.ContainsFunc(hosts, func(host history.Host) bool { return host.Draining }):
		inUse := filter(hosts, func(host history.Host) bool { return host.Pods > 0 })
		return onOne(order, inUse, func(host history.Host) error { return w.drain(ctx, host, true) })
	}
	return nil
}

func (w *Workload) note(action history.Action, name, pod string) {
	w.Log.Add(history.Entry{Order: &history.Order{At: w.Log.Now(), Action: action, Name: name, Pod: pod}})
}

func (w *Workload) create(ctx context.Context, action history.Action, role history.Role) error {
	return w.submit(ctx, action, w.pod(w.nextName(string(role)), role))
}

func (w *Workload) fork(ctx context.Context, name string, from history.Snapshot) error {
	pod := w.pod(name, history.Forked)
	pod.Annotations = map[string]string{api.AnnotationRestoreFrom: from.Name}
	return w.submit(ctx, history.Fork, pod)
}

func (w *Workload) submit(ctx context.Context, action history.Action, pod *corev1.Pod) error {
	w.note(action, pod.Name, "")
	_, err := w.Cluster.Kube.CoreV1().Pods(w.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	return err
}

func (w *Workload) delete(ctx context.Context, pod history.Pod) error {
	w.note(history.Delete, pod.Name, pod.UID)
	err := w.Cluster.Kube.CoreV1().Pods(w.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(pod.UID)})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func (w *Workload) hibernate(ctx context.Context, pod history.Pod, asleep bool) error {
	if asleep {
		return w.annotate(ctx, history.Hibernate, pod, api.AnnotationHibernate, "true")
	}
	return w.annotate(ctx, history.Wake, pod, api.AnnotationHibernate, "false")
}

func (w *Workload) annotate(ctx context.Context, action history.Action, pod history.Pod, key, value string) error {
	w.note(action, pod.Name, pod.UID)
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q,"annotations":{%q:%q}}}`, pod.UID, key, value)
	_, err := w.Cluster.Kube.CoreV1().Pods(w.Namespace).Patch(ctx, pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

func (w *Workload) snapshot(ctx context.Context, pod history.Pod) error {
	name := w.nextName("snapshot")
	w.note(history.TakeSnapshot, name, pod.UID)
	_, err := w.Snapshots.Create(ctx, &v1alpha1.VMSnapshot{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1alpha1.VMSnapshotSpec{PodName: pod.Name, PodUID: types.UID(pod.UID)},
	}, metav1.CreateOptions{})
	return err
}

func (w *Workload) deleteSnapshot(ctx context.Context, snapshot history.Snapshot) error {
	w.note(history.DeleteSnapshot, snapshot.Name, snapshot.Pod)
	return w.Snapshots.Delete(ctx, snapshot.Name, metav1.DeleteOptions{})
}

func (w *Workload) drain(ctx context.Context, host history.Host, on bool) error {
	action := history.Undrain
	if on {
		action = history.Drain
	}
	w.note(action, host.Name, "")
	_, err := w.Cluster.VMHosts.Patch(ctx, host.Name, types.MergePatchType, fmt.Appendf(nil, `{"spec":{"drain":%t}}`, on), metav1.PatchOptions{})
	return err
}
