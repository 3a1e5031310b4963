//go:build integration

package registry

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/devcluster/certs"
	"github.com/vmpool/vmpool/internal/devcluster/dockerregistry"
)

// realRegistry is Debian's docker-registry on loopback, with TLS and a password.
type realRegistry struct {
	t                                     *testing.T
	program, configFile, storage, address string
	ca                                    []byte
}

func startRealRegistry(t *testing.T, allowDelete bool) *realRegistry {
	dir := t.TempDir()
	r := &realRegistry{t: t, storage: filepath.Join(dir, "storage")}
	var err error
	r.program, err = dockerregistry.Find(t.Context())
	require.NoError(t, err)
	ca, serving := certs.Pair(filepath.Join(dir, "ca")), certs.Pair(filepath.Join(dir, "serving"))
	require.NoError(t, ca.MakeAuthority("test"))
	require.NoError(t, serving.Issue(ca, certs.Identity{User: "registry", Hosts: []string{"127.0.0.1"}}))
	r.ca, err = os.ReadFile(ca.Cert())
	require.NoError(t, err)
	args, err := dockerregistry.Config{Address: "127.0.0.1:0", Storage: r.storage, Certificate: serving, AllowDelete: allowDelete}.Write(filepath.Join(dir, "registry"))
	require.NoError(t, err)
	r.configFile = args[len(args)-1]

	log, err := os.Create(filepath.Join(dir, "log"))
	require.NoError(t, err)
	defer log.Close()
	cmd := exec.CommandContext(t.Context(), r.program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	listening := regexp.MustCompile(`listening on ([0-9.:]+), tls`)
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		output, _ := os.ReadFile(log.Name())
		match := listening.FindSubmatch(output)
		require.NotNil(c, match, "%s", output)
		r.address = string(match[1])
	}, time.Minute, 20*time.Millisecond)
	return r
}

func (r *realRegistry) artifact(tag string) *snapshotv1.Artifact {
	return &snapshotv1.Artifact{
		Reference: r.address + "/team/snapshots:" + tag, Key: keyOf(r.t, "team"), CaCertificates: r.ca,
		Credentials: []*podv1.RegistryCredential{{Username: dockerregistry.User, Password: dockerregistry.Password}},
	}
}

// stored returns the size of all blobs, and the path of the largest.
func (r *realRegistry) stored() (total int, largest string) {
	var most int64
	require.NoError(r.t, filepath.WalkDir(r.storage, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "data" {
			return err
		}
		info, err := entry.Info()
		require.NoError(r.t, err)
		if total += int(info.Size()); info.Size() > most {
			most, largest = info.Size(), path
		}
		return nil
	}))
	return total, largest
}

func (r *realRegistry) collectGarbage() {
	output, err := exec.CommandContext(r.t.Context(), r.program, "garbage-collect", r.configFile).CombinedOutput()
	require.NoError(r.t, err, "%s", output)
}

func TestSnapshotsLiveAndDieInDockerRegistry(t *testing.T) {
	registry, from := startRealRegistry(t, true), newStore(t)
	image, small := from.put(imageKind, disk), noise(4, 4096)
	first, second := from.put(podKind, memory, image), from.put(podKind, small, image)
	from.push(first, registry.artifact("first"))
	byDigest := registry.artifact("second")
	byDigest.Reference = from.push(second, byDigest)
	from.push(second, registry.artifact("twin"))
	total, _ := registry.stored()
	assert.Less(t, total, len(memory)+len(disk)+len(small)+2*overhead, "the image is stored once")

	to := newStore(t)
	to.put(podKind, memory[:len(memory)-4096]) // So the pull begins in the middle of a pack.
	_, err := to.pull(registry.artifact("first"))
	require.NoError(t, err)
	to.requireContent(first, memory)

	for _, artifact := range []*snapshotv1.Artifact{registry.artifact("first"), byDigest} {
		require.NoError(t, Delete(t.Context(), artifact))
		require.NoError(t, Delete(t.Context(), artifact), "deleting can be repeated")
		_, err = newStore(t).pull(artifact)
		assert.ErrorIs(t, err, ErrNotFound)
	}
	registry.collectGarbage()
	total, _ = registry.stored()
	assert.Less(t, total, len(disk)+len(small)+overhead)
	to = newStore(t)
	_, err = to.pull(registry.artifact("twin"))
	require.NoError(t, err)
	to.requireContent(second, small)
	to.requireContent(image, disk)
}

func TestRefusalsOfDockerRegistry(t *testing.T) {
	registry, from := startRealRegistry(t, false), newStore(t)
	pod := from.put(podKind, disk)
	from.push(pod, registry.artifact("one"))

	for want, spoil := range map[string]func(*snapshotv1.Artifact){
		"needs credentials":       func(a *snapshotv1.Artifact) { a.Credentials = nil },
		"refused the credentials": func(a *snapshotv1.Artifact) { a.Credentials[0].Password = "wrong" },
		"unknown authority":       func(a *snapshotv1.Artifact) { a.CaCertificates = nil },
	} {
		artifact := registry.artifact("one")
		spoil(artifact)
		_, err := NewPusher(from.Store, nil).Push(t.Context(), pod, artifact)
		assert.ErrorContains(t, err, want)
		_, err = newStore(t).pull(artifact)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, Delete(t.Context(), artifact), want)
	}
	assert.ErrorIs(t, Delete(t.Context(), registry.artifact("one")), ErrDeleteDisabled)

	_, pack := registry.stored()
	content, err := os.ReadFile(pack)
	require.NoError(t, err)
	content[len(content)/2] ^= 1
	require.NoError(t, os.WriteFile(pack, content, 0o600))
	_, err = newStore(t).pull(registry.artifact("one"))
	assert.ErrorIs(t, err, ErrDamaged)
}
