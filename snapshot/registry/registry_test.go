package registry

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot"
)

// overhead covers the manifests, indexes and configuration of these tests' artifacts.
const overhead = 8 << 10

func TestRoundTripShowsNothingToTheRegistry(t *testing.T) {
	registry, from, to := newFakeRegistry(t), newStore(t), newStore(t)
	image := from.put(imageKind, disk)
	pod := from.put(podKind, memory, image)
	pusher := NewPusher(from.Store, nil)
	pusher.packBytes = 1 << 20
	artifact := registry.artifact("one")
	var err error
	artifact.Reference, err = pusher.Push(t.Context(), pod, artifact)
	require.NoError(t, err)
	assert.Contains(t, artifact.Reference, "/snapshots@sha256:")

	uploaded, _ := registry.traffic()
	for what, secret := range map[string][]byte{
		"memory": memory[100:132], "disk": disk[100:132], "a file's name": []byte("a-telling-name"),
		"the manifest's digest": pod[:], "the image's digest": []byte(image.String()), "the key": artifact.Key,
	} {
		assert.False(t, bytes.Contains(uploaded, secret), "the registry saw %s", what)
	}

	root, err := to.pull(artifact)
	require.NoError(t, err)
	assert.Equal(t, pod, root)
	to.requireContent(pod, memory)
	to.requireContent(image, disk)
}

func TestWhatANamespacesSnapshotsShareIsUploadedOnce(t *testing.T) {
	registry, a, b := newFakeRegistry(t), newStore(t), newStore(t)
	small := noise(4, 4096)
	first := a.put(podKind, noise(5, 4096), a.put(imageKind, disk))
	reference := a.push(first, registry.artifact("one"))
	registry.traffic()

	assert.Equal(t, reference, a.push(first, registry.artifact("one")), "a push can be repeated")
	second := b.put(podKind, small, b.put(imageKind, disk))
	b.push(second, registry.artifact("two"))
	uploaded, _ := registry.traffic()
	assert.Less(t, len(uploaded), len(small)+overhead)

	elsewhere := registry.artifact("three")
	elsewhere.Key = keyOf(t, "other")
	b.push(second, elsewhere)
	uploaded, _ = registry.traffic()
	assert.Greater(t, len(uploaded), len(disk), "namespaces share no blob")
}

func TestARememberedImageIsUploadedWhereItIsLacking(t *testing.T) {
	first, second, from, to := newFakeRegistry(t), newFakeRegistry(t), newStore(t), newStore(t)
	image := from.put(imageKind, disk)
	pod, pusher := from.put(podKind, noise(4, 4096), image), NewPusher(from.Store, nil)
	for _, registry := range []*fakeRegistry{first, second} {
		_, err := pusher.Push(t.Context(), pod, registry.artifact("one"))
		require.NoError(t, err)
		assert.Len(t, pusher.plans, 1)
	}
	_, err := to.pull(second.artifact("one"))
	require.NoError(t, err)
	to.requireContent(image, disk)
}

func TestPullsOnlyWhatIsMissing(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	pod := from.put(podKind, memory, from.put(imageKind, disk))
	from.push(pod, registry.artifact("one"))
	pullTheEnd := func() (downloaded []byte) {
		to := newStore(t)
		to.put(imageKind, disk)
		to.put(podKind, memory[:len(memory)-snapshot.PageSize])
		registry.traffic()
		_, err := to.pull(registry.artifact("one"))
		require.NoError(t, err)
		to.requireContent(pod, memory)
		_, downloaded = registry.traffic()
		return downloaded
	}
	assert.Less(t, len(pullTheEnd()), 2*snapshot.PageSize+overhead)

	registry.set(func(_ http.ResponseWriter, request *http.Request) bool {
		request.Header.Del("Range")
		return false
	}, nil)
	assert.Greater(t, len(pullTheEnd()), len(memory), "a registry may ignore ranges")
}

