package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/snapshot"
)

// pinPrefix and the digest of a bundle or template name the pin of its copy in the store. The copy
// stays as long as the directory does, so that only the first snapshot has to compress it.
const pinPrefix = "qemu-"

// plainDigest is the ID of a bundle or template, and safe as the name of a directory.
var plainDigest = regexp.MustCompile(`^[0-9a-f]{64}$`)

// templateOrigin is template.json in the store. It has nothing of the host that put it there.
type templateOrigin struct {
	versioned
	Digest string `json:"digest"`
	Bundle string `json:"bundle"`
	Shape  shape  `json:"shape"`
}

// Offer puts this host's copy of a bundle or template into the store. It does nothing if there is
// none, or the dependency is of another kind. It suits snapshot.FetchOptions.Local.
func (l *Launcher) Offer(ctx context.Context, lease *snapshot.Lease, dependency *snapshotv1.Dependency) error {
	id := dependency.GetId()
	if l.config.Store == nil || !plainDigest.MatchString(id) {
		return nil
	}
	defer l.holds.take(id)()
	var err error
	switch dependency.Kind {
	case snapshotv1.Kind_KIND_BUNDLE:
		if _, err = os.Stat(filepath.Join(l.state.bundles(), id)); err == nil {
			_, err = l.exportBundle(ctx, lease, id)
		}
	case snapshotv1.Kind_KIND_TEMPLATE:
		var t *template
		if t, err = readTemplate(filepath.Join(l.state.templates(), id)); err == nil {
			_, err = l.exportTemplate(ctx, lease, t)
		}
	}
	return unlessMissing(err)
}

// ExportTemplate puts the template of a size into the store, for another host's Spec.FetchTemplate.
// It builds one if need be. Its manifest requires no other.
func (l *Launcher) ExportTemplate(ctx context.Context, lease *snapshot.Lease, size *snapshotv1.TemplateShape) (snapshot.Digest, error) {
	if l.config.Store == nil {
		return snapshot.Digest{}, errNoStore
	}
	if l.config.ColdBoot {
		return snapshot.Digest{}, errors.New("this host boots every VM cold, and has no templates")
	}
	if err := checkSize(size.GetVcpus(), size.GetMemoryBytes()); err != nil {
		return snapshot.Digest{}, err
	}
	t, err := l.templates.get(ctx, shape{platform: l.platform, VCPUs: size.Vcpus, MemoryMiB: size.MemoryBytes / mib}, nil)
	if err != nil {
		return snapshot.Digest{}, err
	}
	defer l.holds.take(t.Digest)()
	return l.exportTemplate(ctx, lease, t)
}

func (l *Launcher) exportBundle(ctx context.Context, lease *snapshot.Lease, id string) (snapshot.Digest, error) {
	manifest, err := l.export(ctx, lease, snapshotv1.Kind_KIND_BUNDLE, id, func() ([]*snapshotv1.File, error) {
		b, err := bundle.Open(filepath.Join(l.state.bundles(), id))
		if err != nil {
			return nil, err
		}
		// A damaged copy would make snapshots that no other host can restore.
		if err := b.Verify(id); err != nil {
			return nil, err
		}
		names := []string{bundle.ManifestFile}
		for _, file := range b.Files {
			names = append(names, file.Path)
		}
		return putPaths(ctx, lease, b.Dir, names...)
	})
	if err != nil {
		return manifest, fmt.Errorf("store the bundle %.12s: %w", id, err)
	}
	return manifest, nil
}

func (l *Launcher) exportTemplate(ctx context.Context, lease *snapshot.Lease, t *template) (snapshot.Digest, error) {
	manifest, err := l.export(ctx, lease, snapshotv1.Kind_KIND_TEMPLATE, t.Digest, func() ([]*snapshotv1.File, error) {
		if err := t.verify(); err != nil {
			return nil, err
		}
		files, err := putPaths(ctx, lease, t.dir, templateMemory, templateState)
		if err != nil {
			return nil, err
		}
		origin, err := putJSON(ctx, lease, templateManifest, templateOrigin{currentVersion, t.Digest, t.Bundle, t.Shape})
		return append(files, origin), err
	})
	if err != nil {
		return manifest, fmt.Errorf("store the template %.12s: %w", t.Digest, err)
	}
	return manifest, nil
}

