//go:build e2e

package e2e

import (
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

// The other two examples are run in pool_test.go.

func applyExample(e *harness.Env, name string) {
	e.T.Helper()
	e.Kubectl("apply", "--filename="+filepath.Join(harness.Checkout(), "examples", name))
}

func TestExampleCIJobPassesItsShards(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	applyExample(e, "ci-job.yaml")
	e.Kubectl("wait", "job/ci", "--for=condition=Complete", "--timeout="+harness.Patience.String())
	logs := e.Kubectl("logs", "--selector=job-name=ci")
	assert.Contains(t, logs, "shard 0 passed on Linux")
	assert.Contains(t, logs, "shard 1 passed on Linux")
}

func TestExampleDevVMGoesOnAfterItsSleep(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	applyExample(e, "dev-vm.yaml")
	e.WaitReady("dev")
	e.WaitLog("dev", "1 at ")
	e.WaitExec("dev", "echo draft > notes")

	administrator(e).run("hibernate", "dev", patient)
	counted := len(strings.Split(e.Kubectl("logs", "dev"), "\n"))
	administrator(e).run("wake", "dev", patient)

	assert.Equal(t, "draft", e.WaitExec("dev", "cat /workspace/notes"))
	for i, line := range strings.Split(strings.TrimSpace(e.WaitLog("dev", strconv.Itoa(counted+1)+" at ")), "\n") {
		require.Regexp(t, "^"+strconv.Itoa(i+1)+" at ", line)
	}
}

func TestExampleSandboxIsForkedAfterItsSetUp(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	deleteSnapshotsAfter(e)
	applyExample(e, "sandbox.yaml")
	e.Kubectl("rollout", "status", "deployment/forks", "--timeout="+harness.Patience.String())

	drawn := e.WaitExec("sandbox", "wget -qO- localhost:8080")
	require.Regexp(t, `^\d+$`, drawn)
	forks := strings.Fields(e.Kubectl("get", "pods", "--selector=app=forks", "--output=jsonpath={.items[*].metadata.name}"))
	require.Len(t, forks, 3)
	for _, fork := range forks {
		assert.Equal(t, fork+"\n"+drawn, e.WaitExec(fork, "hostname; wget -qO- localhost:8080"))
	}
}
