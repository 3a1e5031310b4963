package devcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Damage is what a failing disk does to a file.
type Damage string

// The kinds of damage.
const (
	// DamageTorn keeps the first half.
	DamageTorn Damage = "torn"
	// DamageFlipped changes one bit in the middle.
	DamageFlipped Damage = "flipped"
	// DamageEmptied keeps nothing.
	DamageEmptied Damage = "emptied"
)

// recordPatterns match the records in a host's state directory.
var recordPatterns = []string{"fence", "pods/*/*", "tombstones/*", "snapshots/*", "keeper/record.*"}

// Records lists the records of a host that is on, by their paths under HostStateDir.
func (c *Cluster) Records(ctx context.Context, host string) ([]string, error) {
	root, err := c.stateDirOf(ctx, host)
	if err != nil {
		return nil, err
	}
	var records []string
	for _, pattern := range recordPatterns {
		paths, err := filepath.Glob(filepath.Join(root, pattern))
		if err != nil {
			return nil, err
		}
		for _, path := range paths {
			// A hidden name is that of a write in progress.
			if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && !strings.HasPrefix(info.Name(), ".") {
				records = append(records, strings.TrimPrefix(path, root+"/"))
			}
		}
	}
	return records, nil
}

// DamageFile spoils a file under HostStateDir on a host that is on. hostd reads its records only when it starts.
func (c *Cluster) DamageFile(ctx context.Context, host, path string, how Damage) error {
	if kinds := []Damage{DamageTorn, DamageFlipped, DamageEmptied}; !slices.Contains(kinds, how) {
		return fmt.Errorf("there is no damage %q; give one of %v", how, kinds)
	}
	root, err := c.stateDirOf(ctx, host)
	if err != nil {
		return err
	}
	if err := damage(root, path, how); err != nil {
		return fmt.Errorf("damage %s on %s: %w", path, host, err)
	}
	return nil
}

func damage(dir, path string, how Damage) error {
	// An absolute link would otherwise lead to the real machine's files.
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	file, err := root.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() == 0 {
		return errors.New("it is empty")
	}
	middle := info.Size() / 2
	switch how {
	case DamageTorn:
		err = file.Truncate(middle)
	case DamageEmptied:
		err = file.Truncate(0)
	case DamageFlipped:
		spot := make([]byte, 1)
		if _, err = file.ReadAt(spot, middle); err == nil {
			_, err = file.WriteAt([]byte{spot[0] ^ 1}, middle)
		}
	}
	return errors.Join(err, file.Sync())
}

func (c *Cluster) stateDirOf(ctx context.Context, host string) (string, error) {
	if _, err := c.find(ctx, RoleHost, host); err != nil {
		return "", err
	}
	return c.Path(ctx, host, HostStateDir)
}
