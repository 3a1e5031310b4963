package assemble

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/debs"
)

// hostFile is a file of this machine that goes into the bundle.
type hostFile struct {
	name, source string
	mode         fs.FileMode
}

// firmware is what microvm loads to boot an ELF kernel with ACPI, and a PC to boot by BIOS.
var firmware = []string{"bios-microvm.bin", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin", "bios-256k.bin", "vgabios-ramfb.bin"}

// unpackUEFI takes the build of OVMF that is one file, and needs no flash.
func unpackUEFI(ctx context.Context) (hostFile, error) {
	root, err := debs.Unpack(ctx, "ovmf")
	if err != nil {
		return hostFile{}, fmt.Errorf("unpack the UEFI firmware: %w", err)
	}
	return hostFile{bundle.UEFI, filepath.Join(root, "usr/share/ovmf/OVMF.fd"), 0o644}, nil
}

// unpackSuite returns a suite's lists, and the root of its programs. No suite has none.
func unpackSuite(ctx context.Context, suite string) (source debs.Source, roots []string, err error) {
	if suite == "" {
		return source, nil, nil
	}
	if source, err = debs.Suite(ctx, suite); err != nil {
		return source, nil, err
	}
	root, err := source.UnpackWithLibraries(ctx, "qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "e2fsprogs")
	if err != nil {
		return source, nil, fmt.Errorf("unpack the QEMU of %s: %w", suite, err)
	}
	if _, ok := firstExisting(root, filepath.Base(bundle.QEMU), "usr/bin"); !ok {
		return source, nil, fmt.Errorf("%s has no package qemu-system-x86", suite)
	}
	return source, []string{root}, nil
}

// findPrograms lists QEMU, mke2fs and all that they load. It looks under roots, then on this machine.
func findPrograms(roots []string) ([]hostFile, error) {
	qemu, err := findProgram(roots, filepath.Base(bundle.QEMU), "qemu-system-x86")
	if err != nil {
		return nil, err
	}
	mke2fs, err := findProgram(roots, filepath.Base(bundle.Mke2fs), "e2fsprogs")
	if err != nil {
		return nil, err
	}
	files := []hostFile{{bundle.QEMU, qemu, 0o755}, {bundle.Mke2fs, mke2fs, 0o755}}
	prefix := filepath.Dir(filepath.Dir(qemu))

	// Some builds of QEMU have the emulator built in, and no such module.
	const emulator = "accel-tcg-x86_64.so"
	if source, ok := firstExisting(prefix, emulator, "lib/x86_64-linux-gnu/qemu", "lib/qemu"); ok {
		files = append(files, hostFile{filepath.Join(bundle.QEMUModulesDir, emulator), source, 0o644})
	}
	for _, program := range slices.Clone(files) {
		libraries, err := debs.Libraries(program.source, roots...)
		if err != nil {
			return nil, err
		}
		for _, library := range libraries {
			name := filepath.Join(bundle.LibraryDir, filepath.Base(library.Path))
			if !slices.ContainsFunc(files, func(f hostFile) bool { return f.name == name }) {
				files = append(files, hostFile{name, library.Source, 0o755})
			}
		}
	}
	for _, name := range firmware {
		source, ok := firstExisting(prefix, name, "share/qemu", "share/seabios")
		if !ok {
			source, ok = firstExisting("/usr", name, "share/seabios")
		}
		if !ok {
			return nil, fmt.Errorf("QEMU's firmware %s is missing: install qemu-system-data and seabios", name)
		}
		files = append(files, hostFile{filepath.Join(bundle.FirmwareDir, name), source, 0o644})
	}
	return files, nil
}

// findProgram prefers the distribution's program to another on PATH, whose libraries may be anywhere.
func findProgram(roots []string, name, fromPackage string) (string, error) {
	for _, root := range append(slices.Clone(roots), "/") {
		if path, ok := firstExisting(root, name, "usr/bin", "usr/sbin", "sbin"); ok {
			return filepath.EvalSymlinks(path)
		}
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("%s is missing: install %s", name, fromPackage)
	}
	return filepath.EvalSymlinks(path)
}

func firstExisting(prefix, name string, dirs ...string) (string, bool) {
	for _, dir := range dirs {
		path := filepath.Join(prefix, dir, name)
		if _, err := os.Stat(path); err == nil {
			return path, true
		}
	}
	return "", false
}

var qemuVersion = regexp.MustCompile(`version (\d+\.\d+\S*)`)

// addPrograms copies the files into dir, and returns the version that the copy of QEMU reports.
func addPrograms(ctx context.Context, dir string, files []hostFile) (string, error) {
	for _, file := range files {
		content, err := os.ReadFile(file.source)
		if err != nil {
			return "", err
		}
		path := filepath.Join(dir, file.name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, content, file.mode)); err != nil {
			return "", err
		}
	}
	out, err := exec.CommandContext(ctx, filepath.Join(dir, bundle.Loader),
		"--library-path", filepath.Join(dir, bundle.LibraryDir), filepath.Join(dir, bundle.QEMU), "--version").CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("run the bundle's QEMU: %w: %s", err, strings.TrimSpace(string(out)))
	}
	version := qemuVersion.FindSubmatch(out)
	if version == nil {
		return "", fmt.Errorf("no version in QEMU's answer %q", out)
	}
	return string(version[1]), nil
}
