//go:build e2e

package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// deadRegistry refuses connections, so only its mirror can serve it.
const deadRegistry = devcluster.Registry + ":1"

func TestImages(t *testing.T) {
	t.Parallel()
	e := harness.Private(t, "--hosts=1", "--controllers=1",
		"--hostd-arg=--registry-mirror="+deadRegistry+"=https://"+devcluster.Registry+"/mirror",
		"--hostd-arg=--image-max-size=32Mi", "--hostd-arg=--image-cache-size=40Mi", "--hostd-arg=--image-min-age=1ms",
	)
	t.Run("pull secrets", func(t *testing.T) { testPullSecrets(e.For(t)) })
	t.Run("mirror and zstd", func(t *testing.T) { testMirror(e.For(t)) })
	t.Run("refused layers", func(t *testing.T) { testRefusedLayers(e.For(t)) })
	t.Run("garbage collection", func(t *testing.T) { testImageCollection(e.For(t)) })
}

// pushBusyboxWith stores busybox with one more layer, both compressed with zstd.
func pushBusyboxWith(e *harness.Env, path string, entries ...imagetest.Entry) string {
	busybox, err := images.Busybox(e.T.Context())
	require.NoError(e.T, err)
	base, err := io.ReadAll(mutate.Extract(busybox))
	require.NoError(e.T, err)
	reference := devcluster.Registry + "/" + path
	image := imagetest.Image(e.T, v1.Config{}, imagetest.Zstd(e.T, base), imagetest.Zstd(e.T, imagetest.Tar(e.T, entries...)))
	require.NoError(e.T, e.Push(e.T.Context(), reference, image))
	return reference
}

func podWithImage(name, image, script string, pullSecrets ...string) *corev1.Pod {
	pod := harness.Pod(name, script)
	pod.Spec.Containers[0].Image = image
	for _, secret := range pullSecrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: secret})
	}
	return pod
}

// waitPullFailure returns once the pod says that its image is being retried for a given cause.
func waitPullFailure(e *harness.Env, name, cause string) {
	e.WaitPod(name, "to fail its pull with "+cause, func(pod *corev1.Pod) bool {
		require.Equal(e.T, corev1.PodPending, pod.Status.Phase)
		if len(pod.Status.ContainerStatuses) == 0 {
			return false
		}
		waiting := pod.Status.ContainerStatuses[0].State.Waiting
		return waiting != nil && (waiting.Reason == "ErrImagePull" || waiting.Reason == "ImagePullBackOff") && strings.Contains(waiting.Message, cause)
	})
}

// privateRegistryPort is fixed, as conformance cases name it.
const privateRegistryPort = ":5443"

