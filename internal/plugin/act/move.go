package act

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

// Move moves a running pod to a host, or with none named to any other. However it ends, no request is left.
func (a Actor) Move(ctx context.Context, pod *corev1.Pod, to string) (Outcome, error) {
	outcome, err := a.move(ctx, pod, to)
	if err != nil {
		return outcome, fmt.Errorf("pod %s is not moved: %w", pod.Name, err)
	}
	return outcome, nil
}

func (a Actor) move(ctx context.Context, pod *corev1.Pod, to string) (_ Outcome, err error) {
	placed, placedErr := placement.Of(pod)
	last, moveErr := placement.MoveOf(pod)
	if err := errors.Join(placedErr, moveErr); err != nil {
		return Outcome{}, err
	}
	if state, _ := cluster.StateOf(pod); state != cluster.Running && state != cluster.NotReady && state != cluster.Starting {
		return Outcome{}, fmt.Errorf("its state is %s", describeState(pod))
	}
	if to == placed.Host {
		return podOutcome(pod, "is on "+to+" already"), nil
	}
	if to != "" {
		if _, err := a.Host(ctx, cluster.PoolOf(pod), to); err != nil {
			return Outcome{}, err
		}
	}
	source, err := a.Host(ctx, "", placed.Host)
	switch {
	case err != nil:
		return Outcome{}, err
	case cluster.Draining(source):
		return Outcome{}, fmt.Errorf("%s is being drained, and the drain decides where its pods go. To follow it: %s", source.Name, output.Plugin("drain", source.Name))
	case cluster.HostCondition(source, v1alpha1.HostReady).Reason == "Unreachable":
		return Outcome{}, fmt.Errorf("its host %s does not answer", source.Name)
	}

	_, err = a.setSpec(ctx, source, object{"moves": object{string(pod.UID): object{"generation": placed.Generation, "to": to}}})
	// A request whose answer is lost may stand all the same.
	if err == nil || passing(err) {
		defer func() { err = errors.Join(err, a.withdrawMove(ctx, source, pod)) }()
	}
	if err != nil {
		return Outcome{}, err
	}
	now, err := a.awaitPod(ctx, pod, func(now *corev1.Pod) (sighting, error) { return moveOf(now, placed.Host, last.Generation) })
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w\nA move that is nearly over may still complete: %s", err, output.Plugin("why", pod.Name, "-n", pod.Namespace))
	}
	if err != nil {
		return Outcome{}, err
	}
	if to != "" && cluster.HostOf(now) != to {
		return Outcome{}, fmt.Errorf("another move took it to %s first", cluster.HostOf(now))
	}
	outcome := podOutcome(now, "")
	outcome.Message = now.Name + ": " + cluster.Remark(cluster.PodCondition(now, api.ConditionMoving))
	return outcome, nil
}

// moveOf reads the move of a pod from a host. Tries up to lastGeneration were earlier moves'.
func moveOf(pod *corev1.Pod, from string, lastGeneration uint64) (sighting, error) {
	condition := cluster.PodCondition(pod, api.ConditionMoving)
	record, err := placement.MoveOf(pod)
	switch host := cluster.HostOf(pod); {
	case err != nil:
		return sighting{}, err
	case host == "":
		return sighting{}, fmt.Errorf("its state is now %s", describeState(pod))
	case host != from:
		return sighting{done: true}, nil
	case record.UnderWay():
		return sighting{note: fmt.Sprintf("Copying %s from %s to %s", pod.Name, record.From, record.To)}, nil
	case condition.Reason == placement.ReasonMoveWaiting, condition.Reason == placement.ReasonMoveFailed && record.Generation > lastGeneration:
		return sighting{blocked: true, note: cluster.Remark(condition)}, nil
	}
	return sighting{}, nil
}

func (a Actor) withdrawMove(ctx context.Context, source *v1alpha1.VMHost, pod *corev1.Pod) error {
	ctx, cancel := tidying(ctx)
	defer cancel()
	if _, err := a.setSpec(ctx, source, object{"moves": object{string(pod.UID): nil}}); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("the request is left in spec.moves of VMHost %s: %w", source.Name, err)
	}
	return nil
}
