package assemble

import (
	"bytes"
	"compress/gzip"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/therootcompany/xz"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/debs"
)

// kernelPart matches the packages that hold one release's image or modules.
var kernelPart = regexp.MustCompile(`^linux-(image|binary|modules)-(unsigned-)?\d`)

func unpackKernel(ctx context.Context, source debs.Source, name string) (string, error) {
	if name == "" {
		release, _ := os.ReadFile("/etc/os-release") // Without it, apt says what is wrong.
		name = defaultKernelPackage(string(release))
	}
	var parts []string
	if kernelPart.MatchString(name) {
		parts = append(parts, name)
	}
	for queue := []string{name}; len(queue) > 0; queue = queue[1:] {
		dependencies, err := source.Dependencies(ctx, queue[0])
		if err != nil {
			return "", err
		}
		for _, dependency := range dependencies {
			if kernelPart.MatchString(dependency) && !slices.Contains(parts, dependency) {
				parts, queue = append(parts, dependency), append(queue, dependency)
			}
		}
	}
	if len(parts) == 0 {
		return "", fmt.Errorf("the package %s is no kernel and depends on none", name)
	}
	return source.Unpack(ctx, parts...)
}

func defaultKernelPackage(osRelease string) string {
	for line := range strings.Lines(osRelease) {
		if key, value, _ := strings.Cut(line, "="); (key == "ID" || key == "ID_LIKE") && strings.Contains(value, "ubuntu") {
			return "linux-image-virtual"
		}
	}
	return "linux-image-cloud-amd64"
}

// addKernel writes the kernel, the initrd's modules and the modules disk, and returns the release.
func addKernel(dir, root string) (string, error) {
	images, err := os.ReadDir(filepath.Join(root, "boot"))
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(images, func(e os.DirEntry) bool { return strings.HasPrefix(e.Name(), "vmlinuz-") })
	if i < 0 {
		return "", fmt.Errorf("no boot/vmlinuz-* in %s", root)
	}
	release := strings.TrimPrefix(images[i].Name(), "vmlinuz-")
	image, err := os.ReadFile(filepath.Join(root, "boot", images[i].Name()))
	if err != nil {
		return "", err
	}
	kernel, err := extractELF(image)
	if err != nil {
		return "", fmt.Errorf("unpack kernel %s: %w", release, err)
	}
	modulesDir, ok := firstExisting(root, release, "usr/lib/modules", "lib/modules")
	if !ok {
		return "", fmt.Errorf("no modules for kernel %s in %s", release, root)
	}
	modules, err := readModules(os.DirFS(modulesDir))
	if err != nil {
		return "", err
	}
	initrd, err := modules.bootArchive()
	if err != nil {
		return "", fmt.Errorf("kernel %s: %w", release, err)
	}
	return release, errors.Join(
		os.WriteFile(filepath.Join(dir, bundle.Kernel), kernel, 0o644),
		os.WriteFile(filepath.Join(dir, bundle.Initrd), initrd, 0o644),
		modules.writeDisk(filepath.Join(dir, bundle.ModulesDisk)))
}

// extractELF takes the kernel out of a bzImage, which spares each boot the decompression.
func extractELF(image []byte) ([]byte, error) {
	// Offsets in the header of the x86 boot protocol.
	const setupSectors, magic, payloadOffset, payloadLength = 0x1f1, 0x202, 0x248, 0x24c
	if len(image) < payloadLength+4 || string(image[magic:magic+4]) != "HdrS" {
		return nil, errors.New("it is not a bzImage")
	}
	start := (int(image[setupSectors])+1)*512 + int(binary.LittleEndian.Uint32(image[payloadOffset:]))
	end := start + int(binary.LittleEndian.Uint32(image[payloadLength:]))
	if end > len(image) || end-start < 4 {
		return nil, errors.New("it is cut short")
	}
	// Every payload ends with its unpacked size, which only in gzip is part of the format.
	payload := image[start:end]
	if !bytes.HasPrefix(payload, gzipMagic) {
		payload = payload[:len(payload)-4]
	}
	kernel, err := decompress(payload)
	if err != nil {
		return nil, err
	}
	if !bytes.HasPrefix(kernel, []byte(elf.ELFMAG)) {
		return nil, errors.New("its payload is not an ELF file in gzip, LZ4, xz or zstd")
	}
	return kernel, nil
}

var (
	gzipMagic = []byte("\x1f\x8b")
	lz4Magic  = []byte("\x02\x21\x4c\x18") // The legacy frame, which kernels use.
	xzMagic   = []byte("\xfd7zXZ\x00")
	zstdMagic = []byte("\x28\xb5\x2f\xfd")
)

// decompress returns data that is in no format it knows as it is.
func decompress(data []byte) ([]byte, error) {
	var reader io.Reader = bytes.NewReader(data)
	var err error
	switch {
	case bytes.HasPrefix(data, gzipMagic):
		reader, err = gzip.NewReader(reader)
	case bytes.HasPrefix(data, lz4Magic):
		reader = lz4.NewReader(reader)
	case bytes.HasPrefix(data, xzMagic):
		reader, err = xz.NewReader(reader, 1<<28)
	case bytes.HasPrefix(data, zstdMagic):
		var decoder *zstd.Decoder
		if decoder, err = zstd.NewReader(reader, zstd.WithDecoderConcurrency(1)); err == nil {
			defer decoder.Close()
			reader = decoder
		}
	default:
		return data, nil
	}
	if err != nil {
		return nil, err
	}
	return io.ReadAll(reader)
}
