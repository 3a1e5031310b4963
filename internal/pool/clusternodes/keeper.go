package clusternodes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/record"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/internal/pool/work"
)

const (
	workers     = 4
	planTimeout = 30 * time.Second
	// gather merges the ledger's many notices about a busy host.
	gather = 200 * time.Millisecond
	// failurePause keeps a kubelet that turns the guards away from being sent one after another.
	failurePause = 10 * time.Second
)

// Keeper carries out the plan for each node during one term.
type Keeper struct {
	Client   kubernetes.Interface
	Hosts    vmhosts.Client
	Informer *vmhosts.Informer
	Cache    *Cache
	Ledger   *ledger.Ledger
	Recorder record.EventRecorder
	Logger   *slog.Logger
}

// Run works until ctx ends. The ledger must have every host and every placement.
func (k Keeper) Run(ctx context.Context) error {
	queue := work.NewQueue[string]()
	defer queue.ShutDown()
	k.Ledger.Listen(ledger.Listener{Host: func(name string) { queue.AddAfter(name, gather) }})
	for _, follow := range []func(func(string)) (func(), error){k.Informer.OnChange, k.Cache.OnChange} {
		stop, err := follow(queue.Add)
		if err != nil {
			return err
		}
		defer stop()
	}
	queue.Run(ctx, workers, k.Logger.With("loop", "nodes"), func(ctx context.Context, name string) error {
		ctx, cancel := context.WithTimeout(ctx, planTimeout)
		defer cancel()
		return k.reconcile(ctx, name, func(after time.Duration) { queue.AddAfter(name, after) })
	})
	return nil
}

func (k Keeper) reconcile(ctx context.Context, name string, comeBack func(after time.Duration)) error {
	host, member := k.Informer.Get(name)
	if member && host.Spec.Enrolment.NodeName != name {
		host = nil
	}
	s, known := k.Cache.site(name, host), k.Ledger.Host(name)
	var failures []error
	for _, next := range s.plan(known) {
		if wait := s.pauseBefore(next); wait > 0 {
			comeBack(wait)
			continue
		}
		err := k.do(ctx, next, s, known)
		if err == nil || apierrors.IsNotFound(err) {
			continue
		}
		if host != nil && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) && ctx.Err() == nil {
			k.Recorder.Eventf(host, corev1.EventTypeWarning, "NodeUpkeepFailed", "Cannot look after node %s: %v", name, err)
		}
		failures = append(failures, fmt.Errorf("%s: %w", next, err))
	}
	return errors.Join(failures...)
}

// pauseBefore is how long to leave a pod that has failed young before replacing it.
func (s site) pauseBefore(next action) time.Duration {
	pod := map[action]*corev1.Pod{deleteGuard: s.guard, deleteTripwire: s.tripwire}[next]
	if pod == nil || pod.Status.Phase != corev1.PodFailed {
		return 0
	}
	return min(failurePause, failurePause-time.Since(pod.CreationTimestamp.Time))
}

func (k Keeper) do(ctx context.Context, next action, s site, known ledger.Host) (err error) {
	pods := k.Client.CoreV1().Pods(k.Cache.namespace)
	budgets := k.Client.PolicyV1().PodDisruptionBudgets(k.Cache.namespace)
	switch next {
	case admitHostd:
		return k.labelNode(ctx, s, &s.pool, "HostdAdmitted", "hostd of pool %s may run here")
	case dismissHostd:
		return k.dismissHostd(ctx, s)
	case markLeaving:
		return k.markHost(ctx, s, new("true"))
	case unmarkLeaving:
		return k.markHost(ctx, s, nil)
	case deleteHost:
		return k.deleteHost(ctx, s)
	case createBudget:
		_, err = budgets.Create(ctx, s.budget(), metav1.CreateOptions{})
	case deleteBudget:
		return budgets.Delete(ctx, guardRole.objectName(s.pool, s.name), metav1.DeleteOptions{})
	case createGuard:
		_, err = pods.Create(ctx, s.pod(guardRole, setAside(known)), metav1.CreateOptions{})
	case deleteGuard:
		return k.deletePod(ctx, s.guard)
	case upgradeGuard:
		return k.upgradePod(ctx, s.guard)
	case createTripwire:
		return k.createTripwire(ctx, s)
	case deleteTripwire:
		return k.deletePod(ctx, s.tripwire)
	case upgradeTripwire:
		return k.upgradePod(ctx, s.tripwire)
	}
	return err
}

