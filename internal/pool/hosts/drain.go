package hosts

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/moves"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// evictionRetry is how often an eviction that was turned down is asked for again, as kubectl does.
const evictionRetry = 5 * time.Second

// drainGather is how long a change on a draining host waits for the next round.
func drainGather(blocked hindrance) time.Duration {
	if blocked.reason == reasonBlocked {
		return evictionRetry
	}
	return gather
}

// handoverPoll is how often a draining host's snapshots are looked at. Once none is needed there,
// the loss of another host can still change that.
func handoverPoll(copiesLeft int) time.Duration {
	if copiesLeft > 0 {
		return 500 * time.Millisecond
	}
	return evictionRetry
}

// drain asks for each pod on a draining host to be moved, or else once for its eviction, and comes
// back while any is left. For any other host it takes its requests back.
func (k *Keeper) drain(ctx context.Context, name string) error {
	if _, member := k.Informer.Get(name); !member {
		return nil
	}
	var asked []types.UID
	var blocked hindrance
	others := sync.OnceValue(func() *surroundings { return k.surroundings(name) })
	for _, pod := range k.podsToDrain(name) {
		// A drain that is called off stops at the next pod.
		host, member := k.Informer.Get(name)
		if !member || drainCause(host, k.Nodes.Standing(host)) == "" {
			k.drains.AddAfter(name, gather)
			blocked = hindrance{}
			break
		}
		k.drains.AddAfter(name, evictionRetry)
		k.Moves.Ask(pod.UID, moves.Request{Cause: moves.Drain, From: name})
		asked = append(asked, pod.UID)

		evict, why := judge(k.lodger(host, pod, others))
		if evict {
			if err := k.evictPod(ctx, pod, name, why.message); err != nil {
				why = hindrance{reasonBlocked, fmt.Sprintf("is not evicted: %s", explain(err))}
			} else {
				why = hindrance{}
			}
		}
		if why.reason != "" && (blocked.reason == "" || slices.Index(hindrances, why.reason) < slices.Index(hindrances, blocked.reason)) {
			blocked = hindrance{why.reason, fmt.Sprintf("Pod %s/%s %s", pod.Namespace, pod.Name, why.message)}
		}
	}

	var before notes
	k.note(name, func(n *notes) { before, n.asked, n.blocked = *n, asked, blocked })
	for _, uid := range before.asked {
		// One that has left may be asked to leave its new host too.
		if claim := k.Ledger.Pod(uid, "").Claim; !slices.Contains(asked, uid) && claim.Host == name {
			k.Moves.Withdraw(uid, moves.Drain)
		}
	}
	if before.blocked != blocked {
		k.Recheck(name)
	}
	return nil
}

// podsToDrain leaves out the pods that will leave by themselves, and those that are only arriving.
// The largest come first, while there is most room for them.
func (k *Keeper) podsToDrain(name string) []*corev1.Pod {
	if host, member := k.Informer.Get(name); !member || drainCause(host, k.Nodes.Standing(host)) == "" {
		return nil
	}
	var pods []*corev1.Pod
	memory := map[types.UID]int64{}
	for _, uid := range k.Ledger.PodsOn(name) {
		pod, known := k.Pods.ByUID(uid), k.Ledger.Pod(uid, name)
		if pod == nil || pod.DeletionTimestamp != nil || podcache.Ended(pod) || known.Claim.Host != name || known.Claim.Generation == 0 {
			continue
		}
		// An eviction would end for good one that is going to sleep.
		if sleep, _ := placement.HibernationOf(pod); sleep.Stage != placement.Saving && sleep.Stage != placement.Asleep {
			pods, memory[uid] = append(pods, pod), known.Reports[name].GetCharge().GetMemoryBytes()
		}
	}
	// In one order, so that the status names the same pod from round to round.
	slices.SortFunc(pods, func(a, b *corev1.Pod) int {
		return cmp.Or(cmp.Compare(memory[b.UID], memory[a.UID]), cmp.Compare(a.UID, b.UID))
	})
	return pods
}

func (k *Keeper) surroundings(name string) *surroundings {
	others := &surroundings{grows: k.Autoscaled}
	for _, candidate := range k.Ledger.Candidates() {
		known := k.Ledger.Host(candidate.Name)
		others.settling = others.settling || known.Link == ledger.Awaited
		if candidate.Name != name {
			others.add(candidate)
		}
	}
	return others
}

func (k *Keeper) lodger(host *v1alpha1.VMHost, pod *corev1.Pod, others func() *surroundings) lodger {
	l := lodger{
		move: k.Moves.Status(pod.UID), answers: k.Ledger.Host(host.Name).Link == ledger.Known,
		controlled: metav1.GetControllerOf(pod) != nil, started: started(pod),
		mayEvict: drainCause(host, k.Nodes.Standing(host)) != causeScaleIn, forced: host.Spec.ForceDrain, giveUpAfter: k.GiveUpAfter,
	}
	asked, _ := podspec.Hibernate(pod) // A value that means nothing asks for nothing.
	sleep, unreadable := placement.HibernationOf(pod)
	l.sleepy = asked && pod.Status.Phase == corev1.PodRunning || sleep.Stage == placement.Waking || unreadable != nil
	if since := host.Status.DrainingSince; since != nil {
		l.waited = time.Since(since.Time)
	}
	if l.stuck() {
		ready := meta.FindStatusCondition(host.Status.Conditions, v1alpha1.HostReady)
		longSilent := ready != nil && ready.Status != metav1.ConditionTrue && time.Since(ready.LastTransitionTime.Time) >= restartPatience
		l.settling = others().settling || !l.answers && !longSilent
		// A pod whose needs cannot be read is not known to be incompatible.
		if request, err := k.Request(pod); err == nil && l.answers {
			request.Platform = k.Ledger.Pod(pod.UID, host.Name).Platform
			l.incompatible = others().refuse(request)
		}
	}
	return l
}

func started(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodPending || slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses),
		func(c corev1.ContainerStatus) bool {
			return c.State.Waiting == nil || c.LastTerminationState.Terminated != nil
		})
}

func (k *Keeper) evictPod(ctx context.Context, pod *corev1.Pod, host, why string) error {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	err := k.Client.CoreV1().Pods(pod.Namespace).EvictV1(ctx, &policyv1.Eviction{
		ObjectMeta:    metav1.ObjectMeta{Namespace: pod.Namespace, Name: pod.Name},
		DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(pod.UID))},
	})
	switch {
	case err == nil:
		k.metrics.evictions.WithLabelValues("evicted").Inc()
		k.Recorder.Eventf(pod, corev1.EventTypeNormal, "HostDraining", "Evicted, since its host %s is being drained, and it %s", host, why)
	case apierrors.IsNotFound(err) || apierrors.IsConflict(err):
		// It is gone already, or its name is another pod's.
		return nil
	case apierrors.IsTooManyRequests(err):
		k.metrics.evictions.WithLabelValues("blocked").Inc()
	default:
		k.metrics.evictions.WithLabelValues("error").Inc()
	}
	return err
}

// explain prefers the cause, which names the disruption budget, to the API server's summary.
func explain(err error) string {
	if refusal, ok := errors.AsType[*apierrors.StatusError](err); ok {
		if cause, found := apierrors.StatusCause(refusal, policyv1.DisruptionBudgetCause); found {
			return cause.Message
		}
	}
	return err.Error()
}
