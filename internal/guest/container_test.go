//go:build integration

package guest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestContainersAreApartAndFollowTheirImage(t *testing.T) {
	p := newPod(t, never,
		shell("first", `echo $$; hostname; cat /etc/hostname /etc/hosts /etc/resolv.conf /proc/self/cgroup; ls /proc/self/fd | wc -l
			grep -E 'Sig(Blk|Ign)' /proc/1/status | cut -c 1-20; umask; echo x > /mine; echo shared > /dev/shm/note; printf unfinished`, asInit),
		shell("second", `ls /mine; cat /dev/shm/note; ps -o comm; printf 'all done' > /dev/termination-log; exit 7`),
		shell("image", "", &podv1.Container{
			Args: []string{`id; pwd; echo $A $B $HOME $HOSTNAME > /dev/stdout; cat /data/seed; stat -fc %T /data`},
			Env:  []*podv1.EnvVar{{Name: "B", Value: []byte("pod")}},
		}),
		shell("from-logs", `seq 100; exit 1`, &podv1.Container{TerminationMessageFromLogs: true}),
		shell("binary-message", `printf 'a\377b' > /dev/termination-log`),
		shell("missing", "", &podv1.Container{Command: []string{"nonesuch"}}),
		shell("garbage", "", &podv1.Container{Command: []string{"garbage"}}),
	)
	p.configs["image"] = &guestv1.ImageConfig{
		Entrypoint: []string{"sh", "-c"}, Command: []string{"false"}, Env: []string{"A=image", "B=image"},
		User: "app", WorkingDir: "/new/dir", Volumes: []string{"/data"},
	}
	p.sync()
	assert.Equal(t, podv1.Phase_PHASE_FAILED, p.awaitEnd().Phase)

	assert.Equal(t, lines("1", "box", "box", "127.0.0.1\tlocalhost", "search a.example", "nameserver 127.0.0.53", "options ndots:5",
		"0::/", "4", "SigBlk:\t000000000000", "SigIgn:\t000000000000", "0022")+"unfinished", p.log("first"))
	assert.Equal(t, lines("ls: /mine: No such file or directory", "shared", "COMMAND", "sh", "ps"), p.log("second"))
	assert.Equal(t, lines("uid=1000(app) gid=1001(app) groups=50(staff),1001(app)", "/new/dir", "image pod /home/app box",
		"from the image", "ext2/ext3"), p.log("image"))
	assert.Equal(t, "exec /bin/garbage: exec format error\n", p.log("garbage"))
	assert.Empty(t, p.log("missing"))

	second, missing := p.awaitExit("second"), p.awaitExit("missing")
	assert.Equal(t, []any{int32(7), "Error", "all done"}, []any{second.ExitCode, second.Reason, second.Message})
	assert.Equal(t, []any{int32(128), "StartError"}, []any{missing.ExitCode, missing.Reason})
	assert.Contains(t, missing.Message, `"nonesuch": executable file not found in $PATH`)
	assert.Regexp(t, `^21\n(\d+\n){78}100\n$`, p.awaitExit("from-logs").Message)
	assert.Equal(t, "a\uFFFDb", p.awaitExit("binary-message").Message)
}

func TestSecurityContext(t *testing.T) {
	const status = `grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f 2 | xargs;`
	secure := func(security *podv1.Security) *podv1.Container { return &podv1.Container{Security: security} }
	p := newPod(t, never,
		shell("default", status+`wc -c < /proc/kcore; ls /sys/firmware; cat /proc/sys/net/core/somaxconn
			(echo 1 > /proc/sys/vm/drop_caches; echo 1 > /sys/fs/cgroup/pids.max; echo 1 > /sys/kernel/profiling) 2>&1 | grep -c Read-only
			mknod /disk b $(cat /sys/block/vd*/dev | head -1 | tr : ' '); head -c 1 /disk; unshare -U echo unshared
			mknod /tun c 10 200; : < /tun && echo tun`),
		shell("locked", status+`id -u; id -G; touch /new; unshare -U true; touch /work/file; stat -c %g /work/file`, withWork, secure(&podv1.Security{
			User: new(uint32(1000)), Group: new(uint32(3000)), SupplementalGroups: []uint32{4000}, StrictGroups: true, RunAsNonRoot: true,
			DropCapabilities: []string{"ALL"}, AddCapabilities: []string{"NET_ADMIN"}, NoNewPrivileges: true, ReadOnlyRoot: true, DefaultSeccomp: true,
		})),
		shell("seccomp", status, secure(&podv1.Security{DefaultSeccomp: true, DropCapabilities: []string{"chown"}})),
		shell("privileged", status+`echo 1 > /proc/sys/vm/drop_caches; mkdir /sys/fs/cgroup/mine; mount -t tmpfs x /tmp
			ip link add br0 type bridge && echo bridge; truncate -s 1M /file; losetup /dev/loop0 /file && echo loop`, privileged),
		shell("root", "true", secure(&podv1.Security{RunAsNonRoot: true})),
		shell("stranger", "true"),
	)
	p.configs["stranger"] = &guestv1.ImageConfig{User: "stranger"}
	p.spec.Volumes, p.spec.FsGroup = []*podv1.Volume{workVolume}, new(uint32(2000))
	p.spec.Sysctls = map[string]string{"net.core.somaxconn": "1234"}
	p.sync()

	assert.Equal(t, lines("00000000a80425fb 00000000a80425fb 0 0", "0", "1234", "3", "head: /disk: Operation not permitted", "unshared", "tun"), p.log("default"))
	assert.Equal(t, lines("0000000000000000 0000000000001000 1 2", "1000", "3000 2000 4000", "touch: /new: Read-only file system",
		"unshare: unshare(0x10000000): Operation not permitted", "2000"), p.log("locked"))
	assert.Equal(t, lines("00000000a80425fa 00000000a80425fa 0 2"), p.log("seccomp"))
	assert.Equal(t, lines("000001ffffffffff 000001ffffffffff 0 0", "bridge", "loop"), p.log("privileged"))
	assert.Equal(t, `container has runAsNonRoot and image will run as root (pod: "test_ns(u1)", container: root)`,
		p.awaitWaiting("root", "CreateContainerConfigError").GetWaiting().Message)
	assert.Contains(t, p.awaitWaiting("stranger", "CreateContainerError").GetWaiting().Message, `no user "stranger"`)
}

