//go:build e2e

package e2e

import (
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestHelmConfinesEachVM(t *testing.T) {
	e := harness.Helm(t)
	e.Create(harness.Pod("a", harness.Idle), harness.Pod("b", harness.Idle))
	users := map[string]bool{"0": true}
	for _, pod := range []*corev1.Pod{e.WaitReady("a"), e.WaitReady("b")} {
		host := harness.HostOf(pod)
		pid := e.VMProcess(pod)
		require.NotEmpty(t, pid)
		read := func(file string) string { return e.On(host, "cat", "/proc/"+pid+"/"+file) }

		status := read("status")
		user := regexp.MustCompile(`Uid:\t(\d+)`).FindStringSubmatch(status)[1]
		assert.NotContains(t, users, user)
		users[user] = true
		assert.Contains(t, status, "Seccomp:\t2")
		assert.Contains(t, status, "CapEff:\t0000000000000000")
		assert.Contains(t, read("cmdline"), "-sandbox\x00on")

		// Its root holds no VM's files, and its user cannot read them on the host either.
		assert.Equal(t, "bundle\ndev\nlib64", e.On(host, "ls", "/proc/"+pid+"/root/"))
		files := e.On(host, "find", "/var/lib/vmpool", "-type", "f", "(", "-path", "*"+string(pod.UID)+"*", "-o", "-path", "*/identity/*", ")")
		require.Contains(t, files, string(pod.UID))
		for file := range strings.Lines(files) {
			denied := harness.Try(e.CommandOn(host, "setpriv", "--reuid="+user, "--regid="+user, "--clear-groups", "head", "-c1", strings.TrimSpace(file)))
			assert.ErrorContains(t, denied.Err, "Permission denied")
		}

		for controller, v1File := range map[string]string{"memory": "memory.limit_in_bytes", "cpu": "cpu.cfs_quota_us"} {
			var file string
			if v1 := regexp.MustCompile(`(?m)^\d+:((?:\w+,)*` + controller + `(?:,\w+)*):(.*)$`).FindStringSubmatch(read("cgroup")); v1 != nil {
				file = "/sys/fs/cgroup/" + v1[1] + v1[2] + "/" + v1File
			} else {
				file = "/sys/fs/cgroup" + regexp.MustCompile(`(?m)^0::(.*)$`).FindStringSubmatch(read("cgroup"))[1] + "/" + controller + ".max"
			}
			assert.Contains(t, file, "/vmpool/")
			limit, err := strconv.ParseInt(strings.Fields(e.On(host, "cat", file))[0], 10, 64)
			require.NoError(t, err, file)
			assert.True(t, limit > 0 && limit < 2<<30, "%s is %d", file, limit)
		}
	}
}