// metadataPatch is a merge patch that applies only to the version that was read. Nil removes a key.
type metadataPatch struct {
	ResourceVersion string             `json:"resourceVersion"`
	Labels          map[string]*string `json:"labels,omitempty"`
	Annotations     map[string]*string `json:"annotations,omitempty"`
}

func (p metadataPatch) encode() []byte {
	encoded, _ := json.Marshal(map[string]metadataPatch{"metadata": p}) // Strings always encode.
	return encoded
}

func (k Keeper) labelNode(ctx context.Context, s site, pool *string, reason, format string) error {
	patch := metadataPatch{ResourceVersion: s.node.ResourceVersion, Labels: map[string]*string{api.LabelHostdOf: pool}}
	node, err := k.Client.CoreV1().Nodes().Patch(ctx, s.name, types.MergePatchType, patch.encode(), metav1.PatchOptions{})
	if err == nil {
		k.Recorder.Eventf(node, corev1.EventTypeNormal, reason, format, s.pool)
	}
	return err
}

func (k Keeper) dismissHostd(ctx context.Context, s site) error {
	if s.host == nil {
		// It may have joined just now. Then the cache will bring it, and it is drained first.
		host, err := k.Hosts.Get(ctx, s.name, metav1.GetOptions{})
		if err == nil && host.Spec.Pool == s.pool && host.Spec.Enrolment.NodeName == s.name {
			return nil
		} else if err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	return k.labelNode(ctx, s, nil, "HostdDismissed", "No VM of pool %s is left here, so its hostd leaves")
}

func (k Keeper) markHost(ctx context.Context, s site, value *string) error {
	patch := metadataPatch{ResourceVersion: s.host.ResourceVersion, Annotations: map[string]*string{annotationLeaving: value}}
	_, err := k.Hosts.Patch(ctx, s.name, types.MergePatchType, patch.encode(), metav1.PatchOptions{})
	return err
}

func (k Keeper) deleteHost(ctx context.Context, s site) error {
	// The node may be back, or labelled again, without the cache showing it yet.
	node, err := k.Client.CoreV1().Nodes().Get(ctx, s.name, metav1.GetOptions{})
	if err == nil && (s.node == nil || node.Labels[api.LabelHostOf] == s.pool) {
		return nil
	} else if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	err = k.Hosts.Delete(ctx, s.name, metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{UID: &s.host.UID, ResourceVersion: &s.host.ResourceVersion},
	})
	if err == nil {
		k.Logger.Info("Removed a host whose node has left the pool", "host", s.name)
	}
	return err
}

// createTripwire makes sure that no tripwire appears after a cordon: `kubectl drain` may have listed
// the node's pods by then, and would wait for ever for a drain that nothing starts.
func (k Keeper) createTripwire(ctx context.Context, s site) error {
	nodes := k.Client.CoreV1().Nodes()
	if node, err := nodes.Get(ctx, s.name, metav1.GetOptions{}); err != nil || node.Spec.Unschedulable {
		return err
	}
	pod := s.pod(tripwireRole, tripwireRequests)
	// Bound from the start, so that it is among the node's pods as soon as it exists.
	pod.Spec.NodeName = s.name
	pod, err := k.Client.CoreV1().Pods(k.Cache.namespace).Create(ctx, pod, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	if node, err := nodes.Get(ctx, s.name, metav1.GetOptions{}); err != nil || !node.Spec.Unschedulable {
		return err
	}
	return k.deletePod(ctx, pod)
}

func (k Keeper) deletePod(ctx context.Context, pod *corev1.Pod) error {
	return k.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewPreconditionDeleteOptions(string(pod.UID)))
}

func (k Keeper) upgradePod(ctx context.Context, pod *corev1.Pod) error {
	image, err := json.Marshal(k.Cache.guards.Image)
	if err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%s}},"spec":{"containers":[{"name":%q,"image":%s}]}}`,
		annotationImage, image, containerName, image)
	_, err = k.Client.CoreV1().Pods(pod.Namespace).Patch(ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{})
	return err
}