func TestLimitsAndUsage(t *testing.T) {
	p := newPod(t, never,
		shell("greedy", `tail /dev/zero; echo survived`, &podv1.Container{Limits: &podv1.Limits{MemoryBytes: 16 << 20}}),
		shell("main", idle, withWork, &podv1.Container{Limits: &podv1.Limits{MilliCpu: 500, MilliCpuRequest: 250, MemoryBytes: 64 << 20}}),
	)
	p.spec.Volumes = []*podv1.Volume{workVolume}
	p.sync()
	greedy := p.awaitExit("greedy")
	assert.Equal(t, []any{int32(137), "OOMKilled"}, []any{greedy.ExitCode, greedy.Reason})
	p.awaitRunning("main")
	assert.Equal(t, lines("50000 100000", "10", "67108864"), p.sh("main", `cd /sys/fs/cgroup; cat cpu.max cpu.weight memory.max
		dd if=/dev/zero of=/work/file bs=1M count=2; dd if=/dev/zero of=/file bs=1M count=1; dd if=/dev/zero of=/dev/shm/file bs=1M count=3`))

	usage, err := p.link.ReadUsage(p.ctx)
	require.NoError(t, err)
	require.Len(t, usage.Containers, 1)
	main := usage.Containers[0]
	assert.InDelta(t, 1<<20, main.WritableLayer.UsedBytes, 100<<10)
	assert.InDelta(t, 2<<20, usage.Volumes[0].Filesystem.UsedBytes, 100<<10)
	assert.Greater(t, main.Compute.WorkingSetBytes, uint64(3<<20))
	assert.Positive(t, main.Compute.CpuNanoseconds)
	assert.Greater(t, usage.Total.CpuNanoseconds, main.Compute.CpuNanoseconds, "the total includes the run that has ended")
	assert.EqualValues(t, 2, usage.Processes)
}

func TestAgentOutlivesAPodThatTakesEverything(t *testing.T) {
	p := newPod(t, never,
		shell("hog", `tail /dev/zero`),
		shell("bomb", `until [ -e /work/go ]; do sleep 0.2; done; f() { f & f & sleep 9999; }; f`, withWork),
		shell("bystander", idle, withWork),
	)
	p.spec.Volumes = []*podv1.Volume{workVolume}
	p.sync()
	assert.Equal(t, "OOMKilled", p.awaitExit("hog").Reason)
	p.awaitRunning("bystander")
	p.sh("bystander", "touch /work/go")
	for usage := new(podv1.Usage); usage.Processes < 200; {
		var err error
		usage, err = p.link.ReadUsage(p.ctx)
		require.NoError(t, err)
	}
	p.spec.Stop = &podv1.Stop{GracePeriod: seconds(0)}
	p.sync()
	assert.EqualValues(t, 137, statusOf(p.awaitEnd(), "bomb").GetTerminated().ExitCode)
}

func TestSharedPIDNamespace(t *testing.T) {
	p := newPod(t, never,
		shell("leaver", `sleep 7777 & true`, asInit),
		shell("listener", `trap 'echo signalled; exit 0' USR1; echo $$ > /work/pid; sleep 9999 & wait`, withWork),
		shell("main", `kill 1; until [ -s /work/pid ]; do sleep 0.1; done; cat /proc/1/comm; ps -o args | grep -c '^sleep 7777'
			ls /proc/1/root/; orphan=$(sleep 0.1 >/dev/null & echo $!); while [ -e /proc/$orphan ]; do sleep 0.1; done; kill -USR1 $(cat /work/pid)`,
			withWork, &podv1.Container{Security: &podv1.Security{AddCapabilities: []string{"SYS_PTRACE"}}}),
	)
	p.spec.Volumes, p.spec.ShareProcessNamespace = []*podv1.Volume{workVolume}, true
	p.sync()
	assert.Equal(t, lines("pause", "0", "pause"), p.log("main"))
	assert.Equal(t, "signalled\n", p.log("listener"))
}
