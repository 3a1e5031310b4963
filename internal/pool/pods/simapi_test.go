package pods

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

var (
	errConflict = apierrors.NewConflict(corev1.Resource("pods"), "", errors.New("the object has changed"))
	errNotFound = apierrors.NewNotFound(corev1.Resource("pods"), "")
)

// simAPI is the API server, with a StatefulSet that has one pod in each slot.
type simAPI struct {
	version  int
	pods     []*simPod
	slots    []*simPod
	changes  []podChange
	replicas [2]*replica
	// leaseEnds is when the election's Lease may be taken.
	leaseEnds time.Duration
	// These faults come once in a run.
	operatorSpoke, leaderLost bool
}

// simPod is one UID, as the API server has it and as it really is.
type simPod struct {
	uid   types.UID
	index int
	// object is nil once it is gone.
	object                 *corev1.Pod
	sleepy, forced, exited bool
	// writes rises while any copy runs, so one with a lower count has missed something.
	writes  int
	runsOn  *simHost
	address string
}

type podChange struct {
	pod           *simPod
	before, after *corev1.Pod
}

// replica is a controller process. Its cache has the changes up to cursor.
type replica struct {
	node    node
	cache   *podcache.Cache
	cursor  int
	stalled int
	term    *term
}

func (w *world) nextVersion() string {
	w.version++
	return strconv.Itoa(w.version)
}

func (w *world) storePod(pod *simPod, object *corev1.Pod) {
	if object != nil {
		object.ResourceVersion = w.nextVersion()
	}
	w.changes = append(w.changes, podChange{pod, pod.object, object})
	pod.object, w.stirred = object, true
	upTo := len(w.changes)
	for _, r := range w.replicas {
		w.send(apiServer, r.node, func() { w.deliverChanges(r, upTo) })
	}
}

func (w *world) editPod(pod *simPod, what string, edit func(*corev1.Pod)) {
	w.logf("%s %s", pod.uid, what)
	object := pod.object.DeepCopy()
	edit(object)
	w.storePod(pod, object)
}

func (w *world) editHost(h *simHost, edit func(*v1alpha1.VMHost)) {
	h.object = h.object.DeepCopy()
	edit(h.object)
	h.object.ResourceVersion = w.nextVersion()
}

func (w *world) deliverChanges(r *replica, upTo int) {
	for ; r.cursor < upTo && r.stalled == 0; r.cursor++ {
		change := w.changes[r.cursor]
		if change.after == nil {
			_ = r.cache.GetIndexer().Delete(change.before) // The store in memory never fails.
		} else {
			_ = r.cache.GetIndexer().Update(change.after)
		}
		if r.term != nil {
			r.term.Add(change.pod.uid)
		}
	}
}

// keepReplicas replaces each pod that has ended or is gone, and mends the watches that lost something.
func (w *world) keepReplicas() {
	for slot, pod := range w.slots {
		if pod != nil && pod.object != nil && podcache.Ended(pod.object) {
			w.storePod(pod, nil)
		}
		if pod != nil && pod.object != nil {
			continue
		}
		pod = &simPod{uid: types.UID(fmt.Sprint("pod-", len(w.pods))), index: len(w.pods)}
		w.pods, w.slots[slot] = append(w.pods, pod), pod
		w.logf("%s is created", pod.uid)
		w.storePod(pod, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: fmt.Sprint("set-", slot), UID: pod.uid},
			Spec:       corev1.PodSpec{NodeName: api.NodeName("test"), Containers: []corev1.Container{{Name: "main", Image: "busybox"}}},
			Status:     corev1.PodStatus{Phase: corev1.PodPending},
		})
	}
	for _, r := range w.replicas {
		if w.linked(apiServer, r.node) {
			w.deliverChanges(r, len(w.changes))
		}
	}
}

func (w *world) pod(uid types.UID) *simPod {
	return w.pods[slices.IndexFunc(w.pods, func(pod *simPod) bool { return pod.uid == uid })]
}

func (w *world) host(name string) *simHost { return w.hosts[name[1]-'0'] }