func TestWrongKey(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	from.push(from.put(podKind, disk), registry.artifact("one"))
	otherPools, err := DeriveKey(noise(9, keyBytes), "team")
	require.NoError(t, err)
	for _, key := range [][]byte{keyOf(t, "other"), otherPools} {
		artifact := registry.artifact("one")
		artifact.Key = key
		_, err := newStore(t).pull(artifact)
		assert.ErrorIs(t, err, ErrWrongKey)
	}
}

func TestEveryAlteredDownloadIsCaught(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	artifact := registry.artifact("one")
	artifact.Reference = from.push(from.put(podKind, disk), artifact)
	for target, what := range []string{"OCI manifest", "configuration", "index", "pack"} {
		n := 0
		registry.set(nil, func(body []byte) []byte {
			if n++; n > target {
				body[len(body)/2] ^= 1
			}
			return body
		})
		_, err := newStore(t).pull(artifact)
		assert.ErrorIs(t, err, ErrDamaged, what)
	}
}

func TestADownloadThatBreaksOffGoesOn(t *testing.T) {
	registry, from, to := newFakeRegistry(t), newStore(t), newStore(t)
	pod := from.put(podKind, memory)
	from.push(pod, registry.artifact("one"))
	registry.set(nil, func(body []byte) []byte { return body[:min(len(body), 3<<19)] })
	_, err := to.pull(registry.artifact("one"))
	require.NoError(t, err)
	to.requireContent(pod, memory)
}

func TestATagThatWasMovedToAnotherSnapshot(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	from.push(from.put(podKind, disk), registry.artifact("one"))
	remote, err := NewRemote(registry.artifact("one"))
	require.NoError(t, err)
	defer remote.Close()
	_, err = remote.Manifest(t.Context(), snapshot.Sum([]byte("the one that was pushed first")))
	assert.ErrorContains(t, err, "is no part")
}

func TestAFailedPushLeavesNoTag(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	registry.set(func(w http.ResponseWriter, request *http.Request) bool {
		if request.Method == http.MethodPatch {
			http.Error(w, "over quota", http.StatusRequestEntityTooLarge)
		}
		return request.Method == http.MethodPatch
	}, nil)
	_, err := NewPusher(from.Store, nil).Push(t.Context(), from.put(podKind, disk), registry.artifact("one"))
	assert.ErrorContains(t, err, "over quota")
	_, err = newStore(t).pull(registry.artifact("one"))
	assert.ErrorIs(t, err, ErrNotFound)
}

