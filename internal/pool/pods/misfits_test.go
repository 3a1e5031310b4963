package pods

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/scheduler"
)

func TestAPodHasEachHostsReasonOnlyWhileItWaits(t *testing.T) {
	f := newFixture(t, map[string]int64{"a": 1, "b": 1}).lead()
	f.create("first", onHost("a"))
	f.awaitRunning("first")
	f.create("second", onHost("a"))

	misfits, err := placement.MisfitsOf(f.awaitReason("second", reasonNoHost))
	require.NoError(t, err)
	require.NotNil(t, misfits)
	assert.Equal(t, map[scheduler.Reason][]string{scheduler.TooManyPods: {"a"}, scheduler.SelectorMismatch: {"b"}}, misfits.Hosts)
	assert.EqualValues(t, 250, misfits.MilliCPU)

	f.edit("second", onHost("b"))
	f.awaitRunning("second")
	misfits, err = placement.MisfitsOf(f.get("second"))
	require.NoError(t, err)
	assert.Nil(t, misfits)
}

func TestHostsThatSwapTheirReasonsAreNews(t *testing.T) {
	misfit := func(a, b scheduler.Reason) error {
		return &scheduler.Unschedulable{Reasons: map[string]scheduler.Reason{"a": a, "b": b}}
	}
	assert.True(t, sameReason(misfit(scheduler.NoCPU, scheduler.Cordoned), misfit(scheduler.NoCPU, scheduler.Cordoned)))
	assert.False(t, sameReason(misfit(scheduler.NoCPU, scheduler.Cordoned), misfit(scheduler.Cordoned, scheduler.NoCPU)))
}
