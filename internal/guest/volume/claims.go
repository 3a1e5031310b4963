package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/system"
)

// Claims is the pod's persistent volumes. It is for one goroutine.
type Claims struct {
	disks system.Disks
	dir   string
	// ready is by the volume's name.
	ready   map[string]claim
	flushed bool
}

type claim struct {
	node  string
	block bool
}

// NewClaims mounts file systems under dir, which must be the Set's memoryDir.
func NewClaims(disks system.Disks, dir string) *Claims {
	return &Claims{disks: disks, dir: dir, ready: map[string]claim{}}
}

// Ensure readies the claim that has this index among the pod's. It never formats a disk.
func (c *Claims) Ensure(index int, volume *podv1.Volume, fsGroup *uint32) error {
	if _, done := c.ready[volume.Name]; done {
		return nil
	}
	node, err := c.disks.Node(guestv1.ClaimSlot(index))
	if err != nil {
		return err
	}
	spec := volume.GetClaim()
	if spec.Block {
		err = offerDevice(node, spec, fsGroup)
	} else {
		err = mountClaim(node, filepath.Join(c.dir, volume.Name), spec, fsGroup)
	}
	if err == nil {
		c.ready[volume.Name] = claim{node: node, block: spec.Block}
	}
	return err
}

func offerDevice(node string, spec *podv1.Claim, fsGroup *uint32) error {
	device, err := os.Open(node)
	if err != nil {
		return err
	}
	defer device.Close()
	if spec.ReadOnly {
		if err := unix.IoctlSetPointerInt(int(device.Fd()), unix.BLKROSET, 1); err != nil {
			return fmt.Errorf("make it read-only: %w", err)
		}
	}
	if fsGroup != nil {
		if err := device.Chown(-1, int(*fsGroup)); err != nil {
			return err
		}
	}
	return device.Chmod(0o660)
}

func mountClaim(node, dir string, spec *podv1.Claim, fsGroup *uint32) error {
	// Zeroing inode tables would fill in the sparse file, and discarding gives space back to it.
	if err := system.Mount(node, dir, "ext4", 0, "noinit_itable,discard,errors=remount-ro"); err != nil {
		return err
	}
	err := system.Mount("", dir, "", unix.MS_SHARED, "")
	if err == nil && fsGroup != nil && !spec.ReadOnly {
		err = giveToGroup(dir, *fsGroup, spec.GroupOnRootMismatch)
	}
	if err != nil {
		return errors.Join(err, unix.Unmount(dir, 0))
	}
	return nil
}

// giveToGroup does as a kubelet does. A directory comes after its content, so that the top one
// matches only once all is done.
func giveToGroup(path string, group uint32, unlessMatching bool) error {
	var stat unix.Stat_t
	if err := unix.Lstat(path, &stat); err != nil {
		return &fs.PathError{Op: "lstat", Path: path, Err: err}
	}
	kind, wanted := stat.Mode&unix.S_IFMT, stat.Mode|0o660
	if kind == unix.S_IFDIR {
		wanted |= unix.S_ISGID | 0o110
	}
	matches := stat.Gid == group && stat.Mode == wanted
	if kind == unix.S_IFDIR && (!matches || !unlessMatching) {
		entries, err := os.ReadDir(path)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if err := giveToGroup(filepath.Join(path, entry.Name()), group, false); err != nil {
				return err
			}
		}
	}
	if matches {
		return nil
	}
	if err := os.Lchown(path, -1, int(group)); err != nil || kind == unix.S_IFLNK {
		return err
	}
	return os.NewSyscallError("chmod", unix.Chmod(path, wanted&^unix.S_IFMT))
}

// Node returns the path of a claim's block device.
func (c *Claims) Node(name string) string { return c.ready[name].node }

// Numbers returns the device numbers of the block claims that a container asks for.
func (c *Claims) Numbers(devices []*podv1.Device) (numbers []uint64, _ error) {
	for _, device := range devices {
		if !c.ready[device.Volume].block {
			return nil, fmt.Errorf("volume %q is no block device, and cannot be in volumeDevices", device.Volume)
		}
		var stat unix.Stat_t
		if err := unix.Stat(c.Node(device.Volume), &stat); err != nil {
			return nil, fmt.Errorf("volume %q: %w", device.Volume, err)
		}
		numbers = append(numbers, stat.Rdev)
	}
	return numbers, nil
}

// Sync puts all that the pod has written so far on its disks. When ctx ends first, that goes on unseen.
func (c *Claims) Sync(ctx context.Context) error {
	if len(c.ready) == 0 {
		return nil
	}
	done := make(chan error, 1)
	go func(ready map[string]claim) {
		var err error
		for name, claim := range ready {
			if claim.block {
				err = errors.Join(err, withFile(claim.node, unix.Fsync))
			} else {
				err = errors.Join(err, withFile(filepath.Join(c.dir, name), unix.Syncfs))
			}
		}
		done <- err
	}(maps.Clone(c.ready))
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Flush is Sync for a pod whose containers have ended for good.
func (c *Claims) Flush() error {
	if c.flushed {
		return nil
	}
	c.flushed = true
	err := c.Sync(context.Background())
	for name, claim := range c.ready {
		if !claim.block {
			// This only spares the next pod a replay of the journal.
			_ = unix.Unmount(filepath.Join(c.dir, name), unix.MNT_DETACH)
		}
	}
	return err
}

func withFile(path string, flush func(fd int) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := flush(int(file.Fd())); err != nil {
		return &fs.PathError{Op: "flush", Path: path, Err: err}
	}
	return nil
}
