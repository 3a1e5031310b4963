//go:build e2e

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const debianObjects = `
apiVersion: v1
kind: Secret
metadata: {name: first-boot}
stringData:
  user-data: |
    #cloud-config
    write_files:
    - {path: /srv/index.html, content: from user data}
---
apiVersion: v1
kind: Service
metadata: {name: debian}
spec: {selector: {app: debian}, ports: [{port: 80, targetPort: 8080}]}
`

const closedToAll = `
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: closed}
spec: {podSelector: {matchLabels: {app: debian}}, policyTypes: [Ingress, Egress]}
`

// fingerprint tells of a guest's boot, and of what it has on its disks rather than in its cache.
const fingerprint = "cat /proc/sys/kernel/random/boot_id; sync; echo 1 >/proc/sys/vm/drop_caches; cksum /root/data* " + claimDisk

const claimDisk = "/dev/disk/by-id/virtio-claim0"

func tcpProbe(port int32) *corev1.Probe {
	return &corev1.Probe{ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(port)}}, PeriodSeconds: 1}
}

// machine is a Debian pod, with what it had when it was last looked at.
type machine struct {
	*harness.Env
	name, had string
}

// change writes more to the disks.
func (m *machine) change() {
	m.had = m.WaitExec(m.name, "head -c 3M /dev/urandom >$(mktemp /root/dataXXX); head -c 1M /dev/urandom >"+claimDisk+"; "+fingerprint)
}

func (m *machine) assertUnchanged() {
	m.T.Helper()
	assert.Equal(m.T, m.had, m.WaitExec(m.name, fingerprint))
	assert.Zero(m.T, m.WaitReady(m.name).Status.ContainerStatuses[0].RestartCount)
}

func (m *machine) sleepAndWakeOn(host string) {
	m.Kubectl("annotate", "pod", m.name, "--overwrite", api.AnnotationHibernate+"=true")
	asleep := m.WaitPod(m.name, "to sleep", func(pod *corev1.Pod) bool {
		return harness.Condition(pod, api.ConditionHibernated).Status == corev1.ConditionTrue
	})
	waitForNoVM(m.Env, asleep)
	m.Kubectl("annotate", "pod", m.name, "--overwrite", api.AnnotationHibernate+"=false", api.AnnotationHostSelector+"="+onlyHost(host))
	assert.Equal(m.T, host, harness.HostOf(m.WaitReady(m.name)))
}