func putPaths(ctx context.Context, lease *snapshot.Lease, dir string, names ...string) (files []*snapshotv1.File, err error) {
	files = make([]*snapshotv1.File, len(names))
	for i, name := range names {
		if files[i], err = lease.PutPath(ctx, name, filepath.Join(dir, name)); err != nil {
			return nil, err
		}
	}
	return files, nil
}

// export holds the store's copy of a bundle or template, and makes it with put unless it is whole.
func (l *Launcher) export(ctx context.Context, lease *snapshot.Lease, kind snapshotv1.Kind, id string, put func() ([]*snapshotv1.File, error)) (snapshot.Digest, error) {
	done, err := l.turns.take(ctx, pinPrefix+id)
	if err != nil {
		return snapshot.Digest{}, err
	}
	defer done()
	store := l.config.Store
	for _, pin := range store.Pins() {
		if pin.Name == pinPrefix+id && pin.Err == nil && lease.Hold(pin.Manifest) == nil && store.Check(pin.Manifest) == nil {
			return pin.Manifest, nil
		}
	}
	files, err := put()
	if err != nil {
		return snapshot.Digest{}, err
	}
	manifest, err := lease.Commit(&snapshotv1.Manifest{Kind: kind, Files: files})
	if err == nil {
		l.pin(id, manifest)
	}
	return manifest, err
}

// pin only saves work, so its failure is nobody's error.
func (l *Launcher) pin(id string, manifest snapshot.Digest) {
	if err := l.config.Store.Pin(pinPrefix+id, manifest, nil); err != nil {
		l.log.Warn("cannot pin a bundle or template in the store", "error", err)
	}
}

// collectPins lets go of the copies of bundles and templates that are gone, and of those that are
// damaged: nobody would mend one, and the store collects nothing while a pin is unreadable.
func (l *Launcher) collectPins() (err error) {
	if l.config.Store == nil {
		return nil
	}
	missing := func(dir, id string) bool {
		_, err := os.Stat(filepath.Join(dir, id))
		return errors.Is(err, os.ErrNotExist)
	}
	for _, pin := range l.config.Store.Pins() {
		id, own := strings.CutPrefix(pin.Name, pinPrefix)
		if !own {
			continue
		}
		fault := pin.Err
		if fault == nil {
			_, fault = l.config.Store.ManifestBytes(pin.Manifest)
		}
		if errors.Is(fault, snapshot.ErrDamaged) || errors.Is(fault, snapshot.ErrNotFound) || missing(l.state.bundles(), id) && missing(l.state.templates(), id) {
			err = errors.Join(err, l.config.Store.Unpin(pin.Name))
		}
	}
	return err
}

// importBundle returns a bundle that the caller holds, from the store if this host lacks it.
func (l *Launcher) importBundle(ctx context.Context, dependency *snapshotv1.Dependency) (*bundle.Bundle, error) {
	if dependency.Id == l.bundle.Digest {
		return l.bundle, nil
	}
	manifest, err := snapshot.ParseDigest(dependency.Manifest)
	if err != nil {
		return nil, err
	}
	done, err := l.turns.take(ctx, dependency.Id)
	if err != nil {
		return nil, err
	}
	defer done()
	imported := false
	b, err := bundle.InstallFrom(l.state.bundles(), dependency.Id, func(name string) (io.ReadCloser, error) {
		if name == bundle.ManifestFile {
			imported = true
		}
		file, err := l.config.Store.OpenFile(manifest, name)
		return io.NopCloser(file), errors.Join(err, context.Cause(ctx))
	})
	if err != nil {
		return nil, err
	}
	if b.Architecture != l.bundle.Architecture {
		return nil, fmt.Errorf("it is for %s, and this machine is %s", b.Architecture, l.bundle.Architecture)
	}
	if err := checkAgent(b); err != nil {
		return nil, err
	}
	if imported {
		l.pin(b.Digest, manifest)
	}
	return b, nil
}

