// Package bundle describes what a VM runs on: QEMU with its libraries and firmware, a kernel, an
// initrd and a disk of modules. A bundle is a directory of regular files, named by the digest of
// its manifest. Package assemble builds one.
package bundle

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// The files of a bundle, relative to its directory.
const (
	QEMU           = "bin/qemu-system-x86_64"
	Mke2fs         = "bin/mke2fs"
	LibraryDir     = "lib"
	Loader         = "lib/ld-linux-x86-64.so.2"
	QEMUModulesDir = "lib/qemu"
	FirmwareDir    = "firmware"
	UEFI           = "firmware/OVMF.fd"
	Kernel         = "vmlinux"
	Initrd         = "initrd"
	ModulesDisk    = "modules.erofs"
	ManifestFile   = "manifest.json"
)

// ModulesFilesystem is the file system of ModulesDisk.
const ModulesFilesystem = "erofs"

// StandInProgram exits at once. The modules disk is also an image that has only this program, with
// which a warm VM rehearses a pod's start.
const StandInProgram = "/bin/true"

const formatVersion = 1

// Manifest lists a bundle's content.
type Manifest struct {
	Version       int    `json:"version"`
	Architecture  string `json:"architecture"`
	QEMUVersion   string `json:"qemuVersion"`
	KernelRelease string `json:"kernelRelease"`
	AgentVersion  string `json:"agentVersion,omitempty"`
	// AgentProtocol is the version of the guest link that the agent speaks.
	AgentProtocol uint32 `json:"agentProtocol,omitempty"`
	Files         []File `json:"files"`
}

// File is one file of a bundle.
type File struct {
	Path       string `json:"path"`
	Size       int64  `json:"size"`
	SHA256     string `json:"sha256"`
	Executable bool   `json:"executable,omitempty"`
}

// Bundle is a bundle on disk.
type Bundle struct {
	Manifest
	Dir string
	// Digest is the SHA-256 of the manifest, in hex.
	Digest string

	encoded []byte
}

// Path returns the place of one of the bundle's files.
func (b *Bundle) Path(name string) string { return filepath.Join(b.Dir, name) }

// Open reads a bundle's manifest. It does not check the files; Install does.
func Open(dir string) (*Bundle, error) {
	path := filepath.Join(dir, ManifestFile)
	encoded, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("no VM bundle at %s (`make build` makes one): %w", dir, err)
	}
	if err != nil {
		return nil, err
	}
	return parse(dir, encoded)
}

func parse(dir string, encoded []byte) (*Bundle, error) {
	path := filepath.Join(dir, ManifestFile)
	digest := sha256.Sum256(encoded)
	b := &Bundle{Dir: dir, Digest: hex.EncodeToString(digest[:]), encoded: encoded}
	err := json.Unmarshal(encoded, &b.Manifest)
	if b.Version > formatVersion {
		return nil, fmt.Errorf("%s has version %d, and this build reads only version %d", path, b.Version, formatVersion)
	}
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if b.Version < 1 {
		return nil, fmt.Errorf("%s has no version", path)
	}
	for _, file := range b.Files {
		if !filepath.IsLocal(file.Path) {
			return nil, fmt.Errorf("%s names %q, which is outside the bundle", path, file.Path)
		}
	}
	return b, nil
}

// Describe returns the manifest entry of the file at name in dir.
func Describe(dir, name string) (File, error) {
	file, err := os.Open(filepath.Join(dir, name))
	if err != nil {
		return File{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return File{}, err
	}
	hash := sha256.New()
	size, err := io.Copy(hash, file)
	return File{Path: name, Size: size, SHA256: hex.EncodeToString(hash.Sum(nil)), Executable: info.Mode()&0o100 != 0}, err
}

// WriteManifest makes dir a bundle.
func WriteManifest(dir string, manifest Manifest) error {
	manifest.Version = formatVersion
	encoded, err := json.MarshalIndent(manifest, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, ManifestFile), append(encoded, '\n'), 0o644)
}