func TestDebianRunsAsAFullVM(t *testing.T) {
	shared := harness.Plain(t)
	hosts := shared.Hosts(harness.DefaultPool, 2)
	image, onFirst := pushDebianDisk(shared), api.AnnotationHostSelector+"="+onlyHost(hosts[0])
	shared.Apply(debianObjects)
	pod := fullVM("debian", image, "384Mi", "2Gi", onFirst)
	pod.Spec.RestartPolicy, pod.Spec.TerminationGracePeriodSeconds = corev1.RestartPolicyAlways, new(int64(harness.Patience.Seconds()))
	pod.Spec.Containers[0].ReadinessProbe, pod.Spec.Containers[0].Stdin = tcpProbe(22), true
	pod.Spec.Volumes = []corev1.Volume{{Name: api.CloudInitVolume, VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "first-boot"}}}}
	other := fullVM("other", image, "384Mi", "1Gi", onFirst, api.AnnotationFirmware+"=uefi", api.AnnotationOSProfile+"=windows", api.AnnotationSSHUser+"=debian")
	other.Spec.TerminationGracePeriodSeconds = pod.Spec.TerminationGracePeriodSeconds
	deleteClaimsAfter(shared)
	createClaim(shared, "data", poolClass, "volumeMode: Block,")
	createClaim(shared, "sata", poolClass, "volumeMode: Block,")
	shared.Create(withDevice(pod, "data"), withDevice(other, "sata"), smallPodOn(hosts[1], "client", harness.Idle))
	shared.WaitReady("client")
	pod = shared.WaitReady("debian")
	shared.WaitExec("debian", "systemd-run busybox httpd -f -p 8080 -h /srv; systemd-run busybox httpd -f -p 127.0.0.1:8081 -h /srv")
	const fetch = "timeout 5 wget -q -O- http://debian"

	run := func(name string, test func(t *testing.T, m *machine)) {
		require.True(t, t.Run(name, func(t *testing.T) { test(t, &machine{Env: shared.For(t), name: "debian"}) }))
	}
	run("it takes its user data, its address and its size", func(t *testing.T, m *machine) {
		assert.Equal(t, "root debian from user data", m.Exec(m.name, `echo $(id -un) $(hostname) $(cat /srv/index.html)`))
		assert.Contains(t, m.Exec(m.name, "busybox ip address"), pod.Status.PodIP+"/32")
		assert.Contains(t, m.Exec(m.name, "cat /run/systemd/netif/leases/*"), m.Namespace+".svc.cluster.local")
		assert.Equal(t, "2.0G", m.Exec(m.name, "df -h --output=size / | tail -1 | xargs"))
	})
	run("exec keeps words whole, and has stdin and an exit code", func(t *testing.T, m *machine) {
		assert.Equal(t, `a b|$HOME|'; id`, m.Kubectl("exec", m.name, "--", "printf", "%s|%s|%s", "a b", "$HOME", "'; id"))
		cmd := m.KubectlCommand("exec", "-i", m.name, "--", "sh", "-c", "wc -c; echo oops >&2; exit 42")
		cmd.Stdin = strings.NewReader(strings.Repeat("x", 1<<20))
		result := harness.Try(cmd)
		assert.Equal(t, "42 1048576\n", fmt.Sprint(result.ExitCode, " ", result.Stdout))
		assert.Contains(t, result.Stderr, "oops\n")
	})
	run("logs and attach are the serial console", func(t *testing.T, m *machine) {
		assert.Contains(t, m.WaitLog(m.name, "debian login:"), "SeaBIOS")
		input, _ := typed(t, "somebody")
		startKubectl(m.Env, input, "attach", "-i", m.name).await("Password:")
	})
	run("port-forward reaches its address and its loopback", func(t *testing.T, m *machine) {
		k := startKubectl(m.Env, nil, "port-forward", "--address=127.0.0.1", m.name, ":8080", ":8081")
		m.WaitExec(m.name, "busybox wget -q -O- 127.0.0.1:8080 127.0.0.1:8081")
		for _, port := range []string{"8080", "8081"} {
			response, err := (&http.Client{Timeout: harness.Patience}).Get("http://" + k.await(`from (\S+) -> ` + port + `\n`)[1])
			require.NoError(t, err)
			page, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			require.NoError(t, response.Body.Close())
			assert.Equal(t, "from user data", string(page))
		}
	})
	run("a Service reaches it, unless a policy forbids", func(t *testing.T, m *machine) {
		assert.Equal(t, "from user data", m.WaitExec("client", fetch))
		m.Apply(closedToAll)
		m.WaitExec("client", "! "+fetch)
		assert.Equal(t, "reached", m.Exec(m.name, "echo reached"), "its own host needs no rule")
		m.Kubectl("delete", "networkpolicy", "closed")
		assert.Equal(t, "from user data", m.WaitExec("client", fetch))
	})
	run("it outlives hostd, and does not need it for the gateway's address", func(t *testing.T, m *machine) {
		m.change()
		m.Exec(m.name, "systemd-run sh -c 'while sleep 1; do busybox ip neigh flush dev $(ls /sys/class/net | grep ^e); done'")
		m.Devcluster("fault", "down", "hostd", hosts[0])
		heal := func() { m.Devcluster("fault", "heal") }
		defer heal()
		for range 3 {
			assert.Equal(t, "from user data", m.WaitExec("client", "sleep 1; timeout 5 wget -q -O- http://"+pod.Status.PodIP+":8080"))
		}
		heal()
		m.assertUnchanged()
		m.Exec(m.name, "echo after hostd >/dev/ttyS0")
		assert.Contains(t, m.WaitLog(m.name, "after hostd"), "SeaBIOS")
	})
	run("it hibernates, and wakes on another host", func(t *testing.T, m *machine) {
		m.change()
		m.sleepAndWakeOn(hosts[1])
		m.assertUnchanged()
		assert.Equal(t, "from user data", m.WaitExec("client", fetch))
	})
	run("it moves live, while it writes and with a connection open", func(t *testing.T, m *machine) {
		m.change()
		m.Exec(m.name, `systemd-run --unit=count sh -c 'n=0; while :; do n=$((n+1)); echo $n >>/root/count; sync /root/count; echo $n; sleep 0.2; done | busybox nc -l -p 9000'`)
		m.WaitExec(m.name, "busybox netstat -ltn | grep :9000")
		listener := startKubectl(m.Env, nil, "exec", "client", "--", "sh", "-c", "sleep inf | nc "+pod.Status.PodIP+" 9000")
		listener.await(`(?m)^1$`)
		m.Move(m.name, hosts[0])
		m.assertUnchanged()
		counted := strings.Fields(m.Exec(m.name, "echo 1 >/proc/sys/vm/drop_caches; cat /root/count"))
		for i, number := range counted {
			require.Equal(t, fmt.Sprint(i+1), number)
		}
		listener.await(fmt.Sprintf(`(?m)^%d$`, len(counted)+1))
		m.Exec(m.name, "systemctl stop count; echo after the move >/dev/ttyS0")
		assert.Contains(t, m.WaitLog(m.name, "after the move"), "after hostd")
	})
	run("after a crash of QEMU it boots again on its disk", func(t *testing.T, m *machine) {
		m.change()
		m.Kubectl("delete", "secret", "first-boot")
		m.On(hosts[0], "sh", "-c", "kill -KILL "+m.VMProcess(m.GetPod(m.name)))
		waitRestarted(m.Env, m.name, 1)
		bootBefore, diskBefore, _ := strings.Cut(m.had, "\n")
		boot, disk, _ := strings.Cut(m.WaitExec(m.name, fingerprint), "\n")
		assert.NotEqual(t, bootBefore, boot)
		assert.Equal(t, diskBefore, disk)
	})
	run("it is no source of forks", func(t *testing.T, m *machine) {
		deleteSnapshotsAfter(m.Env)
		createSnapshot(m.Env, "copy", "podName: debian")
		awaitSnapshot(m.Env, "copy", "to be refused", func(status v1alpha1.VMSnapshotStatus) bool {
			return len(status.Conditions) > 0 && strings.Contains(status.Conditions[0].Message, "a full VM cannot be forked")
		})
	})
	run("the Windows profile boots by UEFI, is ready by ping, and sleeps and moves too", func(t *testing.T, m *machine) {
		m.name = "other"
		m.WaitReady(m.name)
		devices := m.WaitExec(m.name, "id -un; ls -d /sys/bus/pci/drivers/*/0*; ls /sys/firmware; lsblk -dno NAME,LABEL; ls /dev/disk/by-id")
		for _, expected := range []string{"debian\n", "efi\n", "/ahci/", "/e1000e/", "sr0  cidata", "_claim0"} {
			assert.Contains(t, devices, expected)
		}
		assert.NotContains(t, devices, "virtio")
		const boot = "cat /proc/sys/kernel/random/boot_id"
		before := m.Exec(m.name, boot)
		m.Move(m.name, hosts[1])
		m.sleepAndWakeOn(hosts[0])
		assert.Equal(t, before, m.WaitExec(m.name, boot))
	})
	run("deletion presses the power button, and its claim outlives it", func(t *testing.T, m *machine) {
		claimed := m.Exec(m.name, "sha256sum <"+claimDisk)
		console := startKubectl(m.Env, nil, "logs", "--follow", m.name)
		console.await("SeaBIOS")
		m.Kubectl("delete", "pod", m.name, "other")
		console.await("reboot: Power down")
		m.Start(withDevice(harness.Pod("heir", harness.Idle), "data"))
		assert.Equal(t, claimed, m.Exec("heir", "sha256sum </dev/data"))
	})
}
