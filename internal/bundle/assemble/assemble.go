// Package assemble builds a bundle on Debian or Ubuntu, from the machine's QEMU and e2fsprogs and
// the distribution's kernel package. The same inputs give the same bytes.
package assemble

import (
	"cmp"
	"context"
	"crypto/sha256"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/version"
)

// recipeVersion is part of the cache's key. Raise it when the same inputs are to give other bytes.
const recipeVersion = 4

// Options says what to build.
type Options struct {
	// Guest is the static program that becomes PID 1.
	Guest string
	// GuestVersion is that program's version. Empty means this build's.
	GuestVersion string
	// Out is the bundle's directory. A bundle that is there is replaced, unless it is the same.
	Out string
	// KernelPackage is a kernel package or metapackage. Empty means the distribution's for VMs.
	KernelPackage string
	// Suite, such as bookworm-backports, is where QEMU and the kernel come from. Empty means the
	// installed QEMU, and the machine's package lists.
	Suite string
}

// Build makes a bundle. All but the initrd is cached, so a changed guest costs little.
func Build(ctx context.Context, options Options) (*bundle.Bundle, error) {
	if runtime.GOARCH != "amd64" {
		return nil, fmt.Errorf("QEMU's microvm machine needs amd64, and this machine is %s", runtime.GOARCH)
	}
	if err := checkReplaceable(options.Out); err != nil {
		return nil, err
	}
	guest, err := readGuest(options.Guest)
	if err != nil {
		return nil, err
	}
	base, err := Base(ctx, options)
	if err != nil {
		return nil, err
	}
	staging, err := os.MkdirTemp("", "vmpool-bundle")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(staging)
	staged, err := stage(staging, base, guest, cmp.Or(options.GuestVersion, version.Version))
	if err != nil {
		return nil, err
	}
	if current, err := bundle.Open(options.Out); err == nil && current.Digest == staged.Digest && current.Whole() {
		return current, nil
	}
	if err := staged.CopyTo(filepath.Clean(options.Out)); err != nil {
		return nil, err
	}
	return bundle.Open(options.Out)
}

// checkReplaceable keeps a mistyped path from costing anyone their files.
func checkReplaceable(out string) error {
	if out == "" {
		return errors.New("no directory is given for the bundle")
	}
	entries, err := os.ReadDir(out)
	if errors.Is(err, fs.ErrNotExist) || err == nil && len(entries) == 0 {
		return nil
	}
	if existing, err := bundle.Open(out); err != nil || existing.KernelRelease == "" {
		return fmt.Errorf("%s exists and is not a bundle that this build can replace", out)
	}
	return nil
}

func readGuest(path string) ([]byte, error) {
	program, err := elf.Open(path)
	if err != nil {
		return nil, fmt.Errorf("read the guest program %s: %w", path, err)
	}
	defer program.Close()
	dynamic := slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
	if dynamic || program.Machine != elf.EM_X86_64 {
		return nil, fmt.Errorf("%s is not a static amd64 program: build it with CGO_ENABLED=0 GOARCH=amd64", path)
	}
	return os.ReadFile(path)
}

// Base returns a cached bundle whose initrd has the modules but no guest.
func Base(ctx context.Context, options Options) (*bundle.Bundle, error) {
	source, roots, err := unpackSuite(ctx, options.Suite)
	if err != nil {
		return nil, err
	}
	programs, err := findPrograms(roots)
	if err != nil {
		return nil, err
	}
	uefi, err := unpackUEFI(ctx)
	if err != nil {
		return nil, err
	}
	programs = append(programs, uefi)
	kernelRoot, err := unpackKernel(ctx, source, options.KernelPackage)
	if err != nil {
		return nil, err
	}
	identity := sha256.New()
	fmt.Fprintln(identity, recipeVersion, filepath.Base(kernelRoot))
	for _, file := range programs {
		info, err := os.Stat(file.source)
		if err != nil {
			return nil, err
		}
		fmt.Fprintln(identity, file.name, info.Size(), info.ModTime().UnixNano())
	}
	dir, err := debs.Cached(ctx, fmt.Sprintf("bundle-base/%x", identity.Sum(nil)[:8]), func(dir string) error {
		manifest := bundle.Manifest{Architecture: "amd64"}
		if manifest.QEMUVersion, err = addPrograms(ctx, dir, programs); err != nil {
			return err
		}
		if manifest.KernelRelease, err = addKernel(dir, kernelRoot); err != nil {
			return err
		}
		if manifest.Files, err = describeAll(dir); err != nil {
			return err
		}
		return bundle.WriteManifest(dir, manifest)
	})
	if err != nil {
		return nil, err
	}
	return bundle.Open(dir)
}

func describeAll(dir string) (files []bundle.File, err error) {
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		file, err := bundle.Describe(dir, strings.TrimPrefix(path, dir+"/"))
		files = append(files, file)
		return err
	})
	return files, err
}

// stage makes dir a bundle of links to the base's files, with an initrd that also has the guest.
func stage(dir string, base *bundle.Bundle, guest []byte, guestVersion string) (*bundle.Bundle, error) {
	manifest := base.Manifest
	manifest.AgentVersion, manifest.AgentProtocol = guestVersion, guestlink.ProtocolVersion
	manifest.Files = slices.Clone(manifest.Files)
	for i, file := range manifest.Files {
		path := filepath.Join(dir, file.Path)
		if file.Path != bundle.Initrd {
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.Symlink(base.Path(file.Path), path)); err != nil {
				return nil, err
			}
			continue
		}
		modules, err := os.ReadFile(base.Path(file.Path))
		if err != nil {
			return nil, err
		}
		// The kernel unpacks archives that follow each other into one tree.
		var archive cpio
		archive.add("init", cpioFile|0o755, guest)
		if err := os.WriteFile(path, append(modules, archive.finish()...), 0o644); err != nil {
			return nil, err
		}
		if manifest.Files[i], err = bundle.Describe(dir, file.Path); err != nil {
			return nil, err
		}
	}
	if err := bundle.WriteManifest(dir, manifest); err != nil {
		return nil, err
	}
	return bundle.Open(dir)
}
