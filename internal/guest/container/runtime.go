// Package container runs containers as containerd and runc would. The VM is the pod's sandbox, so
// they share its network, IPC and UTS namespaces, and get their own for mounts, PIDs and cgroups.
package container

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/cgroup"
	"github.com/vmpool/vmpool/internal/guest/spawn"
	"github.com/vmpool/vmpool/internal/guest/system"
	"github.com/vmpool/vmpool/internal/guest/volume"
)

const (
	// DiskDir is where the writable disk is mounted.
	DiskDir = "/disk"

	runsDir   = DiskDir + "/runs"
	imagesDir = "/run/images"
	// mountedVolumesDir has the volumes that are file systems of their own.
	mountedVolumesDir = "/run/volumes"
	// imageFilesDir is the directory of an image's disk that holds its files.
	imageFilesDir = "rootfs"
	// stagingDir is where a new root is mounted, in the namespace that is about to enter it.
	stagingDir = "/run/root"

	// The agent and the containers see these at the same paths.
	hostsFile    = "/etc/hosts"
	resolverFile = "/etc/resolv.conf"
	hostnameFile = "/etc/hostname"
	sharedMemory = "/dev/shm"
)

// Runtime starts the containers of the VM's pod. Only Cgroup and Volumes.Path may be used
// concurrently with its methods.
type Runtime struct {
	Cgroup  *cgroup.Pod
	Volumes *volume.Set
	Claims  *volume.Claims

	reaper *spawn.Reaper
	disks  system.Disks
	masks  masks
	// null is the agent's /dev/null. A container's own could be any device, which the agent may open.
	null        *os.File
	images      map[uint32]string // roots by slot
	diskMounted bool
	// attempts numbers directories and cgroups, which may outlast their run for a moment.
	attempts int
	// written is what the agent last put in each of the pod's files.
	written map[string]string
	pause   *spawn.Process
}

// NewRuntime does what is the same for every pod. Containers get memory bytes between them.
func NewRuntime(disks system.Disks, memory int64) (*Runtime, error) {
	pod, err := cgroup.NewPod(memory)
	if err != nil {
		return nil, err
	}
	for _, dir := range []string{stagingDir, filepath.Dir(hostsFile)} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return nil, err
		}
	}
	if err := system.Mount("shm", sharedMemory, "tmpfs", inert, "mode=1777,size=65536k"); err != nil {
		return nil, err
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	return &Runtime{
		null:    null,
		Cgroup:  pod,
		Volumes: volume.NewSet(DiskDir+"/volumes", mountedVolumesDir),
		Claims:  volume.NewClaims(disks, mountedVolumesDir),
		reaper:  spawn.NewReaper(),
		disks:   disks,
		masks:   findMasks(),
		images:  map[uint32]string{},
		written: map[string]string{},
	}, nil
}

// MountDisk mounts the writable disk, unless a rehearsal has, and clears what the containers of a
// crashed VM left on it.
func (r *Runtime) MountDisk(disk *guestv1.Disk) error {
	if r.diskMounted {
		return nil
	}
	// Zeroing inode tables would fill in the sparse file, and discarding gives space back to it.
	if err := r.disks.Mount(disk, DiskDir, 0, "noinit_itable,no_prefetch_block_bitmaps,discard"); err != nil {
		return err
	}
	if err := checkDiskFormat(DiskDir); err != nil {
		return errors.Join(err, unix.Unmount(DiskDir, 0))
	}
	if err := system.Mount("", DiskDir, "", unix.MS_SHARED, ""); err != nil {
		return err
	}
	if err := os.RemoveAll(runsDir); err != nil {
		return err
	}
	r.diskMounted = true
	return nil
}

// Forget removes what a stand-in pod has left, once its containers are removed.
func (r *Runtime) Forget() error {
	err := r.Volumes.Clear()
	for _, root := range r.images {
		err = errors.Join(err, unix.Unmount(filepath.Dir(root), 0), os.Remove(filepath.Dir(root)))
	}
	clear(r.images)
	clear(r.written)
	r.attempts = 0
	return err
}

func (r *Runtime) mountImage(disk *guestv1.Disk) (string, error) {
	if dir, ok := r.images[disk.GetSlot()]; ok {
		return dir, nil
	}
	dir := filepath.Join(imagesDir, strconv.Itoa(int(disk.GetSlot())))
	if err := r.disks.Mount(disk, dir, unix.MS_RDONLY|unix.MS_NODEV, ""); err != nil {
		return "", fmt.Errorf("mount the image: %w", err)
	}
	r.images[disk.GetSlot()] = filepath.Join(dir, imageFilesDir)
	return r.images[disk.GetSlot()], nil
}

// Spec is one run of a container.
type Spec struct {
	Pod       *podv1.Pod
	Container *podv1.Container
	Image     *guestv1.ImageDisk
	// Target is the container whose PID namespace an ephemeral one joins.
	Target *Container
}

// ConfigError is a fault in the pod's spec that the kubelet reports as CreateContainerConfigError.
type ConfigError struct{ error }

func (e ConfigError) Unwrap() error { return e.error }

// SubPathError has the kubelet's wording, which leaves the cause out.
type SubPathError struct {
	Volume, Container string
	Cause             error
}

func (e SubPathError) Error() string {
	return fmt.Sprintf("failed to prepare subPath for volumeMount %q of container %q", e.Volume, e.Container)
}

// StartError is a failure after the container was created, which counts as a run.
type StartError struct{ error }
