package pods

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/pool/work"
)

func TestAPodGoesAheadOnlyWhileItStarts(t *testing.T) {
	var s starting
	now, pending := time.Now(), &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodPending}}
	assert.Equal(t, work.FirstLane, s.laneOf("p", pending, now))
	s.add("p", now)
	assert.Equal(t, work.ExpressLane, s.laneOf("p", pending, now))
	assert.Equal(t, work.FirstLane, s.laneOf("p", pending, now.Add(expressTime)))
	s.remove("p")
	assert.Equal(t, work.SecondLane, s.laneOf("p", &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodRunning}}, now))
	assert.Equal(t, work.SecondLane, s.laneOf("gone", nil, now))
}
