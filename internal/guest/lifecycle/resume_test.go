package lifecycle

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/types/known/timestamppb"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const days = 72 * time.Hour

func (s *simulation) hibernate() string {
	frozenAt := s.now
	s.now = s.now.Add(days)
	s.state.Resume(frozenAt, s.now)
	return s.settle()
}

func TestSleepCountsTowardsNoBackoff(t *testing.T) {
	s := simulate(t, always, "r")
	s.settle()
	s.exit("r", 1)
	s.exit("r", 1)
	s.now = s.now.Add(4 * time.Second)
	ended := s.status().Containers[0].LastTermination.FinishedAt.AsTime()
	assert.Empty(t, s.hibernate())
	assert.Equal(t, ended, s.status().Containers[0].LastTermination.FinishedAt.AsTime())
	assert.Equal(t, "6s: start r", s.sleep())

	started := s.now
	assert.Empty(t, s.hibernate())
	assert.True(t, started.Equal(s.status().Containers[0].GetRunning().StartedAt.AsTime()))
	assert.Empty(t, s.exit("r", 1), "days asleep are no stable run")
	assert.Equal(t, "20s: start r", s.sleep())
}

func TestSleepCountsTowardsTheDeadlineButNotTheGracePeriod(t *testing.T) {
	s := simulate(t, always, "r")
	s.Pod.Deadline = timestamppb.New(s.now.Add(days / 2))
	s.settle()
	assert.Equal(t, "end, signal r", s.hibernate())
	s.now = s.now.Add(10 * time.Second)
	assert.Empty(t, s.hibernate())
	assert.Equal(t, "20s: kill r", s.sleep())
	assert.Equal(t, "DeadlineExceeded", s.status().Reason)
}

func TestForkOfAStoppingPodRuns(t *testing.T) {
	s := simulate(t, never, "r1", "r2", "r3")
	s.settle()
	s.exit("r3", 0)
	assert.Equal(t, "end, signal r1, signal r2", s.stop(time.Minute))
	s.exit("r2", 143)

	s.state.Fork(s.Pod)
	s.Pod.Stop = nil
	assert.Equal(t, "start r2", s.hibernate())
	assert.Zero(t, s.wake, "nothing is to be killed")
	assert.Equal(t, "RUNNING running running Completed", s.summary())
}

func TestForkKeepsAFaultAndForgetsEphemeralContainersAndRefusals(t *testing.T) {
	s := simulate(t, always, "r1", "r2", "e")
	refused := s.state.Container("r2")
	refused.Refusal, refused.RetryAt = &podv1.Waiting{Message: "about the original"}, s.now.Add(RetryInterval)
	assert.Equal(t, "start r1, start e", s.settle())
	s.run("r1").Fault = &Fault{Probe: "liveness"}
	assert.Equal(t, "signal r1", s.settle())

	s.state.Fork(s.Pod)
	assert.Equal(t, "start r2, start e", s.hibernate(), "a fork's ephemeral container of the same name is another")
	assert.Equal(t, "30s: kill r1, start r1", s.sleep())
}
