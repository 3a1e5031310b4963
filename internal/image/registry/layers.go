package registry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	// parallelLayers is how many layers of one image may be downloading or waiting for their turn.
	parallelLayers = 3
	// layerAttempts is how often a layer is tried when its connection breaks.
	layerAttempts = 3
)

// ReadLayers downloads layers to scratchDir, a few at a time, and passes each to use in order.
// use sees only content that has matched its digest.
func (s *Source) ReadLayers(ctx context.Context, layers []v1.Descriptor, scratchDir string, use func(io.Reader) error) error {
	type download struct {
		file *os.File
		done chan error
	}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	var started []download
	defer func() {
		cancel()
		running.Wait()
		for _, download := range started {
			_ = download.file.Close()
		}
	}()
	for i, layer := range layers {
		for len(started) < min(i+parallelLayers, len(layers)) {
			file, err := os.CreateTemp(scratchDir, "layer")
			if err != nil {
				return err
			}
			next, done := layers[len(started)], make(chan error, 1)
			started = append(started, download{file, done})
			if err := os.Remove(file.Name()); err != nil {
				return err
			}
			running.Go(func() { done <- s.downloadLayer(ctx, file, next) })
		}
		err := <-started[i].done
		if err == nil {
			err = use(io.NewSectionReader(started[i].file, 0, layer.Size))
		}
		if err != nil {
			return fmt.Errorf("layer %s: %w", layer.Digest, err)
		}
		_ = started[i].file.Close()
	}
	return nil
}

func (s *Source) downloadLayer(ctx context.Context, file *os.File, layer v1.Descriptor) (err error) {
	for range layerAttempts {
		err = s.copyBlob(ctx, io.NewOffsetWriter(file, 0), layer)
		if !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, syscall.ECONNRESET) {
			break
		}
	}
	return err
}

// copyBlob fetches a blob from the repository, never from URLs that the manifest names.
func (s *Source) copyBlob(ctx context.Context, to io.Writer, blob v1.Descriptor) error {
	remote, err := s.puller.Layer(ctx, s.repository.Digest(blob.Digest.String()))
	if err != nil {
		return err
	}
	content, err := remote.Compressed()
	if err != nil {
		return err
	}
	defer content.Close()
	// The reader checks the digest at its end, which the extra byte lets it reach.
	size, err := io.Copy(to, io.LimitReader(content, blob.Size+1))
	if err == nil && size != blob.Size {
		err = fmt.Errorf("the content does not have the %d bytes that the manifest gives", blob.Size)
	}
	return err
}
