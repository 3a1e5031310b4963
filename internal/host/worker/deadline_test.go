package worker

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/records"
)

func TestADeadlineMovedIntoThePastStillGivesTheGracePeriod(t *testing.T) {
	changed := time.Now()
	pod := &podv1.Pod{Deadline: timestamppb.New(changed.Add(-time.Hour)), GracePeriod: durationpb.New(time.Minute)}
	w := &Worker{env: &Environment{Lease: &Lease{}}, desired: records.Desired{Pod: records.WireOf(pod)}, deadlineChanged: changed}
	assert.Equal(t, changed.Add(time.Minute+stopMargin), w.killTime(changed.Add(-2*time.Hour)))
}
