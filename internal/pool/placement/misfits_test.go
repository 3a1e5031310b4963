package placement

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/scheduler"
)

func TestTheMisfitsOfALargePoolStaySmall(t *testing.T) {
	reasons := map[string]scheduler.Reason{"odd": scheduler.Cordoned}
	for i := range 1000 {
		reasons[fmt.Sprintf("host-%03d", i)] = scheduler.NoMemory
	}
	condition := NewMisfits(scheduler.Resources{MemoryBytes: 7}, reasons).Condition()
	assert.Less(t, len(condition.Message), 1024)

	pod := &corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{condition}}}
	read, err := MisfitsOf(pod)
	require.NoError(t, err)
	assert.EqualValues(t, 7, read.MemoryBytes)
	assert.Equal(t, []string{"odd"}, read.Hosts[scheduler.Cordoned])
	assert.Equal(t, "host-000", read.Hosts[scheduler.NoMemory][0])
	assert.Equal(t, map[scheduler.Reason]int{scheduler.NoMemory: 950}, read.Unnamed)

	pod.Status.Conditions[0].Reason = "Newer"
	_, err = MisfitsOf(pod)
	assert.ErrorContains(t, err, "this version cannot read")
}
