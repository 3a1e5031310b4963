package registry

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

const (
	maxConfigBytes = 8 << 20
	maxIndexDepth  = 4
	maxLayers      = 1024
)

// Manifest describes the image for this machine.
type Manifest struct {
	Config v1.Config
	Layers []v1.Descriptor
}

// Manifest picks the image for this machine, and downloads its configuration.
func (s *Source) Manifest(ctx context.Context) (*Manifest, error) {
	descriptor, err := s.platformManifest(ctx)
	if err != nil {
		return nil, err
	}
	if !descriptor.MediaType.IsImage() {
		return nil, fmt.Errorf("manifest type %q is not supported: push the image in OCI or Docker schema 2 format", descriptor.MediaType)
	}
	manifest, err := v1.ParseManifest(bytes.NewReader(descriptor.Manifest))
	if err != nil {
		return nil, fmt.Errorf("parse the manifest: %w", err)
	}
	switch {
	case !manifest.Config.MediaType.IsConfig():
		return nil, fmt.Errorf("not a container image: its configuration has type %q", manifest.Config.MediaType)
	case manifest.Config.Size > maxConfigBytes:
		return nil, fmt.Errorf("the configuration has %d bytes, and the limit is %d", manifest.Config.Size, maxConfigBytes)
	case len(manifest.Layers) > maxLayers:
		return nil, fmt.Errorf("the image has %d layers, and the limit is %d", len(manifest.Layers), maxLayers)
	}
	var raw bytes.Buffer
	if err := s.copyBlob(ctx, &raw, manifest.Config); err != nil {
		return nil, fmt.Errorf("download the configuration: %w", err)
	}
	// Only what is used is parsed, since builders write odd dates and histories.
	var config struct {
		OS           string    `json:"os"`
		Architecture string    `json:"architecture"`
		Config       v1.Config `json:"config"`
	}
	if err := json.Unmarshal(raw.Bytes(), &config); err != nil {
		return nil, fmt.Errorf("parse the configuration: %w", err)
	}
	if config.OS != "" && config.OS != "linux" || config.Architecture != "" && goArchitecture(config.Architecture) != s.architecture {
		return nil, fmt.Errorf("the image is for %s/%s, and this host runs linux/%s", config.OS, config.Architecture, s.architecture)
	}
	return &Manifest{Config: config.Config, Layers: manifest.Layers}, nil
}

func (s *Source) platformManifest(ctx context.Context) (*remote.Descriptor, error) {
	descriptor := s.descriptor
	for depth := 0; descriptor.MediaType.IsIndex(); depth++ {
		if depth == maxIndexDepth {
			return nil, errors.New("the image's indexes are nested too deeply")
		}
		index, err := v1.ParseIndexManifest(bytes.NewReader(descriptor.Manifest))
		if err != nil {
			return nil, fmt.Errorf("parse the index: %w", err)
		}
		chosen, err := choosePlatform(index.Manifests, s.architecture)
		if err != nil {
			return nil, err
		}
		if descriptor, err = s.puller.Get(ctx, s.repository.Digest(chosen.String())); err != nil {
			return nil, err
		}
	}
	return descriptor, nil
}

// choosePlatform takes the build that runs on every CPU of the architecture, since a VM may
// move between hosts. Failing that, it takes an entry that names no platform.
func choosePlatform(entries []v1.Descriptor, architecture string) (v1.Hash, error) {
	baseline := map[string]string{"amd64": "v1", "arm64": "v8"}[architecture]
	var offered []string
	for _, entry := range entries {
		platform := entry.Platform
		if platform == nil {
			continue
		}
		if platform.OS == "linux" && goArchitecture(platform.Architecture) == architecture && (platform.Variant == "" || platform.Variant == baseline) {
			return entry.Digest, nil
		}
		offered = append(offered, platform.String())
	}
	for _, entry := range entries {
		if entry.Platform == nil {
			return entry.Digest, nil
		}
	}
	return v1.Hash{}, fmt.Errorf("no match for platform linux/%s: the image offers [%.500s]", architecture, strings.Join(offered, " "))
}

func goArchitecture(name string) string {
	switch name {
	case "x86_64", "x86-64":
		return "amd64"
	case "aarch64":
		return "arm64"
	}
	return name
}
