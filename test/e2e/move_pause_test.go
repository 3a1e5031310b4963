//go:build e2e

package e2e

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/failpoint"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// moveUntil asks for a move, and returns as soon as a party has died at the step.
func (k *ticker) moveUntil(step, target string) {
	k.T.Helper()
	require.NoError(k.T, k.Arm(step))
	k.AskToMove("ticker", target)
	require.Eventually(k.T, func() bool { return !k.Armed(step) }, harness.Patience, 10*time.Millisecond, "the move never came to %s", step)
}

func TestAMoveSurvivesTheLeadersDeathInItsPauseAndTheSourcesLossOfPower(t *testing.T) {
	k := startTicker(harness.Plain(t))
	t.Cleanup(func() { assert.NoError(t, k.Disarm()) })
	// The listener is at home, so only the other host may lose power.
	home, away := k.hosts[0], k.hosts[1]

	// The pod is paused for as long as the hostd that owes the proof is down.
	k.moveUntil(failpoint.SourceCommitted, away)
	outage := k.Devcluster("fault", "down", "hostd", home)
	heal := sync.OnceFunc(func() { k.Devcluster("fault", "heal", outage) })
	t.Cleanup(heal)
	k.Devcluster("leader", "kill")
	heal()
	k.Move("ticker", away)
	k.awaitOneCopy()
	k.assertWhole()

	// The target has the proof, and the leader has not heard of it from the source.
	k.moveUntil(failpoint.SourceProved, home)
	k.Devcluster("host", "kill", away)
	powerOn := sync.OnceFunc(func() { k.Devcluster("host", "start", away) })
	t.Cleanup(powerOn)
	k.Move("ticker", home)
	k.assertWhole()
	powerOn()
	k.awaitOneCopy()
	k.assertWhole()
}