// fetchTemplate makes another host's template this host's, if it fits.
func (l *Launcher) fetchTemplate(ctx context.Context, s shape, fetch fetcher) (*template, error) {
	lease := l.config.Store.Begin()
	defer lease.Close()
	ctx, cancel := context.WithTimeout(ctx, fetchDeadline)
	defer cancel()
	manifest, err := fetch(ctx, lease)
	if err != nil {
		return nil, err
	}
	t, err := l.describeTemplate(manifest)
	if err != nil {
		return nil, err
	}
	if t.Bundle != l.bundle.Digest {
		return nil, fmt.Errorf("it is of the bundle %.12s, and this host has %.12s", t.Bundle, l.bundle.Digest)
	}
	if err := s.canRun(t.Shape); err != nil {
		return nil, err
	}
	defer l.holds.take(t.Digest)()
	t.Key = l.templates.key(t.Shape)
	return t, l.importTemplate(ctx, t, manifest)
}

// describeTemplate returns what a template in the store will be once it is imported.
func (l *Launcher) describeTemplate(manifest snapshot.Digest) (*template, error) {
	s, err := l.openStored(manifest, snapshotv1.Kind_KIND_TEMPLATE)
	if err != nil {
		return nil, err
	}
	var origin templateOrigin
	if err := readStoredJSON(s, templateManifest, &origin); err != nil {
		return nil, err
	}
	if !plainDigest.MatchString(origin.Digest) {
		return nil, fmt.Errorf("%.80q is not the digest of a template", origin.Digest)
	}
	if s.file(templateMemory).GetSize() != origin.Shape.MemoryMiB*mib || s.file(templateState).GetSize() > maxDevicesBytes {
		return nil, errors.New("the template's files are not of its size")
	}
	return &template{
		versioned: currentVersion, Digest: origin.Digest, Bundle: origin.Bundle, Shape: origin.Shape,
		dir: filepath.Join(l.state.templates(), origin.Digest),
	}, nil
}

// importTemplate puts in place a template that the caller holds, unless it is there and whole.
func (l *Launcher) importTemplate(ctx context.Context, t *template, manifest snapshot.Digest) error {
	done, err := l.turns.take(ctx, t.Digest)
	if err != nil {
		return err
	}
	defer done()
	if l.templates.verify(t) != nil {
		if err := l.extractTemplate(ctx, *t, manifest); err != nil {
			return err
		}
		l.templates.verified.Store(t.Digest, true)
		l.pin(t.Digest, manifest)
	}
	// A snapshot's template that is in use for new VMs too stays so.
	if _, err := readTemplate(t.dir); t.Key == "" && (err == nil || errors.Is(err, errNewerFormat)) {
		return touch(t.dir)
	}
	return t.write()
}

func (l *Launcher) extractTemplate(ctx context.Context, t template, manifest snapshot.Digest) (err error) {
	final := t.dir
	if t.dir, err = os.MkdirTemp(l.state.scratch(), "template"); err != nil {
		return err
	}
	defer os.RemoveAll(t.dir)
	for _, name := range []string{templateMemory, templateState} {
		path := filepath.Join(t.dir, name)
		if err := l.config.Store.ExtractPath(ctx, manifest, name, path); err != nil {
			return err
		}
		// It is not flushed: what a power cut spoils fails the check at its first use.
		if err := os.Chmod(path, 0o400); err != nil {
			return err
		}
	}
	if err := t.verify(); err != nil {
		return err
	}
	if err := os.RemoveAll(final); err != nil {
		return err
	}
	return atomicfile.Rename(t.dir, final)
}
