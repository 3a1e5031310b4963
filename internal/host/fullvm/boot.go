package fullvm

import (
	"crypto/ed25519"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/crypto/ssh"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/diskimage"
	"github.com/vmpool/vmpool/internal/guest/lifecycle"
	"github.com/vmpool/vmpool/internal/image/rootfs"
	"github.com/vmpool/vmpool/internal/qemu"
)

const notesVersion = 1

var errNoContainers = errors.New("a full VM runs no containers")

// notes is what is settled at a VM's first boot, and goes wherever its disk goes.
type notes struct {
	Version int `json:"version"`
	// SSHSeed makes the key that an exec logs in with. The guest sees only its public half.
	SSHSeed []byte `json:"sshSeed"`
	// File is the name, in the image cache, of what the disk is an overlay of.
	File string `json:"file"`
	// Reference is that image as the pod named it, and Name and ID what it turned out to be.
	Reference string `json:"reference"`
	Name      string `json:"name"`
	ID        string `json:"id"`
}

func (n *notes) signer() (ssh.Signer, error) {
	return ssh.NewSignerFromKey(ed25519.NewKeyFromSeed(n.SSHSeed))
}

func parseNotes(content []byte) (*notes, error) {
	n := &notes{}
	switch err := json.Unmarshal(content, n); {
	case n.Version > notesVersion:
		return nil, fmt.Errorf("the VM's %s has version %d, and this hostd reads only %d", qemu.NotesFile, n.Version, notesVersion)
	case err != nil || n.Version < 1 || len(n.SSHSeed) != ed25519.SeedSize || !filepath.IsLocal(n.File) || n.File != filepath.Base(n.File):
		return nil, fmt.Errorf("the VM's %s is damaged", qemu.NotesFile)
	}
	return n, nil
}

// readNotes returns fs.ErrNotExist for a VM that has never booted.
func (v *vm) readNotes() (*notes, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.notes != nil {
		return v.notes, nil
	}
	content, err := os.ReadFile(filepath.Join(v.blueprint.Dir, qemu.NotesFile))
	if err == nil {
		v.notes, err = parseNotes(content)
	}
	return v.notes, err
}

func (v *vm) forgetNotes() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.notes = nil
	_ = os.Remove(filepath.Join(v.blueprint.Dir, qemu.NotesFile)) // At worst the image is kept.
}

// ensurePC starts the VM's QEMU, unless it has one. It needs acting.
func (v *vm) ensurePC(pod *podv1.Pod, step lifecycle.Start) (PC, error) {
	if step.Container != pod.Containers[0] {
		return nil, errNoContainers
	}
	if pc, err := v.booted(); err == nil {
		return pc, nil
	}
	v.mu.Lock()
	image := v.images[step.Image.Disk.Slot]
	v.mu.Unlock()
	own, err := v.readNotes()
	first := errors.Is(err, fs.ErrNotExist)
	if first {
		own = &notes{
			Version: notesVersion, SSHSeed: make([]byte, ed25519.SeedSize), File: filepath.Base(image.path),
			Reference: step.Container.Image.Reference, Name: step.Image.Name, ID: step.Image.Id,
		}
		_, _ = rand.Read(own.SSHSeed) // It never fails.
	} else if err != nil {
		return nil, err
	}
	// The pod has that file pinned, even if its tag has been pulled anew since.
	image.path = filepath.Join(filepath.Dir(image.path), own.File)
	base, err := findBase(image.path, pod.Machine.DiskBytes)
	if err != nil {
		return nil, err
	}
	if first {
		if err := v.writeFiles(pod, own); err != nil {
			return nil, err
		}
	}
	boot := pod.Machine.DiskBoot
	hardware := qemu.PC{UEFI: boot.Firmware == podv1.DiskBoot_FIRMWARE_UEFI, Windows: boot.Profile == podv1.DiskBoot_PROFILE_WINDOWS, Base: base}
	pc, err := v.blueprint.Launch(v.attended, hardware, image.path, image.filesystem)
	if err != nil && first {
		// The guest has not run, so another image may yet take this one's place.
		v.forgetNotes()
	}
	if err != nil {
		return nil, err
	}
	v.blueprint.Release()
	v.take(pc)
	return pc, nil
}

// writeFiles writes the notes last, since they say that the rest is there.
func (v *vm) writeFiles(pod *podv1.Pod, own *notes) error {
	dir := v.blueprint.Dir
	signer, err := own.signer()
	if err := errors.Join(err, os.MkdirAll(dir, 0o700)); err != nil {
		return err
	}
	files, err := seedFiles(pod, signer.PublicKey())
	if err != nil {
		return err
	}
	if err := writeSeed(filepath.Join(dir, qemu.SeedFile), files); err != nil {
		return fmt.Errorf("write cloud-init's data: %w", err)
	}
	content, err := json.Marshal(own)
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, qemu.NotesFile), content, 0o600)
}

// findBase returns the disk in an image, if that can be booted within a size.
func findBase(imagePath string, diskBytes int64) (qemu.BaseDisk, error) {
	image, err := os.Open(imagePath)
	if err != nil {
		return qemu.BaseDisk{}, err
	}
	defer image.Close()
	offset, length, err := rootfs.LocateDisk(image)
	if err != nil {
		return qemu.BaseDisk{}, err
	}
	format, size, err := diskimage.Inspect(io.NewSectionReader(image, offset, length))
	if err == nil && size > diskBytes {
		const mib = 1 << 20
		err = fmt.Errorf("the image's disk has %dMi, and the VM's only %dMi: ask for that much ephemeral-storage", (size+mib-1)/mib, diskBytes/mib)
	}
	return qemu.BaseDisk{Format: format, Offset: offset, Bytes: length}, err
}
