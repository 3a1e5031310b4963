package observe

import (
	"context"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/ctxtime"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/test/chaos/history"
)

// LabelRole has a pod's history.Role.
const LabelRole = "chaos.test/role"

type source[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// follow calls record with each new state of an object. An informer would do, but for its back-off,
// which leaves it blind for up to half a minute after an outage.
func follow[O metav1.Object, L runtime.Object, S comparable](
	ctx context.Context, from source[L], stateOf func(object O, gone bool) S, record func(S),
) {
	objects := map[types.UID]O{}
	take := func(object O, gone bool) {
		before, known := objects[object.GetUID()]
		if state := stateOf(object, gone); !known || state != stateOf(before, false) {
			record(state)
		}
		if objects[object.GetUID()] = object; gone {
			delete(objects, object.GetUID())
		}
	}
	for ; ctx.Err() == nil; ctxtime.Sleep(ctx, 500*time.Millisecond) {
		list, err := from.List(ctx, metav1.ListOptions{})
		if err != nil {
			continue
		}
		items, _ := meta.ExtractList(list) // It is a list.
		listed := map[types.UID]bool{}
		for _, item := range items {
			listed[item.(O).GetUID()] = true
		}
		for uid, object := range objects {
			if !listed[uid] {
				take(object, true)
			}
		}
		for _, item := range items {
			take(item.(O), false)
		}
		changes, err := from.Watch(ctx, metav1.ListOptions{ResourceVersion: any(list).(metav1.ListInterface).GetResourceVersion()})
		if err != nil {
			continue
		}
		for change := range changes.ResultChan() {
			if object, ok := change.Object.(O); ok {
				take(object, change.Type == watch.Deleted)
			}
		}
	}
}

func (o *Observer) watchPods(ctx context.Context) {
	follow(ctx, o.Cluster.Kube.CoreV1().Pods(o.Namespace), o.podState, func(state history.Pod) {
		state.At = o.Log.Now()
		o.Log.Add(history.Entry{Pod: &state})
	})
}

func (o *Observer) podState(pod *corev1.Pod, gone bool) history.Pod {
	placed, badPlacement := placement.Of(pod)
	move, badMove := placement.MoveOf(pod)
	sleep, badSleep := placement.HibernationOf(pod)
	for _, err := range []error{badPlacement, badMove, badSleep} {
		if err != nil {
			o.Log.Fail(fmt.Errorf("pod %s: %w", pod.Name, err))
		}
	}
	state := history.Pod{
		UID: string(pod.UID), Name: pod.Name, Role: history.Role(pod.Labels[LabelRole]), Origin: pod.Annotations[api.AnnotationRestoreFrom],
		Address: pod.Status.PodIP, Host: placed.Host, Generation: placed.Generation, MovingTo: move.To,
		Phase: string(pod.Status.Phase), Reason: pod.Status.Reason,
		WantsSleep: pod.Annotations[api.AnnotationHibernate] == "true", Sleep: string(sleep.Stage), Copies: len(sleep.Holders),
		Deleting: pod.DeletionTimestamp != nil, Gone: gone,
	}
	for _, condition := range pod.Status.Conditions {
		holds := condition.Status == corev1.ConditionTrue
		switch {
		case condition.Type == corev1.PodReady:
			state.Ready = holds
		case condition.Type == corev1.DisruptionTarget:
			state.Disrupted = holds
		case condition.Type == api.ConditionPlaced && !holds && state.Reason == "":
			state.Reason = condition.Reason
		}
	}
	return state
}

func condition(conditions []metav1.Condition, kind string) (holds bool, reason string) {
	found := ptr.Deref(meta.FindStatusCondition(conditions, kind), metav1.Condition{})
	return found.Status == metav1.ConditionTrue, found.Reason
}

func (o *Observer) watchHosts(ctx context.Context) {
	follow(ctx, o.Cluster.VMHosts, func(host *v1alpha1.VMHost, gone bool) history.Host {
		state := history.Host{
			Name: host.Name, Lease: string(ptr.Deref(host.Status.Lease, v1alpha1.HostLease{}).State),
			Draining: host.Spec.Drain, Pods: host.Status.Used.Pods().Value(), Gone: gone,
		}
		state.Ready, state.Reason = condition(host.Status.Conditions, v1alpha1.HostReady)
		state.Drained, _ = condition(host.Status.Conditions, v1alpha1.HostDrained)
		_, state.Leased = condition(host.Status.Conditions, v1alpha1.HostLeased)
		return state
	}, func(state history.Host) {
		state.At = o.Log.Now()
		o.Log.Add(history.Entry{Host: &state})
	})
}

func (o *Observer) watchSnapshots(ctx context.Context) {
	follow(ctx, o.Snapshots, func(snapshot *v1alpha1.VMSnapshot, gone bool) history.Snapshot {
		state := history.Snapshot{Name: snapshot.Name, Pod: string(snapshot.Spec.PodUID), Copies: int(snapshot.Status.Copies), Gone: gone}
		state.Ready, state.Reason = condition(snapshot.Status.Conditions, v1alpha1.SnapshotReady)
		return state
	}, func(state history.Snapshot) {
		state.At = o.Log.Now()
		o.Log.Add(history.Entry{Snapshot: &state})
	})
}

// watchLease follows the one Lease that the controllers' namespace has.
func (o *Observer) watchLease(ctx context.Context) {
	follow(ctx, o.Cluster.Kube.CoordinationV1().Leases(devcluster.Namespace), func(lease *coordinationv1.Lease, gone bool) history.Leader {
		if gone {
			return history.Leader{}
		}
		return history.Leader{Holder: ptr.Deref(lease.Spec.HolderIdentity, "")}
	}, func(state history.Leader) {
		state.At = o.Log.Now()
		o.Log.Add(history.Entry{Leader: &state})
	})
}
