package registry

import (
	"bytes"
	"encoding/json"
	"fmt"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	formatVersion = 1

	configType types.MediaType = "application/vnd.vmpool.snapshot.config.v1+json"
	indexType  types.MediaType = "application/vnd.vmpool.snapshot.index.v1+encrypted"
	packType   types.MediaType = "application/vnd.vmpool.snapshot.pack.v1+encrypted"

	// tagAnnotation gives each tag a manifest of its own, so deleting one by digest spares the others.
	tagAnnotation = "org.opencontainers.image.ref.name"

	maxOCIManifestBytes = 4 << 20
	maxConfigBytes      = 1 << 20
	maxIndexBytes       = 256 << 20
)

// config is the artifact's configuration blob.
type config struct {
	Version int    `json:"version"`
	KeyID   string `json:"keyID"`
	// Contents is a sealed ArtifactContents.
	Contents []byte `json:"contents"`
}

func encodeConfig(key []byte, contents *snapshotv1.ArtifactContents) ([]byte, error) {
	id, err := keyID(key)
	if err != nil {
		return nil, err
	}
	sealer, err := contentsSealer(key)
	if err != nil {
		return nil, err
	}
	sealed, err := sealer.sealMessage(contents)
	if err != nil {
		return nil, err
	}
	return json.Marshal(config{Version: formatVersion, KeyID: id, Contents: sealed})
}

func parseConfig(key, content []byte) (*snapshotv1.ArtifactContents, error) {
	var parsed config
	// A newer format may give other types to the fields, and its version is still read then.
	err := json.Unmarshal(content, &parsed)
	if parsed.Version > formatVersion {
		return nil, fmt.Errorf("the artifact's format is version %d, and this build reads version %d", parsed.Version, formatVersion)
	}
	if err != nil || parsed.Version != formatVersion {
		return nil, fmt.Errorf("%w: its configuration cannot be read", ErrDamaged)
	}
	id, err := keyID(key)
	if err != nil {
		return nil, err
	}
	if parsed.KeyID != id {
		return nil, ErrWrongKey
	}
	sealer, err := contentsSealer(key)
	if err != nil {
		return nil, err
	}
	contents := &snapshotv1.ArtifactContents{}
	if err := sealer.openMessage(parsed.Contents, contents); err != nil {
		return nil, fmt.Errorf("its configuration: %w", err)
	}
	if len(contents.GetManifest()) != digestBytes {
		return nil, fmt.Errorf("%w: its configuration names no manifest", ErrDamaged)
	}
	return contents, nil
}

func (s *sealer) sealMessage(message proto.Message) ([]byte, error) {
	plain, err := proto.MarshalOptions{Deterministic: true}.Marshal(message)
	if err != nil {
		return nil, err
	}
	return s.seal(nil, plain), nil
}

func (s *sealer) openMessage(sealed []byte, message proto.Message) error {
	plain, err := s.open(nil, sealed)
	if err != nil {
		return err
	}
	if err := proto.Unmarshal(plain, message); err != nil {
		return fmt.Errorf("%w: %w", ErrDamaged, err)
	}
	return nil
}

// ociManifest is a remote.Taggable.
type ociManifest []byte

func (m ociManifest) RawManifest() ([]byte, error) { return m, nil }

func (ociManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

// encodeOCIManifest lists every blob, which is what keeps the registry from collecting them.
func encodeOCIManifest(tag string, config v1.Descriptor, layers []v1.Descriptor) (ociManifest, error) {
	return json.Marshal(v1.Manifest{
		SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: config, Layers: layers,
		Annotations: map[string]string{tagAnnotation: tag},
	})
}

// parseOCIManifest returns the digest of a snapshot's configuration.
func parseOCIManifest(content []byte) (v1.Hash, error) {
	manifest, err := v1.ParseManifest(bytes.NewReader(content))
	if err != nil {
		return v1.Hash{}, fmt.Errorf("%w: its manifest: %w", ErrDamaged, err)
	}
	if manifest.Config.MediaType != configType {
		return v1.Hash{}, fmt.Errorf("it is no vmpool snapshot: its configuration has the type %.100q", manifest.Config.MediaType)
	}
	if manifest.Config.Digest == (v1.Hash{}) {
		return v1.Hash{}, fmt.Errorf("%w: its manifest names no configuration", ErrDamaged)
	}
	return manifest.Config.Digest, nil
}
