package failpoint

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnArmedStepKillsOnce(t *testing.T) {
	if dir != "" {
		Reach("unarmed")
		Reach("armed")
		return
	}
	armed := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(armed, "armed"), nil, 0o600))
	run := func() error {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), Variable+"="+armed)
		return child.Run()
	}
	require.EqualError(t, run(), "signal: killed")
	require.NoError(t, run())
}
