package qemu

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/qemu/process"
)

// The files in a VM's directory. The caller may keep others there.
const (
	recordFile    = "qemu.json"
	spareFile     = "qemu.spare.json"
	diskFile      = "disk.ext4"
	consoleFile   = "console.log"
	monitorSocket = "qmp.sock"
	agentSocket   = "agent.sock"
	consoleSocket = "console.sock"
	diskSocket    = "disk.sock"
)

var errNewerFormat = errors.New("a newer vmpool wrote it")

// versioned begins every stored format of this package.
type versioned struct {
	Version int `json:"version"`
}

var currentVersion = versioned{Version: 1}

// record is all that it takes to find a VM again, to free what it holds, and to make another QEMU
// that could take over its state. It is written before QEMU starts, and again once the VM runs.
type record struct {
	versioned
	// Checksum is that of the file with blankChecksum in its place. It is set only there.
	Checksum string `json:"checksum,omitempty"`
	ID       string `json:"id"`
	Shape    shape  `json:"shape"`
	// PC is nil for a microVM.
	PC *PC `json:"pc,omitempty"`
	// DiskBytes is the size that the writable disk had when QEMU got it.
	DiskBytes int64 `json:"diskBytes,omitempty"`
	// Bundle, Template and Base are digests, and keep what they name from being collected.
	Bundle   string `json:"bundle"`
	Template string `json:"template,omitempty"`
	// Base is set if the VM maps a base in its template's place.
	Base string `json:"base,omitempty"`
	// Snapshot is the manifest that the VM was restored from, which may be gone.
	Snapshot string `json:"snapshot,omitempty"`

	BootID  string   `json:"bootID"`
	UID     uint32   `json:"uid"`
	Cgroups []string `json:"cgroups"`
	// Process is nil until the VM runs.
	Process *process.ID `json:"process,omitempty"`
	// Images fill the slots from firstImageSlot.
	Images []imageDisk `json:"images,omitempty"`
	// ExtraDisks fill the slots from the last.
	ExtraDisks []extraDisk `json:"extraDisks,omitempty"`
}

type imageDisk struct {
	Path       string `json:"path"`
	Filesystem string `json:"filesystem"`
}

func (r record) imagePaths() []string {
	paths := make([]string, len(r.Images))
	for i, image := range r.Images {
		paths[i] = image.Path
	}
	return paths
}

const blankChecksum = "00000000"

// readRecord turns to the spare when the record is damaged. When both are, and no QEMU is there, it
// is as if there had been no VM.
func readRecord(dir string) (record, error) {
	r, err := readChecked(filepath.Join(dir, recordFile))
	if err == nil || errors.Is(err, errNewerFormat) {
		return r, err
	}
	if spare, spareErr := readChecked(filepath.Join(dir, spareFile)); spareErr == nil {
		return spare, nil
	}
	if _, unread := errors.AsType[*fs.PathError](err); !unread && deserted(dir) {
		return record{}, fmt.Errorf("%w, and its VM has ended: %w", err, fs.ErrNotExist)
	}
	return record{}, err
}

func readChecked(path string) (r record, err error) {
	content, err := os.ReadFile(path)
	if err == nil {
		err = decodeJSON(path, content, &r)
	}
	if err == nil && r.Checksum != "" && r.Checksum != checksum(bytes.Replace(content, []byte(r.Checksum), []byte(blankChecksum), 1)) {
		err = fmt.Errorf("%s has the wrong checksum", path)
	}
	r.Checksum = ""
	return r, err
}

func checksum(content []byte) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE(content)) }

func (r record) write(dir string) error {
	r.Checksum = blankChecksum
	content, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	content = append(content, '\n')
	content = bytes.Replace(content, []byte(blankChecksum), []byte(checksum(content)), 1)
	// The spare comes first, so that it is never the older. It matters only while QEMU runs, so it is
	// not flushed.
	_ = os.WriteFile(filepath.Join(dir, spareFile), content, 0o600)
	return atomicfile.Write(filepath.Join(dir, recordFile), content, 0o600)
}

func readJSON[T any](path string, into *T) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return decodeJSON(path, content, into)
}

func decodeJSON[T any](path string, content []byte, into *T) error {
	var header versioned
	if err := json.Unmarshal(content, &header); err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	if header.Version > currentVersion.Version {
		return fmt.Errorf("%s has version %d, and this build reads only %d: %w", path, header.Version, currentVersion.Version, errNewerFormat)
	}
	if header.Version < 1 {
		return fmt.Errorf("%s has no version", path)
	}
	if err := json.Unmarshal(content, into); err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	return nil
}

func writeJSON[T any](path string, value T) error {
	content, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(path, append(content, '\n'), 0o600)
}

// linkTo returns the link for a VM's directory, which need not exist, and its target. That is
// relative, so that it holds wherever the state directory is mounted.
func (s layout) linkTo(dir string) (link, target string, err error) {
	from, err := filepath.EvalSymlinks(s.links())
	if err != nil {
		return "", "", err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return "", "", err
	}
	resolved, err := filepath.EvalSymlinks(dir)
	if errors.Is(err, fs.ErrNotExist) {
		resolved, err = filepath.EvalSymlinks(filepath.Dir(dir))
		resolved = filepath.Join(resolved, filepath.Base(dir))
	}
	if err != nil {
		return "", "", err
	}
	target, err = filepath.Rel(from, resolved)
	return filepath.Join(s.links(), fmt.Sprintf("%.16x", sha256.Sum256([]byte(target)))), target, err
}

func (s layout) register(dir string) error {
	link, target, err := s.linkTo(dir)
	if err != nil {
		return err
	}
	if err := os.Symlink(target, link); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return atomicfile.Sync(s.links())
}

// registered returns the links to all VMs' directories. Some may lead nowhere.
func (s layout) registered() ([]string, error) { return children(s.links()) }

func children(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	paths := make([]string, len(entries))
	for i, entry := range entries {
		paths[i] = filepath.Join(dir, entry.Name())
	}
	return paths, unlessMissing(err)
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
