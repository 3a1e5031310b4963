package placement

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

func TestAMoveReadsBackAndKeepsItsGeneration(t *testing.T) {
	const remark = "a host said: [from x to y, generation 9]"
	move := Move{From: "a", To: "b.example", Generation: 3}
	for want, condition := range map[Move]corev1.PodCondition{move: move.Condition(remark), {Generation: 3}: NotMoving(3, ReasonMoveFailed, remark)} {
		read, err := MoveOf(sleeper(condition))
		require.NoError(t, err)
		assert.Equal(t, want, read)
	}
}

func TestAnUnreadableMoveIsAnError(t *testing.T) {
	for _, condition := range []corev1.PodCondition{
		{Status: corev1.ConditionTrue, Reason: "MovingV2", Message: "[from a to b, generation 2]"},
		{Status: corev1.ConditionTrue, Reason: reasonMoving, Message: "[generation 2]"},
		{Status: corev1.ConditionFalse, Reason: ReasonMoved, Message: "moved"},
	} {
		condition.Type = api.ConditionMoving
		_, err := MoveOf(sleeper(condition))
		assert.Error(t, err, condition.Message)
	}
}
