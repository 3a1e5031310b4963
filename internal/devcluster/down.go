package devcluster

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

// Down ends the cluster, running or crashed, and deletes all that it made. Other files in its directory stay.
func Down(dir Dir) error {
	lock, err := dir.lock()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer lock.Close()
	current, err := dir.load()
	if errors.Is(err, ErrNotRunning) {
		return nil
	} else if err != nil {
		return err
	}
	if err := erase(dir, current); err != nil {
		return err
	}
	if err := unix.Rmdir(string(dir)); err != nil && !errors.Is(err, unix.ENOTEMPTY) && !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENOTDIR) {
		return &fs.PathError{Op: "remove", Path: string(dir), Err: err}
	}
	return nil
}

// halt ends every process. Mounts and links go with their namespaces; only cgroups need removing.
func halt(dir Dir, current *state) error {
	if err := supervisor.Kill(string(dir)); err != nil {
		return err
	}
	return current.Cgroup.Remove()
}

func erase(dir Dir, current *state) error {
	if err := halt(dir, current); err != nil {
		return err
	}
	for _, entry := range ownEntries {
		if err := os.RemoveAll(dir.path(entry)); err != nil {
			return err
		}
	}
	return nil
}
