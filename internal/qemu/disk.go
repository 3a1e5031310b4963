package qemu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/bundle"
)

const partialSuffix = ".partial"

// openWritableDisk returns the disk in dir, which it first copies from a blank one if need be.
func (l *Launcher) openWritableDisk(ctx context.Context, dir string, size int64) (*os.File, error) {
	path := filepath.Join(dir, diskFile)
	if disk, err := os.OpenFile(path, os.O_RDWR, 0); !errors.Is(err, fs.ErrNotExist) {
		return disk, err
	}
	blank, err := l.openBlankDisk(ctx, size)
	if err != nil {
		return nil, err
	}
	defer blank.Close()
	if err := writeSparse(path+partialSuffix, blank, 0o600); err != nil {
		return nil, err
	}
	// The record's write, which comes before the guest's first, makes the name durable.
	if err := os.Rename(path+partialSuffix, path); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_RDWR, 0)
}

func (l *Launcher) openBlankDisk(ctx context.Context, size int64) (*os.File, error) {
	l.blankDisks.Lock()
	defer l.blankDisks.Unlock()
	path := filepath.Join(l.state.blankDisks(), fmt.Sprintf("%.16s-%d", l.bundle.Digest, size))
	if err := touch(path); err == nil {
		return os.Open(path)
	}
	formatted, err := os.CreateTemp(l.state.scratch(), "disk")
	if err != nil {
		return nil, err
	}
	defer os.Remove(formatted.Name())
	defer formatted.Close()
	// The guest's sectors are 512 bytes, and its blocks 4096.
	if err := formatted.Truncate(size &^ 4095); err != nil {
		return nil, err
	}
	if err := l.format(ctx, formatted.Name()); err != nil {
		return nil, err
	}
	// This drops the zeros that mke2fs wrote, so that no start has to read them.
	if err := writeSparse(path+partialSuffix, formatted, 0o400); err != nil {
		return nil, err
	}
	if err := atomicfile.Rename(path+partialSuffix, path); err != nil {
		return nil, err
	}
	return os.Open(path)
}

func (l *Launcher) format(ctx context.Context, path string) error {
	cmd := exec.CommandContext(ctx, l.bundle.Path(bundle.Loader), "--library-path", l.bundle.Path(bundle.LibraryDir),
		l.bundle.Path(bundle.Mke2fs), "-q", "-F", "-b", "4096", "-I", "256", "-i", "4096", "-m", "0",
		// Every feature is named, so that the machine's own defaults play no part. Backup superblocks
		// and room to grow would only be more to copy.
		"-O", "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,sparse_super,sparse_super2,large_file,huge_file,dir_nlink,extra_isize,uninit_bg",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,root_owner=0:0", path)
	cmd.Env = []string{"MKE2FS_CONFIG=" + os.DevNull}
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("mke2fs: %w: %s", err, bytes.TrimSpace(out))
	}
	return nil
}
