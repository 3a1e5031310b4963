package deploy

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// join runs vmpool-join beside a hostd whose doctor exits with the given status, and a systemctl
// that only prints its arguments.
func join(t *testing.T, doctorStatus, token string, arguments ...string) (configDir, output string, err error) {
	bin, configDir := t.TempDir(), t.TempDir()
	script, err := Files.ReadFile("systemd/vmpool-join")
	require.NoError(t, err)
	for name, text := range map[string]string{
		"vmpool-join": string(script),
		"hostd":       "#!/bin/sh\necho \"hostd $* in $VMPOOL_POOL\"; exit " + doctorStatus + "\n",
		"systemctl":   "#!/bin/sh\necho \"systemctl $*\"\n",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(bin, name), []byte(text), 0o755))
	}
	cmd := exec.CommandContext(t.Context(), "sh", append([]string{filepath.Join(bin, "vmpool-join")}, arguments...)...)
	cmd.Env = []string{"PATH=" + bin + ":" + os.Getenv("PATH"), "CONFIGURATION_DIRECTORY=" + configDir}
	cmd.Stdin = strings.NewReader(token)
	printed, err := cmd.CombinedOutput()
	return configDir, string(printed), err
}

func TestJoinStoresTheSettingsAndStartsHostd(t *testing.T) {
	dir, output, err := join(t, "0", "secret", "blue", "a.test:7444,[fd00::1]:7444", "sha256:ab")
	require.NoError(t, err, output)
	assert.Contains(t, output, "hostd doctor in blue\nsystemctl enable vmpool-hostd.service\nsystemctl restart vmpool-hostd.service\n")
	assert.NotContains(t, output, "secret")

	settings, err := os.ReadFile(filepath.Join(dir, "join.env"))
	require.NoError(t, err)
	assert.Equal(t, "VMPOOL_POOL=blue\nVMPOOL_CONTROLLERS=a.test:7444,[fd00::1]:7444\nVMPOOL_CA_FINGERPRINT=sha256:ab\nVMPOOL_JOIN_TOKEN_FILE="+dir+"/join-token\n", string(settings))
	token, err := os.Stat(filepath.Join(dir, "join-token"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), token.Mode())
}

func TestJoinThatFailsChangesNothing(t *testing.T) {
	for want, test := range map[string]struct {
		doctorStatus, token string
		arguments           []string
	}{
		"usage:":                {"0", "secret", []string{"blue"}},
		"is not a pool's name":  {"0", "secret", []string{"blue\nVMPOOL_ALLOW_EMULATION=true", "a.test:7444", "ab"}},
		"no join token":         {"0", "", []string{"blue", "a.test:7444", "ab"}},
		"hostd was not started": {"1", "secret", []string{"blue", "a.test:7444", "ab"}},
	} {
		dir, output, err := join(t, test.doctorStatus, test.token, test.arguments...)
		assert.Error(t, err)
		assert.Contains(t, output, want)
		assert.NotContains(t, output, "systemctl")
		left, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Empty(t, left)
	}
}
