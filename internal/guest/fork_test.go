//go:build integration

package guest_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

const forkAddress = "10.208.0.77"

// describe gives a pod the parts that tell a fork from its original.
func describe(spec *podv1.Pod, name, address string) {
	spec.Uid, spec.Name = "uid-"+name, name
	spec.Network.Address, spec.Network.Hostname, spec.Network.HostsFile = address, name, address+" "+name+"\n"
	spec.Network.Resolver = &podv1.Resolver{Searches: []string{name + ".example"}}
	spec.Volumes = []*podv1.Volume{
		filesVolume("access-"+name, "token", "token of "+name, "dir/only-"+name, name), emptyDir("work-"+name, &podv1.EmptyDir{}),
	}
	for _, c := range spec.Containers {
		c.Env = []*podv1.EnvVar{{Name: "POD", Value: []byte(name)}}
		c.Mounts = []*podv1.Mount{
			{Volume: "access-" + name, Path: "/access"}, {Volume: "access-" + name, Path: "/token", SubPath: "token"},
			{Volume: "access-" + name, Path: "/dir", SubPath: "dir"}, {Volume: "work-" + name, Path: "/work"},
		}
	}
}

func TestFork(t *testing.T) {
	const identity = `hostname; cat /etc/hostname /etc/hosts /etc/resolv.conf /access/token /token /dir/*; echo $POD $HOSTNAME
		ip -o -4 address show eth0 | grep -o '10[.0-9]*/32'; ip route | grep -c default`
	identityOf := func(name, address string) string {
		return lines(name, name, address+" "+name, "search "+name+".example", "token of "+name, "token of "+name, name, name+" "+name, address+"/32", "1")
	}
	p := newPod(t, always,
		shell("main", `echo $POD started; httpd -p 8080 -h /data; httpd -p `+qemutest.Address+`:8081
			unshare -u sleep 9999 & echo $! >/work/inherits
			unshare -u sh -c 'hostname nested; touch /work/named; exec sleep 9999' & echo $! >/work/differs
			trap 'exit 0' USR1; sleep 9999 & wait`, privileged, &podv1.Container{ReadinessProbe: &podv1.Probe{
			Period: seconds(1), Timeout: seconds(60), FailureThreshold: 1,
			Action: &podv1.Action{Kind: &podv1.Action_Http{Http: &podv1.Action_HTTP{Port: 8080, Path: "/seed"}}},
		}}),
		shell("debug", `touch /work/debugging; `+idle, asEphemeral),
	)
	describe(p.spec, "box", qemutest.Address)
	p.sync()
	p.awaitRunning("debug")
	p.awaitContainer("main", "ready", (*podv1.ContainerStatus).GetReady)
	assert.Equal(t, identityOf("box", qemutest.Address), p.sh("main", identity))
	p.sh("main", `
		for host in `+qemutest.Address+` 127.0.0.1; do { sleep 9999 | { nc $host 8080; touch /work/lost-$host; }; } >/dev/null 2>&1 & done
		until [ -e /work/named -a -e /work/debugging -a $(netstat -tn | grep -c ':8080 *ESTABLISHED') -ge 2 ]; do sleep 0.1; done`)
	flood := p.open(execTarget("main", true, false, "sh", "-c", `trap '' PIPE; cat; cat /dev/zero; touch /work/orphan-ended`))
	p.say(flood, "streaming")
	require.NoError(t, flood.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_CloseStdin{CloseStdin: true}}))
	assert.Equal(t, "streaming", p.hear(flood))
	counter := p.open(execTarget("main", true, false, "sh", "-c", `echo counting; head -c 20000 | wc -c`))
	p.hear(counter)

	// The port takes bytes even while the VM is paused, so the snapshot has some in each direction.
	saved := p.save(func() { p.say(counter, strings.Repeat("x", 20000)) })
	assert.Equal(t, "20000\n", p.collect(counter).stdout)
	for received := 0; received < 1<<20; {
		zeros := p.hear(flood)
		require.NotEmpty(t, zeros)
		require.Empty(t, strings.Trim(zeros, "\x00"))
		received += len(zeros)
	}
	assert.Equal(t, identityOf("box", qemutest.Address), p.sh("main", identity))
	require.NoError(t, p.vm.Kill())

	fork := p.restore(saved)
	fork.spec.Containers = fork.spec.Containers[:1]
	describe(fork.spec, "copy", forkAddress)
	token := fork.spec.Volumes[0].GetFiles()
	token.KeepCurrent = true
	require.ErrorContains(t, fork.link.Thaw(fork.ctx, fork.thawing(time.Now())), `volume "access-copy" has no content`)
	token.KeepCurrent = false
	began := time.Now()
	require.NoError(t, fork.link.Thaw(fork.ctx, fork.thawing(time.Now())))
	t.Logf("the fork's thaw took %s", time.Since(began))
	fork.watch(fork.link)

	assert.Equal(t, identityOf("copy", forkAddress), fork.sh("main", identity))
	assert.Equal(t, lines("copy", "nested", "from the image", "0", "0"), fork.sh("main", `
		for pid in $(cat /work/inherits /work/differs); do nsenter -u -t $pid hostname; done
		wget -qO- http://`+forkAddress+`:8080/seed
		until [ -e /work/lost-`+qemutest.Address+` -a -e /work/orphan-ended ]; do sleep 0.1; done; [ ! -e /work/lost-127.0.0.1 ]
		grep -rs 'of box' /access /dir /token | wc -l
		while [ -d /sys/fs/cgroup/debug-* ]; do sleep 0.1; done; ls /sys/fs/cgroup | grep debug | wc -l`))
	fork.awaitEvent("StaleListener", ": 8081/TCP")
	fork.mu.Lock()
	assert.False(t, slices.ContainsFunc(fork.events, func(e *podv1.Event) bool { return e.Reason != "StaleListener" }), fork.events)
	assert.Len(t, fork.status.Containers, 1)
	fork.mu.Unlock()

	fork.sh("main", `mv /data/seed /data/hidden`)
	fork.awaitEvent("Unhealthy", "statuscode: 404")
	_, _ = collect(fork.open(execTarget("main", false, false, "kill", "-USR1", "1"))) // dies with its container
	assert.True(t, strings.HasPrefix(fork.logUntil("main", 1, "started"), "copy started"))
	assert.Equal(t, identityOf("copy", forkAddress)+"/work/named\n", fork.sh("main", identity+"; ls /work/named"))
}

func TestIdlePodIsSmallAndItsForksDiffer(t *testing.T) {
	p := newPod(t, always, shell("main", idle))
	describe(p.spec, "box", qemutest.Address)
	p.sync()
	p.awaitRunning("main")
	saved := p.save(func() {})
	size, err := qemutest.Store(t).StoredBytes(saved.Manifest)
	require.NoError(t, err)
	t.Logf("the snapshot has %d bytes of its own", size)
	assert.Less(t, size, int64(5e6))

	random := map[string]bool{}
	for _, name := range []string{"box", "one", "two"} {
		fork := p.restore(saved)
		describe(fork.spec, name, qemutest.Address)
		began := time.Now()
		require.NoError(t, fork.link.Thaw(fork.ctx, fork.thawing(time.Now())))
		t.Logf("%s thawed in %s", name, time.Since(began))
		random[fork.sh("main", `cat /proc/sys/kernel/random/uuid`)] = true
		require.NoError(t, fork.vm.Kill())
	}
	assert.Len(t, random, 3)
}
