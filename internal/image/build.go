package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"syscall"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/image/registry"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

const (
	// maxEntries bounds the files of one image, each of which takes memory during the pull.
	maxEntries = 2_000_000
	// maxRunConfigBytes bounds what is written again with the index, and with each status of a pod.
	maxRunConfigBytes = 128 << 10
)

// build has download add an image to the index, as yet with access for nobody.
func (s *Store) build(ctx context.Context, id string, download func() (bytes int64, err error)) error {
	select {
	case s.buildSlots <- struct{}{}:
		defer func() { <-s.buildSlots }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if s.holds(id) {
		return nil
	}
	s.metrics.downloading.Inc()
	defer s.metrics.downloading.Dec()
	started := s.now()
	bytes, err := download()
	if errors.Is(err, syscall.ENOSPC) {
		if freed, _ := s.collect(everythingUnused); freed > 0 {
			bytes, err = download()
		}
	}
	if err != nil {
		return err
	}
	took := s.now().Sub(started)
	s.metrics.downloadSeconds.Observe(took.Seconds())
	s.metrics.downloadedBytes.Add(float64(bytes))
	s.config.Logger.Info("image downloaded", "image", id, "bytes", bytes, "took", took)
	s.requestCollection()
	return nil
}

func (s *Store) downloadLayers(ctx context.Context, id string, source *registry.Source) (bytes int64, err error) {
	manifest, err := source.Manifest(ctx)
	if err != nil {
		return 0, err
	}
	if err := runConfigOf(manifest).check(); err != nil {
		return 0, err
	}
	left := s.config.MaxImageBytes
	for _, layer := range manifest.Layers {
		if left -= layer.Size; layer.Size < 0 || left < 0 {
			return 0, fmt.Errorf("%w: its layers pass the limit of %d bytes", rootfs.ErrTooLarge, s.config.MaxImageBytes)
		}
	}
	return s.config.MaxImageBytes - left, s.flatten(ctx, id, runConfigOf(manifest), func(tree *rootfs.Tree) error {
		return source.ReadLayers(ctx, manifest.Layers, s.path(scratchDir), func(layer io.Reader) error { return tree.Apply(ctx, layer) })
	})
}

func (s *Store) flatten(ctx context.Context, id string, config runConfig, fill func(*rootfs.Tree) error) error {
	tree, err := rootfs.New(s.path(scratchDir), rootfs.Limits{Bytes: s.config.MaxImageBytes, Entries: maxEntries})
	if err != nil {
		return err
	}
	defer tree.Close()
	if err := fill(tree); err != nil {
		return err
	}

	disk, err := os.CreateTemp(s.path(scratchDir), "disk")
	if err != nil {
		return err
	}
	defer os.Remove(disk.Name())
	defer disk.Close()
	if err := tree.WriteDisk(ctx, disk); err != nil {
		return err
	}
	if _, err := disk.Seek(0, io.SeekStart); err != nil {
		return err
	}
	digest, size, err := v1.SHA256(disk)
	if err != nil {
		return err
	}
	if err := errors.Join(disk.Chmod(0o444), disk.Sync()); err != nil {
		return err
	}
	record := imageRecord{Disk: digest.String(), Config: config}
	return s.add(disk.Name(), record.Disk, size, func(edited *index) {
		if _, found := edited.Images[id]; !found {
			edited.Images[id] = record
		}
	})
}

func runConfigOf(manifest *registry.Manifest) runConfig {
	return runConfig{
		Entrypoint: manifest.Config.Entrypoint,
		Command:    manifest.Config.Cmd,
		Env:        manifest.Config.Env,
		User:       manifest.Config.User,
		WorkingDir: manifest.Config.WorkingDir,
		StopSignal: manifest.Config.StopSignal,
		Volumes:    slices.Sorted(maps.Keys(manifest.Config.Volumes)),
	}
}

func (c runConfig) check() error {
	size := 0
	for _, text := range slices.Concat(c.Entrypoint, c.Command, c.Env, c.Volumes, []string{c.User, c.WorkingDir, c.StopSignal}) {
		size += len(text) + 1
	}
	if size > maxRunConfigBytes {
		return fmt.Errorf("%w: its command, environment and volumes take %d bytes, and the limit is %d", rootfs.ErrTooLarge, size, maxRunConfigBytes)
	}
	return nil
}

// add moves a finished disk into the store, unless it has the same one, and commits one more edit with it.
func (s *Store) add(file, disk string, size int64, edit func(*index)) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	edited := s.index.Load().clone()
	_, shared := edited.Disks[disk]
	if !shared {
		if err := atomicfile.Rename(file, s.diskPath(disk)); err != nil {
			return err
		}
	}
	edited.Disks[disk] = diskRecord{Size: size, LastUsed: s.now()}
	edit(edited)
	err := s.commit(edited)
	if err != nil && !shared {
		_ = os.Remove(s.diskPath(disk))
	}
	return err
}
