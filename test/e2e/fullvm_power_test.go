//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestAFullVMThatPowersOffFollowsTheRestartPolicy(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	url, checksum := serveDisk(e, bootSector("done for today", true))
	once, always := fullVM("once", url+"@"+checksum, "128Mi", "16Mi"), fullVM("always", url+"@"+checksum, "128Mi", "16Mi")
	always.Spec.RestartPolicy = corev1.RestartPolicyAlways
	deaf := fullVM("deaf", pushDisk(e, "deaf", bootSector("not listening", false)), "128Mi", "16Mi")
	deaf.Spec.TerminationGracePeriodSeconds = new(int64(1))
	deaf.Spec.Containers[0].LivenessProbe = tcpProbe(22)
	e.Create(once, always, deaf)

	assert.Equal(t, "Completed", e.WaitPhase("once", corev1.PodSucceeded).Status.ContainerStatuses[0].State.Terminated.Reason)
	assert.Contains(t, e.Kubectl("logs", "once"), "done for today")

	awaitContainerWaiting(e, "always", "back-off")
	assert.Positive(t, e.GetPod("always").Status.ContainerStatuses[0].RestartCount)
	assert.Contains(t, e.Kubectl("logs", "always", "--previous"), "done for today")

	ended := e.WaitPhase("deaf", corev1.PodFailed).Status.ContainerStatuses[0].State.Terminated
	assert.EqualValues(t, 137, ended.ExitCode)
	assert.Contains(t, ended.Message, "did not power off")
}

func TestAFullVMSaysWhyItCannotBoot(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	qcow2 := func(options ...string) []byte {
		path := filepath.Join(t.TempDir(), "disk.qcow2")
		create := exec.Command("qemu-img", append(append([]string{"create", "-f", "qcow2"}, options...), path, "64M")...)
		create.Dir = t.TempDir()
		e.Must(create)
		disk, err := os.ReadFile(path)
		require.NoError(t, err)
		return disk
	}
	url, checksum := serveDisk(e, bootSector("never run", true))
	causes := map[string]struct{ image, cause string }{
		"backed":   {pushDisk(e, "backed", qcow2("-u", "-F", "raw", "-b", "base.raw")), "names a backing file"},
		"split":    {pushDisk(e, "split", qcow2("-o", "data_file=data.raw")), "names an external data file"},
		"large":    {pushDisk(e, "large", qcow2()), "has 64Mi, and the VM's only 16Mi"},
		"diskless": {harness.Pod("", "").Spec.Containers[0].Image, "has no directory /disk"},
		"altered":  {url + "@sha256:" + strings.Repeat("0", 64), "does not have the checksum"},
	}
	for name, test := range causes {
		e.Create(fullVM(name, test.image, "128Mi", "16Mi"))
		awaitContainerWaiting(e, name, test.cause)
		if name != "altered" {
			e.Kubectl("delete", "pod", name)
		}
	}
	e.Kubectl("set", "image", "pod/altered", "main="+url+"@"+checksum)
	e.WaitPhase("altered", corev1.PodSucceeded)

	e.Create(fullVM("fork", url+"@"+checksum, "128Mi", "16Mi", api.AnnotationRestoreFrom+"=any"))
	assert.Contains(t, awaitRefusal(e, "fork", "UnsupportedPodSpec"), "vmpool.io/restore-from] is refused: a full VM cannot be forked")
}
