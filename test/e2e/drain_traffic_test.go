//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"net"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	// shortPause sleeps without starting a process, which is slow under emulation.
	shortPause = `mkfifo /tmp/never; pause() { read -t $1 <>/tmp/never; }; `

	// diskWriter logs each record's number once it is flushed, and at the end reads them all from the disk.
	diskWriter = shortPause + `filler=$(head -c 6000 /dev/urandom | base64 | tr -d '\n'); i=0
		until [ -e /tmp/stop ]; do i=$((i+1)); echo $i $filler >>/data/records && sync /data/records && echo $i; pause 0.2; done
		sync; echo 3 >/proc/sys/vm/drop_caches
		for n in $(seq $i); do echo $n $filler; done | cmp - /data/records; echo "verdict $?"; ` + harness.Idle

	// serviceClient counts into each of its connections, whose other end echoes.
	serviceConnections = 6
	serviceClient      = shortPause + `until [ -e /tmp/start ]; do pause 0.2; done
		count() { i=0; until [ -e /tmp/stop ]; do i=$((i+1)); echo $i; pause 0.1; done; echo $i >/tmp/sent$1; }
		for c in $(seq $CONNECTIONS); do count $c | nc $(cat /tmp/start) 8080 >/tmp/got$c & done
		for c in $(seq $CONNECTIONS); do until [ -s /tmp/got$c ]; do pause 0.2; done; done; echo connected
		wait
		for c in $(seq $CONNECTIONS); do seq $(cat /tmp/sent$c) | cmp - /tmp/got$c && echo intact; done; echo verdict; ` + harness.Idle

	fillRedis = `head -c 1000000 /dev/urandom | redis-cli -x set pattern
		redis-cli eval "local v = redis.call('get', 'pattern') for i = 1, 300 do redis.call('set', i, v) end" 0`
	countIntactValues = `redis-cli eval "local v, n = redis.call('get', 'pattern'), 0
		for i = 1, 300 do if redis.call('get', i) == v then n = n + 1 end end return n" 0`
)

func startingOn(host string, pod *corev1.Pod) *corev1.Pod {
	pod.Annotations = map[string]string{api.AnnotationHostSelector: corev1.LabelHostname + "=" + host}
	return pod
}

// incrementUntil raises a counter over one connection, and fails at the first answer that is not the next number.
func incrementUntil(conn net.Conn, stop <-chan struct{}, acknowledged *atomic.Int64) error {
	answers := bufio.NewReader(conn)
	for {
		select {
		case <-stop:
			return nil
		case <-time.After(20 * time.Millisecond):
		}
		_ = conn.SetDeadline(time.Now().Add(harness.Patience))
		if _, err := fmt.Fprint(conn, "INCR counter\r\n"); err != nil {
			return err
		}
		answer, err := answers.ReadString('\n')
		if err != nil {
			return err
		}
		if want := fmt.Sprintf(":%d\r\n", acknowledged.Add(1)); answer != want {
			return fmt.Errorf("the answer was %q, and not %q", answer, want)
		}
	}
}

func TestDrainLosesNoConnectionAndNoWrite(t *testing.T) {
	e := harness.Plain(t)
	hosts := e.Hosts(harness.DefaultPool, 2)
	drained := scaleIn{Env: e, host: hosts[1]}

	redis := harness.Pod("redis", `exec redis-server --save '' --protected-mode no --busy-reply-threshold 600000`)
	redis.Spec.Containers[0].Image = debianImage{
		Name: "redis", Packages: []string{"redis-server", "redis-tools"}, Files: []string{"usr/bin/redis-server", "usr/bin/redis-cli"},
	}.push(e)
	redis.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("384Mi")}
	writer := withSpec(t, harness.Pod("writer", diskWriter), `volumes: [{name: data, emptyDir: {}}]`)
	writer.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
	writer.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Privileged: new(true)}
	client := harness.Pod("client", serviceClient)
	client.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "CONNECTIONS", Value: strconv.Itoa(serviceConnections)}}
	backend := func(name string) *corev1.Pod {
		pod := harness.Pod(name, `nc -ll -p 8080 -e cat & until netstat -ltn | grep -q :8080; do sleep 0.1; done; echo listening; `+harness.Idle)
		pod.Labels = map[string]string{"app": "echo"}
		return pod
	}
	movers := []*corev1.Pod{redis, writer, client, backend("moving-backend")}
	for _, pod := range movers {
		startingOn(drained.host, pod)
	}
	e.Create(append(movers, startingOn(hosts[0], backend("staying-backend")))...)
	e.Apply(`{apiVersion: v1, kind: Service, metadata: {name: echo}, spec: {selector: {app: echo}, ports: [{port: 8080}]}}`)
	for i, pod := range movers {
		movers[i] = e.WaitReady(pod.Name)
	}
	e.Kubectl("annotate", "pods", "--all", api.AnnotationHostSelector+"-")

	e.WaitLog("redis", "Ready to accept connections")
	e.Exec("redis", fillRedis)
	conn, err := e.Dial(t.Context(), devcluster.RealNode, "tcp", movers[0].Status.PodIP+":6379")
	require.NoError(t, err)
	defer conn.Close()
	var acknowledged atomic.Int64
	stop, written := make(chan struct{}), make(chan error, 1)
	go func() { written <- incrementUntil(conn, stop, &acknowledged) }()

	e.WaitLog("moving-backend", "listening")
	e.WaitLog("staying-backend", "listening")
	service := e.Kubectl("get", "service", "echo", "--output=jsonpath={.spec.clusterIP}")
	e.WaitExec("client", `[ "$(echo up | timeout 10 nc `+service+` 8080)" = up ]`)
	e.Exec("client", "echo "+service+" >/tmp/address; mv /tmp/address /tmp/start")
	e.WaitLog("client", "connected")

	began := time.Now()
	t.Cleanup(func() { drained.setSpec(drained.host, "drain", false) })
	drained.setSpec(drained.host, "drain", true)
	drained.awaitState(drained.host, "Ready,Drained")
	t.Logf("the drain took %s", time.Since(began).Round(time.Second))
	atTheEnd := acknowledged.Load()
	for _, before := range movers {
		after := e.GetPod(before.Name)
		assert.NotEqual(t, drained.host, harness.HostOf(after))
		assert.Equal(t, []any{before.UID, before.Status.PodIP, before.Status.ContainerStatuses[0].State},
			[]any{after.UID, after.Status.PodIP, after.Status.ContainerStatuses[0].State}, before.Name)
	}

	e.Exec("client", "touch /tmp/stop")
	e.Exec("writer", "touch /tmp/stop")
	assert.Equal(t, "connected\n"+strings.Repeat("intact\n", serviceConnections)+"verdict", strings.TrimSpace(e.WaitLog("client", "verdict")))
	records := strings.Split(strings.TrimSpace(e.WaitLog("writer", "verdict")), "\n")
	assert.Equal(t, "verdict 0", records[len(records)-1])
	for i, record := range records[:len(records)-1] {
		require.Equal(t, strconv.Itoa(i+1), record, "the writer's log")
	}

	e.Eventually("a write after the drain", func() error {
		if acknowledged.Load() <= atTheEnd+1 && len(written) == 0 {
			return fmt.Errorf("the counter is still at %d", acknowledged.Load())
		}
		return nil
	})
	close(stop)
	require.NoError(t, <-written)
	assert.Equal(t, fmt.Sprint(acknowledged.Load()), e.Exec("redis", "redis-cli get counter"))
	assert.Equal(t, "300", e.Exec("redis", countIntactValues))
}
