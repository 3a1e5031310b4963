package snapshot

import (
	"fmt"
	"path"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

const (
	// Version is the format that this release writes, and the newest that it reads.
	Version = 1
	// MaxManifestSize bounds an encoded manifest.
	MaxManifestSize = 64 << 20

	maxFiles      = 1 << 14
	maxRequires   = 256
	maxIDLength   = 256
	maxOriginSize = 1 << 20
)

// The numbers of Manifest's fields.
const (
	versionField  = 1
	filesField    = 3
	requiresField = 4
	originField   = 5
)

// ParseManifest decodes and validates a manifest. Its errors are [ErrInvalid] or [ErrNewerVersion].
func ParseManifest(encoded []byte) (*snapshotv1.Manifest, error) {
	if err := checkEncoding(encoded); err != nil {
		return nil, err
	}
	m := &snapshotv1.Manifest{}
	if err := proto.Unmarshal(encoded, m); err != nil {
		return nil, invalid("manifest", "%v", err)
	}
	if err := checkManifest(m); err != nil {
		return nil, invalid("manifest", "%v", err)
	}
	return m, nil
}

// checkEncoding runs before decoding: a newer format may not decode at all, and a list of empty
// messages decodes to a hundred times its size.
func checkEncoding(encoded []byte) error {
	if len(encoded) > MaxManifestSize {
		return invalid("manifest", "it has %d bytes, and the limit is %d", len(encoded), MaxManifestSize)
	}
	var version uint64
	var files, requires, originSize int
	for len(encoded) > 0 {
		field, wireType, n := protowire.ConsumeField(encoded)
		if n < 0 {
			return invalid("manifest", "%v", protowire.ParseError(n))
		}
		switch {
		case field == versionField && wireType == protowire.VarintType:
			_, _, tag := protowire.ConsumeTag(encoded)
			version, _ = protowire.ConsumeVarint(encoded[tag:])
		case field == filesField:
			files++
		case field == requiresField:
			requires++
		case field == originField:
			originSize += n
		}
		encoded = encoded[n:]
	}
	switch {
	case version > Version:
		return fmt.Errorf("the manifest was %w: its format is version %d, and this release reads up to %d", ErrNewerVersion, version, Version)
	case version == 0:
		return invalid("manifest", "it has no version")
	case files > maxFiles:
		return invalid("manifest", "it has %d files, and the limit is %d", files, maxFiles)
	case requires > maxRequires:
		return invalid("manifest", "it has %d dependencies, and the limit is %d", requires, maxRequires)
	case originSize > maxOriginSize:
		return invalid("manifest", "its origin has %d bytes, and the limit is %d", originSize, maxOriginSize)
	}
	return nil
}

// mayRequire has an entry for every kind. Its one cycle is cut by checkDependency, which bounds
// the depth of a closure.
var mayRequire = map[snapshotv1.Kind][]snapshotv1.Kind{
	snapshotv1.Kind_KIND_POD:      {snapshotv1.Kind_KIND_BUNDLE, snapshotv1.Kind_KIND_TEMPLATE, snapshotv1.Kind_KIND_IMAGE},
	snapshotv1.Kind_KIND_TEMPLATE: {snapshotv1.Kind_KIND_BUNDLE},
	snapshotv1.Kind_KIND_BUNDLE:   nil,
	snapshotv1.Kind_KIND_VOLUME:   nil,
	snapshotv1.Kind_KIND_IMAGE:    {snapshotv1.Kind_KIND_IMAGE},
}

func checkManifest(m *snapshotv1.Manifest) error {
	allowed, known := mayRequire[m.Kind]
	switch {
	case !known:
		return fmt.Errorf("its kind is %v", m.Kind)
	case m.Origin != nil && m.Kind != snapshotv1.Kind_KIND_POD && m.Kind != snapshotv1.Kind_KIND_VOLUME:
		return fmt.Errorf("a %v has no origin", m.Kind)
	case m.Image != nil && m.Kind != snapshotv1.Kind_KIND_IMAGE:
		return fmt.Errorf("a %v describes no image", m.Kind)
	case len(m.Requires) > 1 && m.Kind != snapshotv1.Kind_KIND_POD:
		return fmt.Errorf("a %v has one dependency at most", m.Kind)
	}
	required := map[string]bool{}
	for _, dep := range m.Requires {
		if !slices.Contains(allowed, dep.Kind) {
			return fmt.Errorf("a %v cannot require a %v", m.Kind, dep.Kind)
		}
		if len(dep.Id) > maxIDLength {
			return fmt.Errorf("the ID of its %v is longer than %d bytes", dep.Kind, maxIDLength)
		}
		if _, err := ParseDigest(dep.Manifest); err != nil {
			return fmt.Errorf("its %v: %w", dep.Kind, err)
		}
		required[dep.Manifest] = true
	}
	names := map[string]bool{}
	for _, f := range m.Files {
		if err := checkFile(f); err != nil {
			return fmt.Errorf("file %.80q: %w", f.Name, err)
		}
		if f.Base != nil && !required[f.Base.Manifest] {
			return fmt.Errorf("the base of file %q is in a manifest that is not required", f.Name)
		}
		if names[f.Name] {
			return fmt.Errorf("file %q is listed twice", f.Name)
		}
		names[f.Name] = true
	}
	for _, f := range m.Files {
		for dir := path.Dir(f.Name); dir != "."; dir = path.Dir(dir) {
			if names[dir] {
				return fmt.Errorf("%q is both a file and a directory", dir)
			}
		}
	}
	return nil
}

// checkDependency checks what m says of one of its dependencies against that manifest itself.
func checkDependency(m *snapshotv1.Manifest, dep *snapshotv1.Dependency, actual *snapshotv1.Manifest) error {
	if actual.Kind != dep.Kind {
		return invalid("manifest", "it requires %s as a %v, but that is a %v", dep.Manifest, dep.Kind, actual.Kind)
	}
	if actual.Kind == m.Kind && len(actual.Requires) > 0 {
		return invalid("manifest", "it requires %s, a %v that has a dependency itself", dep.Manifest, dep.Kind)
	}
	for _, f := range m.Files {
		if f.Base.GetManifest() != dep.Manifest {
			continue
		}
		if base := findFile(actual, f.Base.Name); base == nil || base.Base != nil {
			return invalid("manifest", "%.80q, the base of file %q, is absent or has a base itself", f.Base.Name, f.Name)
		}
	}
	return nil
}

// manifestOf takes a dependency that has passed checkManifest.
func manifestOf(dep *snapshotv1.Dependency) Digest {
	d, _ := parseHex(dep.Manifest[len(digestPrefix):])
	return d
}

// Chunks returns a manifest's own chunks, without those of what it requires: each once, in the
// order of first use.
func Chunks(m *snapshotv1.Manifest) []Digest {
	var digests []Digest
	seen := map[Digest]bool{}
	for _, f := range m.GetFiles() {
		for rest := f.GetChunkDigests(); len(rest) >= digestSize; rest = rest[digestSize:] {
			if d := Digest(rest); !seen[d] {
				seen[d] = true
				digests = append(digests, d)
			}
		}
	}
	return digests
}
