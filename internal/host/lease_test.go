package host

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// setPaused does to every VM what the keeper would, and tells hostd.
func (f *fixture) setPaused(paused bool) {
	f.do(func() {
		for _, vm := range f.vms {
			vm.hung = paused
		}
	})
	f.lease.SetPaused(paused)
	f.settle()
}

func TestAPauseIsNotCountedAgainstAGuest(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.events()
		f.setPaused(true)
		assert.Equal(t, []string{"HostPaused"}, f.events())
		_, ended := f.exec("uid-1")
		assert.ErrorContains(t, <-ended, "paused until its host has a lease")
		f.pass(time.Hour)
		f.restart()
		f.pass(time.Hour)
		f.events()

		f.setPaused(false)
		assert.Equal(t, []string{"HostResumed"}, f.events())
		f.change(func() { f.vms["uid-1"].print("main", "afterwards") })
		f.pass(time.Hour)
		assert.Equal(t, "run 0\nafterwards\n", f.log("uid-1", 0))
		assert.Equal(t, 1, f.boots["uid-1"])

		f.change(func() { f.vms["uid-1"].hung = true })
		f.pass(5 * time.Minute)
		assert.Equal(t, 2, f.boots["uid-1"], "a guest that hangs afterwards")
	})
}

func TestNoVMBootsWhileTheLeaseIsOut(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.setPaused(true)
		f.change(func() { f.vms["uid-1"].die() })
		f.ensure(testPod(2))
		f.pass(time.Hour)
		assert.Equal(t, map[string]int{"uid-1": 1}, f.boots)
		f.setPaused(false)
		assert.Equal(t, map[string]int{"uid-1": 2, "uid-2": 1}, f.boots)
	})
}

func TestAStoppingPodGetsItsGraceAgainAfterAPause(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.change(func() { f.vms["uid-1"].ignoresStop = true })
		f.ensure(stopping(testPod(1), 30*time.Second))
		f.setPaused(true)
		f.pass(time.Hour)
		f.setPaused(false)
		f.pass(39 * time.Second)
		require.Contains(t, f.vms, "uid-1")
		f.pass(time.Second)
		f.requireState("uid-1", gone, podv1.Phase_PHASE_FAILED)
	})
}

func TestAPausedVMIsRemovedAtOnce(t *testing.T) {
	withHost(t, func(t *testing.T, f *fixture) {
		f.ensure(testPod(1))
		f.setPaused(true)
		// By now a call to the guest hangs.
		f.pass(20 * time.Second)
		f.remove("uid-1")
		f.requireAllFreed()
	})
}
