package doctor

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/host/config"
)

func TestEachFailureComesWithItsFix(t *testing.T) {
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer busy.Close()
	_, port, _ := net.SplitHostPort(busy.Addr().String())
	dir := t.TempDir()
	file := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(file, []byte("nameserver 127.0.0.53\n"), 0o600))

	for _, c := range []struct {
		check check
		flag  string
		want  string
	}{
		{check{"state-dir", checkStateDir}, "--state-dir=" + file + "/state", `(?s)^FAIL .*fix: set state-dir`},
		{check{"log-dir", checkLogDir}, "--log-dir=" + file, `(?s)^FAIL .*fix: set log-dir`},
		{check{"capacity", checkCapacity}, "--reserve-memory=1Pi", `(?s)^FAIL .*lower reserve-memory`},
		{check{"capacity", checkCapacity}, "--memory=1Pi", `(?s)^warn .*fix: lower memory`},
		{check{"bundle", checkBundle}, "--bundle=" + dir, `(?s)^FAIL .*fix: install`},
		{check{"ports", checkPorts}, "--api-port=" + port, `(?s)^FAIL .*fix: .*change api-port`},
		{check{"ports", checkPorts}, "--keeper-port=" + port, `(?s)^FAIL .*fix: .*change keeper-port`},
		{check{"controllers", checkControllers}, "--controllers=", `(?s)^FAIL .*fix: set controllers`},
		{check{"controllers", checkControllers}, "--controllers=" + busy.Addr().String(), `^ok `},
		{check{"joining", checkJoining}, "--pool=batch", `(?s)^FAIL .*fix: .*vmpool-batch-join`},
		{check{"joining", checkJoining}, "--join-token-file=" + file, `(?s)^FAIL .*fix: set ca-fingerprint`},
		{check{"registries", checkRegistries}, "--registry-ca-file=" + file, `(?s)^FAIL .*fix: check`},
		{check{"dns", checkResolver}, "--resolv-conf=" + file, `(?s)^warn .*fix: set resolv-conf`},
	} {
		settings := config.New()
		require.NoError(t, settings.Flags().Parse([]string{"--config=/dev/null", "--name=host-1", "--address=127.0.0.1", "--cpu=1", "--disk=1Gi", "--state-dir=" + dir, c.flag}))
		require.NoError(t, settings.Load(func(string) (string, bool) { return "", false }))
		var out strings.Builder
		err := run(t.Context(), []check{c.check}, settings, &out)
		assert.Regexp(t, c.want, out.String())
		assert.Equal(t, strings.HasPrefix(out.String(), "FAIL"), err != nil)
	}
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Len(t, left, 1, "the checks leave nothing behind")
}
