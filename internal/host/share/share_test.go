package share

import (
	"context"
	"errors"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/image"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/snapshot"
	"github.com/vmpool/vmpool/snapshot/peer"
)

// pool joins hosts without a network. A host that it lacks is dead.
type pool struct {
	t         *testing.T
	hosts     map[string]*Sharer
	image     *podv1.Image
	downloads atomic.Int32
}

func newPool(t *testing.T, hosts ...string) *pool {
	p := &pool{t: t, hosts: map[string]*Sharer{}}
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodGet && strings.Contains(request.URL.Path, "/manifests/") {
			p.downloads.Add(1)
		}
		images.ServeHTTP(w, request)
	}))
	t.Cleanup(server.Close)
	p.image = &podv1.Image{Reference: server.Listener.Addr().String() + "/app:1"}
	target, err := name.ParseReference(p.image.Reference)
	require.NoError(t, err)
	require.NoError(t, remote.Push(target, imagetest.Image(t, v1.Config{}, imagetest.Tar(t, imagetest.File("text", "hello")))))

	for _, host := range hosts {
		store, err := snapshot.Open(t.TempDir(), snapshot.Options{})
		require.NoError(t, err)
		logger := slog.New(slog.DiscardHandler)
		images, err := image.Open(image.Config{Dir: t.TempDir(), Snapshots: store, Logger: logger})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, errors.Join(images.Close(), store.Close())) })
		p.hosts[host] = New(Config{Store: store, Images: images, Peers: p, Logger: logger})
	}
	return p
}

func (p *pool) Open(ctx context.Context, source *snapshotv1.Source) (*peer.Transfer, error) {
	host := p.hosts[source.GetPeers()[0].GetHost()]
	if host == nil {
		return nil, errors.New("no route to host")
	}
	lease := host.config.Store.Begin()
	p.t.Cleanup(lease.Close)
	manifest, err := host.Resolve(ctx, lease, source.GetSubject())
	return &peer.Transfer{Manifest: manifest, Remotes: []snapshot.Remote{host.config.Store.AsRemote()}}, err
}

func sources(subject *snapshotv1.Subject, peers ...string) []*snapshotv1.Source {
	source := &snapshotv1.Source{Subject: subject}
	for _, host := range peers {
		source.Peers = append(source.Peers, &snapshotv1.PeerAddress{Host: host})
	}
	return []*snapshotv1.Source{source}
}

func (p *pool) pull(host string, peers ...string) {
	var shared []*snapshotv1.Source
	if len(peers) > 0 {
		shared = sources(&snapshotv1.Subject{Kind: &snapshotv1.Subject_Image{Image: p.image.Reference}}, peers...)
	}
	_, err := p.hosts[host].Pull(p.t.Context(), "pod", p.image, shared)
	assert.NoError(p.t, err)
}

func (p *pool) requests(host, kind, result string) float64 {
	return testutil.ToFloat64(p.hosts[host].requests.WithLabelValues(kind, result))
}

var template = &snapshotv1.Subject{Kind: &snapshotv1.Subject_Template{Template: &snapshotv1.TemplateShape{Vcpus: 1, MemoryBytes: 1 << 28}}}

func TestHostsThatStartTogetherPullOnce(t *testing.T) {
	p := newPool(t, "a", "b", "c")
	var pods sync.WaitGroup
	pods.Go(func() { p.pull("b", "a") })
	pods.Go(func() { p.pull("c", "dead", "a") })
	p.pull("a")
	pods.Wait()
	assert.EqualValues(t, 1, p.downloads.Load())
	assert.EqualValues(t, 1, p.requests("c", "image", "fetched"))
}

func TestADeadPeerIsPassedOverAfterOneFailure(t *testing.T) {
	p := newPool(t, "a")
	p.pull("a", "dead")
	_, err := p.hosts["a"].Template(sources(template, "dead"))(t.Context(), nil)
	require.ErrorIs(t, err, errShunned)
	assert.EqualValues(t, 1, p.requests("a", "image", "failed"))
}

func TestATemplateComesFromAPeer(t *testing.T) {
	p := newPool(t, "a", "b", "broken")
	p.hosts["broken"].config.ExportTemplate = func(context.Context, *snapshot.Lease, *snapshotv1.TemplateShape) (snapshot.Digest, error) {
		return snapshot.Digest{}, errors.New("it does not boot")
	}
	p.hosts["a"].config.ExportTemplate = func(ctx context.Context, lease *snapshot.Lease, _ *snapshotv1.TemplateShape) (snapshot.Digest, error) {
		file, err := lease.PutBytes(ctx, "memory", []byte("booted"))
		require.NoError(t, err)
		return lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_TEMPLATE, Files: []*snapshotv1.File{file}})
	}
	b := p.hosts["b"]
	assert.Nil(t, b.Template(nil))
	lease := b.config.Store.Begin()
	defer lease.Close()
	manifest, err := b.Template(sources(template, "broken", "a"))(t.Context(), lease)
	require.NoError(t, err)
	assert.NoError(t, b.config.Store.Verify(t.Context(), manifest))
	assert.False(t, b.isShunned("broken"))
}

// Each host's template is not ready until its own fetch has ended, as in the launcher.
func TestTwoHostsNeverWaitForEachOther(t *testing.T) {
	p := newPool(t, "a", "b")
	ended := map[string]chan struct{}{"a": make(chan struct{}), "b": make(chan struct{})}
	waiting := make(chan struct{}, 2)
	for name, host := range p.hosts {
		host.config.ExportTemplate = func(ctx context.Context, _ *snapshot.Lease, _ *snapshotv1.TemplateShape) (snapshot.Digest, error) {
			waiting <- struct{}{}
			select {
			case <-ended[name]:
			case <-ctx.Done():
			}
			return snapshot.Digest{}, errors.New("there is none")
		}
	}
	var pods sync.WaitGroup
	fetch := func(host, from string) {
		defer close(ended[host])
		_, err := p.hosts[host].Template(sources(template, from))(t.Context(), nil)
		assert.ErrorIs(t, err, peer.ErrNotFound)
	}
	pods.Go(func() { fetch("a", "b") })
	<-waiting
	fetch("b", "a")
	pods.Wait()
}
