//go:build e2e

package e2e

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/devcluster"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

// An ownImage is one that no host has yet, in a registry of its own.
type ownImage struct {
	reference string
	// withdraw ends the registry.
	withdraw func()

	mu      sync.Mutex
	pullers map[string]bool
}

func serveOwnImage(e *harness.Env) *ownImage {
	pushBusyboxWith(e, e.Namespace+":1", imagetest.File("namespace", e.Namespace))
	image := &ownImage{pullers: map[string]bool{}}
	backend := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: e.PushAddress()})
	server := &httptest.Server{Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		address, _, _ := strings.Cut(request.RemoteAddr, ":")
		image.mu.Lock()
		image.pullers[address] = true
		image.mu.Unlock()
		backend.ServeHTTP(w, request)
	})}}
	pair := filepath.Join(filepath.Dir(e.Dir.CAFile()), "registry")
	certificate, err := tls.LoadX509KeyPair(pair+".crt", pair+".key")
	require.NoError(e.T, err)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{certificate}}
	require.NoError(e.T, e.InNetwork(e.T.Context(), devcluster.ControlPlane, func() (err error) {
		server.Listener, err = net.Listen("tcp4", ":0")
		return err
	}))
	server.StartTLS()
	e.T.Cleanup(server.Close)
	image.reference = fmt.Sprintf("%s:%d/%s:1", devcluster.Registry, server.Listener.Addr().(*net.TCPAddr).Port, e.Namespace)
	image.withdraw = server.Close
	return image
}

func (i *ownImage) pullerCount() int {
	i.mu.Lock()
	defer i.mu.Unlock()
	return len(i.pullers)
}

func TestAScaleOutPullsOnceAndSharesOneTemplate(t *testing.T) {
	e := harness.Plain(t)
	hosts, image := e.Hosts(harness.DefaultPool, 2), serveOwnImage(e)
	var pods []*corev1.Pod
	for _, host := range hosts {
		pod := keeperPod(host, host)
		pod.Spec.Containers[0].Image = image.reference
		// A size that no other test has.
		pod.Spec.Containers[0].Resources.Limits[corev1.ResourceMemory] = resource.MustParse("600Mi")
		pods = append(pods, pod)
	}
	e.Create(pods...)

	templates := map[string]int{}
	for _, host := range hosts {
		pod := e.WaitReady(host)
		assert.Equal(t, e.Namespace, e.Exec(host, "cat /namespace"))
		templates[e.On(host, "readlink", "/proc/"+e.VMProcess(pod)+"/fd/0")]++
	}
	assert.Equal(t, 1, image.pullerCount())
	assert.Len(t, templates, 1, "a template's path has its digest")
}

func setControllerArgs(ctx context.Context, e *harness.Env, args ...string) {
	var pools errgroup.Group
	for _, pool := range []string{harness.DefaultPool, harness.SecondPool} {
		pools.Go(func() error { return e.SetControllerArgs(ctx, pool, args...) })
	}
	require.NoError(e.T, pools.Wait())
}

// The second pool has the same key, and nothing of the snapshot: not even its image.
func TestASnapshotInTheRegistryRestoresInAnotherPool(t *testing.T) {
	e := harness.Plain(t)
	t.Cleanup(func() { setControllerArgs(context.Background(), e) })
	setControllerArgs(t.Context(), e, append(e.SnapshotRegistryArgs(), "--snapshot-namespace-quota=20Mi")...)
	deleteSnapshotsAfter(e)
	image := serveOwnImage(e)
	source := keeperPod("source", e.Hosts(harness.DefaultPool, 1)[0])
	source.Spec.Containers[0].Image = image.reference
	k := startKeeper(e, source)
	image.withdraw()
	createSnapshot(e, "exported", "podName: source, retainArtifact: true")
	artifact := awaitSnapshotCondition(e, "exported", v1alpha1.SnapshotPushed).Artifact

	e.Exec("source", "dd if=/dev/urandom of=/dev/shm/large bs=1M count=20")
	createSnapshot(e, "excess", "podName: source")
	refused := awaitSnapshot(e, "excess", "to pass the namespace's cap", func(status v1alpha1.VMSnapshotStatus) bool {
		ready := meta.FindStatusCondition(status.Conditions, v1alpha1.SnapshotReady)
		return ready != nil && ready.Reason == "QuotaExceeded"
	})
	assert.Contains(t, meta.FindStatusCondition(refused.Conditions, v1alpha1.SnapshotReady).Message, "20Mi")
	k.assertKeptBy("source")
	e.Kubectl("delete", "vmsnapshots,pods", "--all")

	imported := fmt.Sprintf("artifact: %q, pool: %s", artifact, harness.SecondPool)
	createSnapshot(e, "imported", imported)
	awaitSnapshotCondition(e, "imported", v1alpha1.SnapshotReady)
	e.Start(harness.OnPool(forkOf(source, "restored", "imported", e.Hosts(harness.SecondPool, 1)[0]), harness.SecondPool))
	k.assertKeptBy("restored")
}
