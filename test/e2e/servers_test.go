//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

func applyTestdata(e *harness.Env, name string) {
	manifests, err := os.ReadFile(filepath.Join("testdata", name))
	require.NoError(e.T, err)
	e.Apply(string(manifests))
}

func TestNginxServesItsConfigVolume(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	debianImage{
		Name: "nginx", Packages: []string{"nginx"}, Files: []string{"usr/sbin/nginx"},
		Extra: []images.File{{Path: "var/lib/nginx/"}, {Path: "var/log/nginx/error.log", Link: "/dev/stderr"}},
	}.push(e)
	applyTestdata(e, "nginx.yaml")
	e.Start(harness.Pod("client", harness.Idle))
	get := "wget -q -O - http://" + e.WaitReady("nginx").Status.PodIP

	assert.Equal(t, "first page", e.Exec("client", get))
	e.WaitLog("nginx", `"GET / HTTP/1.1" 200`)
	assert.Contains(t, e.Exec("nginx", "ps -o user,args"), "nobody   nginx: worker process")

	// The readiness probe asks for a file of the volume.
	e.Kubectl("patch", "configmap", "site", "--patch", `{"data": {"index.html": "second page", "ready": null}}`)
	pod := e.WaitPod("nginx", "to become unready", func(pod *corev1.Pod) bool { return !pod.Status.ContainerStatuses[0].Ready })
	assert.Equal(t, "second page", e.Exec("client", get))
	assert.Zero(t, pod.Status.ContainerStatuses[0].RestartCount)
}

func TestRedisKeepsItsDataAcrossARestart(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	debianImage{
		Name: "redis", Packages: []string{"redis-server", "redis-tools"}, Files: []string{"usr/bin/redis-server", "usr/bin/redis-cli"},
	}.push(e)
	applyTestdata(e, "redis.yaml")
	e.WaitReady("redis")

	assert.Equal(t, "maxmemory\n33554432", e.Exec("redis", "redis-cli config get maxmemory"))
	assert.Contains(t, e.Exec("redis", "env -u REDISCLI_AUTH redis-cli ping || true"), "NOAUTH")
	assert.Equal(t, "OK", e.Exec("redis", "redis-cli set greeting hello"))

	// A changed password fails the liveness probe. Redis saves its data when it is told to stop.
	e.Exec("redis", "redis-cli config set requirepass forgotten")
	pod := e.WaitPod("redis", "to be ready after a restart", func(pod *corev1.Pod) bool {
		return pod.Status.ContainerStatuses[0].RestartCount == 1 && pod.Status.ContainerStatuses[0].Ready
	})
	assert.Equal(t, "Completed", pod.Status.ContainerStatuses[0].LastTerminationState.Terminated.Reason)
	assert.Equal(t, "hello", e.Exec("redis", "redis-cli get greeting"))
	assert.Contains(t, e.Kubectl("logs", "redis", "--previous"), "DB saved on disk")
}

func TestDockerBuildsAndRunsInAPrivilegedPod(t *testing.T) {
	t.Parallel()
	e := harness.Plain(t)
	debianImage{
		Name: "docker", Packages: []string{"docker.io", "docker-cli", "containerd", "runc", "iptables", "netbase"},
		Files: []string{
			"usr/*bin/docker", "usr/*bin/dockerd", "usr/*bin/docker-proxy", "usr/bin/containerd", "usr/bin/containerd-shim-runc-v2", "usr/sbin/runc",
			"usr/sbin/xtables-nft-multi", "usr/lib/*/xtables/*.so", "etc/protocols",
		},
		Extra: []images.File{
			{Path: "usr/sbin/iptables", Link: "xtables-nft-multi"}, {Path: "usr/sbin/ip6tables", Link: "xtables-nft-multi"},
			{Path: "run/"}, {Path: "var/run", Link: "/run"},
		},
	}.push(e)
	applyTestdata(e, "docker.yaml")
	neighbour := e.Start(harness.Pod("neighbour", "echo from outside > /tmp/index.html; httpd -p 8080 -h /tmp; "+harness.Idle))
	docker := e.WaitReady("docker")

	assert.Equal(t, "overlay2", e.Exec("docker", "docker info --format '{{.Driver}}'"))
	e.Exec("docker", "tar -c -C / bin | docker import - base && docker build --tag site - < /build/Dockerfile")
	e.Exec("docker", "docker run --detach --name site --memory 32m --publish 8080:80 site")
	assert.Equal(t, "built", e.WaitExec("neighbour", "timeout 20 wget -q -O - http://"+docker.Status.PodIP+":8080"))
	assert.Equal(t, "built\nfrom outside", e.Exec("docker",
		"docker run --rm --link site base sh -c 'wget -q -O - http://site && wget -q -O - http://"+neighbour.Status.PodIP+":8080'"))
}
