package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// The VM that follows a crash has the host's present agent, which finds the volumes that another
// release left on the disk. A release that lays them out anew writes its number into formatFile.
const (
	formatFile = "format"
	diskFormat = "1"
)

// checkDiskFormat takes a disk without the file for one of the first format.
func checkDiskFormat(dir string) error {
	content, err := os.ReadFile(filepath.Join(dir, formatFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if format := strings.TrimSpace(string(content)); err == nil && format != diskFormat {
		return fmt.Errorf("its format is version %.20q, and this agent reads version %s: upgrade hostd", format, diskFormat)
	}
	return err
}
