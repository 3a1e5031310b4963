package registry

import (
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// FuzzArtifact checks that nothing a registry sends passes for contents other than those sealed,
// or puts anything but a digest in a URL.
func FuzzArtifact(f *testing.F) {
	key, sealed := keyOf(f, "default"), &snapshotv1.ArtifactContents{Manifest: noise(1, digestBytes)}
	config, err := encodeConfig(key, sealed)
	require.NoError(f, err)
	digest, err := v1.NewHash("sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855")
	require.NoError(f, err)
	manifest, err := encodeOCIManifest("tag", v1.Descriptor{MediaType: configType, Digest: digest}, nil)
	require.NoError(f, err)
	f.Add(config)
	f.Add([]byte(manifest))
	f.Add([]byte(`{"config":{"mediaType":"` + configType + `"}}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		if contents, err := parseConfig(key, content); err == nil {
			require.True(t, proto.Equal(sealed, contents))
		}
		if digest, err := parseOCIManifest(content); err == nil {
			require.Regexp(t, `^sha\d+:[0-9a-f]+$`, digest.String())
		}
	})
}