func TestCredentialsAreTriedInTurn(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	registry.set(func(w http.ResponseWriter, request *http.Request) bool {
		if _, password, _ := request.BasicAuth(); password == "right" {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	}, nil)
	pod, artifact, pusher := from.put(podKind, disk), registry.artifact("one"), NewPusher(from.Store, nil)
	_, err := pusher.Push(t.Context(), pod, artifact)
	assert.ErrorContains(t, err, "needs credentials")
	artifact.Credentials = []*podv1.RegistryCredential{{Username: "u", Password: "wrong"}}
	_, err = pusher.Push(t.Context(), pod, artifact)
	assert.ErrorContains(t, err, "refused the credentials")

	artifact.Credentials = append(artifact.Credentials, &podv1.RegistryCredential{Username: "u", Password: "right"})
	from.push(pod, artifact)
	_, err = newStore(t).pull(artifact)
	assert.NoError(t, err)
	assert.NoError(t, Delete(t.Context(), artifact))
}

func TestARegistryThatIssuesTokens(t *testing.T) {
	registry, from := newFakeRegistry(t), newStore(t)
	registry.set(func(w http.ResponseWriter, request *http.Request) bool {
		_, password, _ := request.BasicAuth()
		scopes, isToken := strings.CutPrefix(request.Header.Get("Authorization"), "Bearer ")
		reads := request.Method == http.MethodGet || request.Method == http.MethodHead
		switch {
		case request.URL.Path == "/token" && password == "right":
			assert.NoError(t, json.NewEncoder(w).Encode(map[string]string{"token": request.FormValue("scope")}))
		case isToken && strings.HasPrefix(scopes, "repository:snapshots:") && (reads || strings.Contains(scopes, "push")):
			return false
		default:
			w.Header().Set("WWW-Authenticate", `Bearer realm="`+registry.server.URL+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
		return true
	}, nil)
	artifact := registry.artifact("one")
	artifact.Credentials = []*podv1.RegistryCredential{{Username: "u", Password: "wrong"}, {Username: "u", Password: "right"}}
	artifact.Reference = from.push(from.put(podKind, disk), artifact)
	_, err := newStore(t).pull(artifact)
	assert.NoError(t, err)
	require.NoError(t, Delete(t.Context(), artifact))
	_, err = newStore(t).pull(artifact)
	assert.ErrorIs(t, err, ErrNotFound)
}

func TestAnImageIsNeitherReadNorDeleted(t *testing.T) {
	artifact := newFakeRegistry(t).artifact("app")
	reference, err := name.ParseReference(artifact.Reference)
	require.NoError(t, err)
	require.NoError(t, remote.Write(reference, empty.Image))
	_, err = newStore(t).pull(artifact)
	assert.ErrorContains(t, err, "no vmpool snapshot")
	assert.ErrorContains(t, Delete(t.Context(), artifact), "no vmpool snapshot")
	_, err = remote.Get(reference)
	assert.NoError(t, err)
}

func TestAStalledRegistryIsGivenUp(t *testing.T) {
	registry := newFakeRegistry(t)
	registry.set(func(_ http.ResponseWriter, request *http.Request) bool {
		<-request.Context().Done()
		return true
	}, nil)
	remote, err := newRemote(registry.artifact("one"), 50*time.Millisecond)
	require.NoError(t, err)
	defer remote.Close()
	_, err = remote.Root(t.Context())
	assert.ErrorContains(t, err, "the registry stalled for 50ms")
}

func TestPlainHTTPMustBeAllowed(t *testing.T) {
	registry := newFakeRegistry(t)
	for _, allowed := range []bool{false, true} {
		transport, err := newTransport(&snapshotv1.Artifact{PlainHttp: allowed}, "registry.test", stallTimeout)
		require.NoError(t, err)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, registry.server.URL+"/v2/", nil)
		require.NoError(t, err)
		response, err := transport.RoundTrip(request)
		if !allowed {
			assert.ErrorContains(t, err, "plain HTTP")
			continue
		}
		require.NoError(t, err)
		assert.NoError(t, response.Body.Close())
		transport.CloseIdleConnections()
	}
}

func TestBadArtifacts(t *testing.T) {
	for _, reference := range []string{"", "snapshots:one", "registry.test/snapshots", "registry.test/Snapshots:one", "https://registry.test/snapshots:one"} {
		assert.ErrorContains(t, CheckArtifact(&snapshotv1.Artifact{Reference: reference}), "is not REGISTRY/REPOSITORY", reference)
	}
	const good = "registry.test:5000/team/snapshots:one"
	assert.NoError(t, CheckArtifact(&snapshotv1.Artifact{Reference: good}))
	assert.ErrorContains(t, CheckArtifact(&snapshotv1.Artifact{Reference: good, CaCertificates: []byte("nonsense")}), "not PEM")
	_, err := NewRemote(&snapshotv1.Artifact{Reference: good})
	assert.ErrorContains(t, err, "key has 0 bytes")

	from, artifact := newStore(t), newFakeRegistry(t).artifact("one")
	_, err = NewPusher(from.Store, nil).Push(t.Context(), snapshot.Digest{1}, artifact)
	assert.ErrorIs(t, err, snapshot.ErrNotFound)
	artifact.Reference = strings.Replace(artifact.Reference, ":one", "@"+snapshot.Digest{}.String(), 1)
	_, err = NewPusher(from.Store, nil).Push(t.Context(), from.put(podKind, disk), artifact)
	assert.ErrorContains(t, err, "needs a tag")
}

func TestANewerFormatIsNamed(t *testing.T) {
	_, err := parseConfig(keyOf(t, "team"), []byte(`{"version": 2, "keyID": {"new": true}}`))
	assert.ErrorContains(t, err, "version 2, and this build reads version 1")
}
