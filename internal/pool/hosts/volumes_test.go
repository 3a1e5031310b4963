package hosts

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

func TestNoHostIsDrainedWhileAVolumeDependsOnIt(t *testing.T) {
	seen := healthy()
	seen.known.Cordoned = true
	host := recorded(seen, v1alpha1.VMHostSpec{Drain: true})
	require.True(t, meta.IsStatusConditionTrue(host.Status.Conditions, v1alpha1.HostDrained))

	seen.known.Volumes, seen.known.VolumeNeeded = 1, "pvc-1: it has 1 of 2 copies"
	dead, silent := seen, seen
	dead.known.Link, dead.known.Lease.Dead, silent.known.Link = ledger.Unreachable, true, ledger.Unreachable
	for _, seen := range []observation{seen, dead} {
		drained := meta.FindStatusCondition(statusOf(host, seen, time.Now()).Conditions, v1alpha1.HostDrained)
		assert.Equal(t, reasonVolumes, drained.Reason)
		assert.Contains(t, drained.Message, seen.known.VolumeNeeded)
	}
	assert.True(t, meta.IsStatusConditionFalse(statusOf(host, silent, time.Now()).Conditions, v1alpha1.HostDrained))
}