// servePrivateRegistry serves the cluster's images on another port, under the cluster's private CA,
// to any user whose password is "sesame". It counts the requests for blobs.
func servePrivateRegistry(e *harness.Env) (host string, blobRequests *atomic.Int64) {
	blobRequests = new(atomic.Int64)
	backend := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: e.PushAddress()})
	server := &httptest.Server{Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if _, password, _ := request.BasicAuth(); password != "sesame" {
			w.Header().Set("WWW-Authenticate", `Basic realm="private"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		if strings.Contains(request.URL.Path, "/blobs/") {
			blobRequests.Add(1)
		}
		backend.ServeHTTP(w, request)
	})}}
	pair := filepath.Join(filepath.Dir(e.Dir.CAFile()), "registry")
	certificate, err := tls.LoadX509KeyPair(pair+".crt", pair+".key")
	require.NoError(e.T, err)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
	require.NoError(e.T, e.InNetwork(e.T.Context(), devcluster.ControlPlane, func() (err error) {
		server.Listener, err = net.Listen("tcp4", privateRegistryPort)
		return err
	}))
	server.StartTLS()
	e.T.Cleanup(server.Close)
	return devcluster.Registry + privateRegistryPort, blobRequests
}

func testPullSecrets(e *harness.Env) {
	pushBusyboxWith(e, "private:1", imagetest.File("text", "classified"))
	host, blobRequests := servePrivateRegistry(e)
	image := host + "/private:1"
	createSecret := func(user, password string) {
		e.Kubectl("create", "secret", "docker-registry", user, "--docker-server="+host, "--docker-username="+user, "--docker-password="+password)
	}
	createSecret("ann", "sesame")
	createSecret("eve", "guess")

	e.Create(podWithImage("ann", image, "cat /text", "eve", "ann"))
	e.WaitPhase("ann", corev1.PodSucceeded)
	assert.Equal(e.T, "classified", e.Kubectl("logs", "ann"))
	downloaded := blobRequests.Load()

	// The image is cached now. Bob's Secret does not exist yet.
	e.Create(podWithImage("nobody", image, "true"), podWithImage("eve", image, "true", "eve"), podWithImage("bob", image, "true", "bob"))
	for _, name := range []string{"nobody", "eve", "bob"} {
		waitPullFailure(e, name, "401")
	}
	createSecret("bob", "sesame")
	e.WaitPhase("bob", corev1.PodSucceeded)
	assert.Equal(e.T, downloaded, blobRequests.Load())
	e.Kubectl("delete", "pods", "--all")
}

func testMirror(e *harness.Env) {
	pushBusyboxWith(e, "mirror/app:1", imagetest.File("text", "mirrored"))
	e.Create(podWithImage("mirrored", deadRegistry+"/app:1", "cat /text"))
	pod := e.WaitPhase("mirrored", corev1.PodSucceeded)
	assert.Equal(e.T, "mirrored", e.Kubectl("logs", "mirrored"))
	assert.Contains(e.T, pod.Status.ContainerStatuses[0].ImageID, deadRegistry+"/app@sha256:")
}

func testRefusedLayers(e *harness.Env) {
	e.Create(
		podWithImage("escape", pushBusyboxWith(e, "escape:1", imagetest.File("../escaped", "")), "true"),
		podWithImage("bomb", pushBusyboxWith(e, "bomb:1", imagetest.File("zeros", string(make([]byte, 40*mebibyte)))), "true"),
	)
	waitPullFailure(e, "escape", `entry "../escaped": path escapes the image's root`)
	waitPullFailure(e, "bomb", "inflates past the limit of 33554432 bytes")
	e.Kubectl("delete", "pods", "--all")
}

// The cache has room for one of these images, but not for two.
func testImageCollection(e *harness.Env) {
	pods := map[string]*corev1.Pod{}
	for _, name := range []string{"kept", "dropped"} {
		image := pushBusyboxWith(e, name+":1", imagetest.File(name, string(make([]byte, 24*mebibyte))))
		pods[name] = e.Start(podWithImage(name, image, harness.Idle))
	}
	host := harness.HostOf(pods["kept"])
	waitForDisks := func(want float64) {
		e.Eventually(fmt.Sprint(want, " image disks"), func() error {
			if disks := e.HostMetric(host, "vmpool_image_cache_disks", nil); disks != want {
				return fmt.Errorf("there are %.0f", disks)
			}
			return nil
		})
	}
	// Pins hold both, also when hostd has forgotten all that was not on disk.
	e.Devcluster("host", "restart", host)
	waitForDisks(2)
	e.Kubectl("delete", "pod", "dropped")
	waitForDisks(1)
	assert.Len(e.T, strings.Fields(e.On(host, "ls", "/var/lib/vmpool/images/disks")), 1)
	assert.Equal(e.T, fmt.Sprint(24*mebibyte), e.WaitExec("kept", "cat /kept | wc -c"))

	again := podWithImage("again", pods["dropped"].Spec.Containers[0].Image, "true")
	again.Spec.Containers[0].ImagePullPolicy = corev1.PullNever
	e.Create(again)
	e.Kubectl("wait", "pod/again", "--for=jsonpath={.status.containerStatuses[0].state.waiting.reason}=ErrImageNeverPull", "--timeout="+harness.Patience.String())
}