// caughtUp is podcache's CatchUp.
func (w *world) caughtUp(r *replica) bool {
	return !slices.ContainsFunc(w.pods, func(pod *simPod) bool {
		if pod.object == nil || pod.object.Status.Phase != corev1.PodPending {
			return false
		}
		live, _ := placement.Of(pod.object)
		var cached placement.Placement
		if object := r.cache.ByUID(pod.uid); object != nil {
			cached, _ = placement.Of(object)
		}
		return live.Placed() && cached.Generation < live.Generation
	})
}

// patchStatus stands in for the patch, whose JSON would cost more than all the rest.
func (t *term) patchStatus(_ context.Context, seen *corev1.Pod, status corev1.PodStatus, options podstatus.PatchOptions) (written *corev1.Pod, _ error) {
	if reflect.DeepEqual(&seen.Status, &status) {
		return nil, nil
	}
	w, pod := t.world, t.pod(seen.UID)
	err := t.write(apiServer, func() error {
		switch {
		case pod.object == nil:
			return errNotFound
		case options.MatchResourceVersion && pod.object.ResourceVersion != seen.ResourceVersion && w.planted != unconditional:
			return errConflict
		}
		next := *pod.object
		next.Status = status
		if w.tracing {
			w.logf("term %d writes %s: %s", t.epoch, pod.uid, summary(&next))
		}
		w.checkWrite(pod.object, &next)
		w.storePod(pod, &next)
		written = new(next)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return written, nil
}

func summary(pod *corev1.Pod) string {
	placed, _ := placement.Of(pod)
	sleep, _ := placement.HibernationOf(pod)
	move, _ := placement.MoveOf(pod)
	parts := map[string]bool{
		"ready": isReady(&pod.Status), "reason " + pod.Status.Reason: pod.Status.Reason != "", string(sleep.Stage): sleep.Stage != placement.Awake,
		"saved": sleep.Manifest != "", "released": sleep.Released > 0, fmt.Sprintf("moving to %s/%d", move.To, move.Generation): move.UnderWay(),
	}
	maps.DeleteFunc(parts, func(_ string, shown bool) bool { return !shown })
	return fmt.Sprintf("%s on %s/%d %s %v", pod.Status.Phase, placed.Host, placed.Generation, pod.Status.PodIP, slices.Sorted(maps.Keys(parts)))
}

// These are the few calls that the reconciler makes besides. Any other panics.
type (
	simKube struct {
		kubernetes.Interface
		term *term
	}
	simCore struct {
		typedcorev1.CoreV1Interface
		term *term
	}
	simPods struct {
		typedcorev1.PodInterface
		term *term
	}
	simVMHosts struct {
		vmhosts.Client
		term *term
	}
)

func (k simKube) CoreV1() typedcorev1.CoreV1Interface  { return simCore{term: k.term} }
func (c simCore) Pods(string) typedcorev1.PodInterface { return simPods{term: c.term} }

func (p simPods) Get(_ context.Context, name string, _ metav1.GetOptions) (found *corev1.Pod, _ error) {
	err := p.term.await(apiServer, func() error {
		for _, pod := range p.term.slots {
			if pod.object != nil && pod.object.Name == name {
				found = pod.object
				return nil
			}
		}
		return errNotFound
	})
	if err != nil {
		return nil, err
	}
	return found, nil
}

func (p simPods) Delete(_ context.Context, _ string, options metav1.DeleteOptions) error {
	pod := p.term.pod(*options.Preconditions.UID)
	return p.term.write(apiServer, func() error {
		if pod.object == nil {
			return errNotFound
		}
		p.term.logf("term %d deletes %s", p.term.epoch, pod.uid)
		p.term.storePod(pod, nil)
		return nil
	})
}

func (c simVMHosts) Get(_ context.Context, name string, _ metav1.GetOptions) (found *v1alpha1.VMHost, _ error) {
	err := c.term.await(apiServer, func() error {
		if object := c.term.host(name).object; object != nil {
			found = object
			return nil
		}
		return errNotFound
	})
	return found, err
}
