package devcluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vmpool/vmpool/internal/devcluster/supervisor"
)

const (
	// HostStateDir is where a host that is no node keeps its VMs, images and snapshots.
	HostStateDir = "/var/lib/vmpool"
	diskImage    = "/var/lib/vmpool.ext4"
	diskMount    = "/run/disk"
	fillerFile   = diskMount + "/filler"
	minDiskBytes = 64 << 20
)

// The loop device is freed with the machine's mounts, so none outlives the cluster. While the last boot's is
// left, mount would take it again, with its dead file system.
//
// The real machine's cache outlasts the host's power, so barriers would only cost time. With noauto_da_alloc,
// ext4 does not make up for a missing fsync before a rename.
const mountDiskScript = `PATH=$PATH:/usr/sbin:/sbin
image=$1 disk=$2 state=$3 size=$4 tries=0
[ -e "$image" ] || { truncate --size "$size" "$image" && mkfs.ext4 -q -m 0 -T default -E lazy_journal_init=1 "$image"; }
while [ -n "$(losetup --associated "$image")" ]; do
	[ $((tries += 1)) -le 100 ] || { echo "a file on the disk is still open since the last boot"; exit 1; }
	sleep 0.1
done
mkdir -p "$disk" "$state"
mount -o loop,noinit_itable,nobarrier,noauto_da_alloc,errors=remount-ro "$image" "$disk"
mkdir -p "$disk/state" "$disk/log"
sync "$disk"
mount --bind "$disk/state" "$state"
mount --bind "$disk/log" /var/log`

func mountDiskCommand(size int64) []string {
	return []string{"/bin/sh", "-ec", mountDiskScript, "sh", diskImage, diskMount, HostStateDir, strconv.FormatInt(size, 10)}
}

func diskBytes(size string) (int64, error) {
	quantity, err := resource.ParseQuantity(size)
	if err != nil || quantity.Value() < minDiskBytes {
		return 0, fmt.Errorf("the disk's size is %q; give a quantity of at least 64Mi, such as 2Gi", size)
	}
	return quantity.Value(), nil
}

// giveDisk puts a host's state and logs on a disk of its own, and returns the argument that suits hostd to it.
func giveDisk(host *supervisor.Machine, size string) (reserve string, err error) {
	bytes, err := diskBytes(size)
	host.Tags["disk"], host.BootCommand, host.Volatile = size, mountDiskCommand(bytes), diskMount
	// hostd's default reserve is more than such a disk has.
	return fmt.Sprintf("--reserve-disk=%d", bytes/4), err
}

// AddHostWithDisk is AddOutsideHost for a host whose state and logs are on a file system of its own, which
// FillDisk can fill, and which loses unsynced writes with the power. The size is a Kubernetes quantity.
func (c *Cluster) AddHostWithDisk(ctx context.Context, pool, size string, hostdArgs ...string) (string, error) {
	if _, err := diskBytes(size); err != nil {
		return "", err
	}
	return c.addHost(ctx, pool, func(ctx context.Context, machine supervisor.Machine) error {
		machine.Tags["disk"] = size
		return c.startOutsideHost(ctx, machine, hostdArgs)
	})
}

// FillDisk takes all but about leave bytes of the disk of a host that has its own. Leaving
// less than a snapshot needs makes a save fail part of the way through.
func (c *Cluster) FillDisk(ctx context.Context, name string, leave int64) error {
	if leave < 0 {
		return fmt.Errorf("cannot leave %d bytes free", leave)
	}
	path, err := c.fillerOf(ctx, name)
	if err != nil {
		return err
	}
	if err := fill(path, leave); err != nil {
		return fmt.Errorf("fill the disk of %s: %w", name, err)
	}
	return nil
}

func fill(path string, leave int64) error {
	filler, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer filler.Close()
	// Blocks that were just freed count as free only after the journal's next commit.
	if err := unix.Syncfs(int(filler.Fd())); err != nil {
		return err
	}
	var disk unix.Statfs_t
	if err := unix.Statfs(filepath.Dir(path), &disk); err != nil {
		return err
	}
	info, err := filler.Stat()
	if err != nil {
		return err
	}
	excess := int64(disk.Bavail)*disk.Bsize - leave
	if excess <= 0 {
		return nil
	}
	// The filler's own extents take room too, so it may find the disk full just before its end.
	if err := unix.Fallocate(int(filler.Fd()), 0, info.Size(), excess); err != nil && !errors.Is(err, unix.ENOSPC) {
		return err
	}
	return filler.Sync() // so that it outlasts the power
}

// FreeDisk undoes FillDisk.
func (c *Cluster) FreeDisk(ctx context.Context, name string) error {
	path, err := c.fillerOf(ctx, name)
	if err != nil {
		return err
	}
	filler, err := os.OpenFile(path, os.O_WRONLY|os.O_TRUNC, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(filler.Sync(), filler.Close())
}

func (c *Cluster) fillerOf(ctx context.Context, name string) (string, error) {
	host, err := c.find(ctx, RoleHost, name)
	if err != nil {
		return "", err
	}
	if host.status.Tags["disk"] == "" {
		return "", fmt.Errorf("%s shares the real machine's disk: use `up --host-disk 32Gi` or `host add --disk 32Gi`", name)
	}
	return c.Path(ctx, name, fillerFile)
}
