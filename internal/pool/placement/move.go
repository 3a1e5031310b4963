package placement

import (
	"fmt"
	"regexp"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

// Reasons of the Moving condition. They are also the format's version.
const (
	reasonMoving = "Moving"
	// ReasonMoved is written together with the placement on the target.
	ReasonMoved = "Moved"
	// ReasonMoveFailed and ReasonMoveCancelled say that the source will never hand the generation over.
	ReasonMoveFailed    = "MoveFailed"
	ReasonMoveCancelled = "MoveCancelled"
	// ReasonMoveWaiting is for a pod that should move and cannot yet.
	ReasonMoveWaiting = "MoveWaiting"
)

// Move is the record in a pod's Moving condition.
type Move struct {
	// From and To are empty unless a move is under way. Until it is over, the pod is placed on From.
	From, To string
	// Generation is that of the placement on the target. It stays when the move is over, since no
	// later placement may have it.
	Generation uint64
}

// UnderWay reports whether either host may be running the pod.
func (m Move) UnderWay() bool { return m.To != "" }

var movingMessage = regexp.MustCompile(`\[(?:from (\S+) to (\S+), )?generation ([0-9]{1,18})\]$`)

// MoveOf reads a pod's record.
func MoveOf(pod *corev1.Pod) (Move, error) {
	condition := MovingConditionOf(pod)
	if condition == nil {
		return Move{}, nil
	}
	match := movingMessage.FindStringSubmatch(condition.Message)
	underWay := condition.Status != corev1.ConditionFalse
	if match == nil || underWay != (match[2] != "") || underWay && condition.Reason != reasonMoving {
		return Move{}, fmt.Errorf("this version cannot read the condition %s (%s: %q)", api.ConditionMoving, condition.Reason, condition.Message)
	}
	return Move{From: match[1], To: match[2], Generation: number(match[3])}, nil
}

// MovingConditionOf returns the pod's Moving condition, or nil.
func MovingConditionOf(pod *corev1.Pod) *corev1.PodCondition {
	return conditionOf(pod, api.ConditionMoving)
}

// Condition records a move that is under way, after a remark for people.
func (m Move) Condition(remark string) corev1.PodCondition {
	return corev1.PodCondition{
		Type: api.ConditionMoving, Status: corev1.ConditionTrue, Reason: reasonMoving,
		Message: fmt.Sprintf("%s [from %s to %s, generation %d]", remark, m.From, m.To, m.Generation),
	}
}

// NotMoving records that no move is under way, and the last generation that one has used.
func NotMoving(lastGeneration uint64, reason, remark string) corev1.PodCondition {
	return corev1.PodCondition{
		Type: api.ConditionMoving, Status: corev1.ConditionFalse, Reason: reason,
		Message: fmt.Sprintf("%s [generation %d]", remark, lastGeneration),
	}
}
