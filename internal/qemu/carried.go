package qemu

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/snapshot"
)

// The files that a PC's owner puts in its directory. They go wherever it is saved or moved to, and
// must not change while it runs.
const (
	// SeedFile is the guest's read-only second disk.
	SeedFile = "seed.iso"
	// NotesFile is the owner's own.
	NotesFile = "notes.json"
)

const maxCarriedBytes = 32 * mib

var carriedNames = []string{SeedFile, NotesFile}

// carriedFiles has the content of each of carriedNames, or nothing for a microVM.
type carriedFiles [][]byte

func readCarried(dir string, r record) (files carriedFiles, err error) {
	if r.PC == nil {
		return nil, nil
	}
	for _, name := range carriedNames {
		content, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		files = append(files, content)
	}
	return files, nil
}

func (c carriedFiles) put(ctx context.Context, lease *snapshot.Lease) (files []*snapshotv1.File, err error) {
	for i, content := range c {
		file, err := lease.PutBytes(ctx, "vm/"+carriedNames[i], content)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	return files, nil
}

// planPC adds to a plan the hardware of a saved PC, and puts its files in place.
func (s savedVM) planPC(plan *launchPlan, spec Spec) error {
	if plan.pc = s.machine.PC; plan.pc == nil {
		return nil
	}
	if len(plan.images) != 1 {
		return errors.New("it is a PC without its one image disk")
	}
	if err := plan.pc.check(spec); err != nil {
		return err
	}
	for _, name := range carriedNames {
		content, err := s.read("vm/"+name, maxCarriedBytes)
		if err == nil {
			err = atomicfile.Write(filepath.Join(spec.Dir, name), content, 0o600)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
