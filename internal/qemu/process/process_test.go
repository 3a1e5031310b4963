package process

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func start(t *testing.T, args ...string) *Process {
	pid, err := syscall.ForkExec(args[0], args, nil)
	require.NoError(t, err)
	child, err := Adopt(pid)
	require.NoError(t, err)
	return child
}

func TestAChildIsReapedEvenAfterRelease(t *testing.T) {
	child := start(t, "/bin/sleep", "1000")
	child.Release()
	found, err := Find(child.ID)
	require.NoError(t, err)
	usage, err := found.Usage()
	require.NoError(t, err)
	assert.Positive(t, usage.PrivateBytes)

	require.NoError(t, found.Kill(t.Context()))
	assert.Equal(t, "was ended by SIGKILL", child.Ending())
	assert.NoDirExists(t, fmt.Sprintf("/proc/%d", child.PID))
	assert.NoError(t, found.Kill(t.Context()))
	_, err = found.Usage()
	assert.ErrorIs(t, err, ErrGone)
	_, err = Find(child.ID)
	assert.ErrorIs(t, err, ErrGone)
}

func TestAChildThatEndsAtOnceIsSeen(t *testing.T) {
	assert.Equal(t, "exited with status 3", start(t, "/bin/sh", "-c", "exit 3").Ending())
}

func TestAnotherProcessWithTheSameNumberIsNotFound(t *testing.T) {
	self, err := Identify(os.Getpid())
	require.NoError(t, err)
	found, err := Find(self)
	require.NoError(t, err)
	found.Release()

	earlier, beforeReboot := self, self
	earlier.StartTicks--
	beforeReboot.BootID = "another"
	for _, id := range []ID{earlier, beforeReboot} {
		_, err := Find(id)
		assert.ErrorIs(t, err, ErrGone)
	}
}

func TestANameCannotForgeTheStatus(t *testing.T) {
	got, err := parseStat("7 (a) R 9 (b) S 1 7 7 0 -1 0 0 0 0 0 30 12 0 0 20 0 1 0 4242 0 0\n")
	require.NoError(t, err)
	assert.Equal(t, stat{parent: 1, cpuTicks: 42, startTicks: 4242}, got)
}
