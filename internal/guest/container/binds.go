package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/volume"
)

// bind is a bind mount that is cloned in the agent's mount namespace and attached after the
// container's root has been entered. The target is thus looked up in that root alone, and no link
// in an image can point it at the agent's files.
type bind struct {
	target            string
	readOnly          bool
	recursiveReadOnly bool
	propagation       podv1.Propagation
	tree              int
}

type binds []bind

// gatherBinds collects all that a container gets from outside its image.
func (r *Runtime) gatherBinds(mounts *binds, spec Spec, c *Container, imageRoot string) error {
	for _, mount := range spec.Container.Mounts {
		if err := r.addVolume(mounts, spec.Pod, c, mount); err != nil {
			return ConfigError{err}
		}
	}
	for _, device := range spec.Container.Devices {
		if err := mounts.addPath(r.Claims.Node(device.Volume), bind{target: device.Path}); err != nil {
			return err
		}
	}
	for i, target := range spec.Image.Config.GetVolumes() {
		if target = path.Join("/", target); !mounts.has(target) {
			dir := fmt.Sprintf("%s/volume%d", c.dir, i)
			if err := copyFromImage(imageRoot, target, dir); err != nil {
				return fmt.Errorf("fill the image's volume %s: %w", target, err)
			}
			if err := mounts.addPath(dir, bind{target: target}); err != nil {
				return err
			}
		}
	}
	security := spec.Container.Security
	cgroups := c.cgroup
	if security.GetPrivileged() {
		cgroups = r.Cgroup.Group
	}
	errs := []error{
		mounts.addPath(hostsFile, bind{target: hostsFile}),
		mounts.addPath(hostnameFile, bind{target: hostnameFile, readOnly: security.GetReadOnlyRoot()}),
		mounts.addPath(resolverFile, bind{target: resolverFile, readOnly: security.GetReadOnlyRoot()}),
		mounts.addPath(sharedMemory, bind{target: sharedMemory}),
		mounts.addPath(string(cgroups), bind{target: "/sys/fs/cgroup", readOnly: !security.GetPrivileged()}),
	}
	if target := spec.Container.TerminationMessagePath; target != "" {
		errs = append(errs, os.WriteFile(c.messageFile(), nil, 0o666), os.Chmod(c.messageFile(), 0o666),
			mounts.addPath(c.messageFile(), bind{target: target}))
	}
	return errors.Join(errs...)
}

func (r *Runtime) addVolume(mounts *binds, pod *podv1.Pod, c *Container, mount *podv1.Mount) error {
	v := volume.Named(pod, mount.Volume)
	if v == nil {
		return fmt.Errorf("cannot find volume %q to mount into the container", mount.Volume)
	}
	if v.GetClaim().GetBlock() {
		return fmt.Errorf("volume %q is a block device, and cannot be in volumeMounts", mount.Volume)
	}
	source, err := r.openSource(pod, c, v, mount)
	if err != nil {
		return SubPathError{Volume: mount.Volume, Container: c.spec.Name, Cause: err}
	}
	defer source.Close()
	return mounts.add(int(source.Fd()), "", bind{
		target:            mount.Path,
		readOnly:          mount.ReadOnly || v.GetFiles() != nil || v.GetClaim().GetReadOnly(),
		recursiveReadOnly: mount.RecursiveReadOnly,
		propagation:       mount.Propagation,
	})
}

func (r *Runtime) openSource(pod *podv1.Pod, c *Container, v *podv1.Volume, mount *podv1.Mount) (*os.File, error) {
	excerpt, err := r.Volumes.NewExcerpt(mount, pod.FsGroup)
	if err != nil {
		return nil, err
	}
	if excerpt == nil {
		return volume.OpenSubPath(r.Volumes.Path(v), mount.SubPath)
	}
	c.excerpts[mount.Path] = excerpt
	return os.OpenFile(excerpt.Path(), unix.O_PATH, 0)
}

func (b *binds) addPath(source string, mount bind) error { return b.add(unix.AT_FDCWD, source, mount) }

// add does nothing if the target is taken, so the pod's own mounts replace the standard ones.
func (b *binds) add(dir int, source string, mount bind) (err error) {
	if mount.target = path.Join("/", mount.target); b.has(mount.target) {
		return nil
	}
	mount.tree, err = unix.OpenTree(dir, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
	if err != nil {
		return fmt.Errorf("clone the mount for %s: %w", mount.target, err)
	}
	*b = append(*b, mount)
	return nil
}

func (b *binds) has(target string) bool {
	return slices.ContainsFunc(*b, func(mount bind) bool { return mount.target == target })
}

func (b *binds) close() {
	for _, mount := range *b {
		_ = unix.Close(mount.tree)
	}
}

// attach mounts parents before what is nested in them, and only then makes any read-only, so that
// a mount point can be made inside a read-only volume.
func (b *binds) attach() error {
	slices.SortStableFunc(*b, func(x, y bind) int { return strings.Count(x.target, "/") - strings.Count(y.target, "/") })
	for _, mount := range *b {
		if err := mount.attach(); err != nil {
			return fmt.Errorf("mount %s: %w", mount.target, err)
		}
	}
	for _, mount := range *b {
		if mount.readOnly {
			if err := unix.MountSetattr(mount.tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}); err != nil {
				return fmt.Errorf("make %s read-only: %w", mount.target, err)
			}
		}
	}
	return nil
}

func (m bind) attach() error {
	var source unix.Stat_t
	if err := unix.Fstat(m.tree, &source); err != nil {
		return err
	}
	target, err := makeMountPoint(m.target, source.Mode&unix.S_IFMT == unix.S_IFDIR)
	if err != nil {
		return err
	}
	attributes := &unix.MountAttr{Propagation: unix.MS_PRIVATE}
	switch m.propagation {
	case podv1.Propagation_PROPAGATION_HOST_TO_CONTAINER:
		attributes.Propagation = unix.MS_SLAVE
	case podv1.Propagation_PROPAGATION_BIDIRECTIONAL:
		attributes.Propagation = unix.MS_SHARED
	}
	if m.readOnly && m.recursiveReadOnly {
		attributes.Attr_set = unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(m.tree, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, attributes); err != nil {
		return err
	}
	if attributes.Attr_set != 0 { // its top stays writable until the nested mounts are in place
		if err := unix.MountSetattr(m.tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}); err != nil {
			return err
		}
	}
	return unix.MoveMount(m.tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// makeMountPoint follows links, dangling ones too, and returns where they lead.
func makeMountPoint(target string, directory bool) (string, error) {
	target, err := securejoin.SecureJoin("/", target)
	if err != nil {
		return "", err
	}
	info, err := os.Lstat(target)
	switch {
	case target == "/":
		return "", errors.New("nothing can be mounted on the container's root")
	case err == nil && info.IsDir() != directory:
		return "", errors.New("a directory and a file can't be mounted on each other")
	case !errors.Is(err, fs.ErrNotExist):
		return target, err
	case directory:
		return target, os.MkdirAll(target, 0o755)
	}
	if err := os.MkdirAll(path.Dir(target), 0o755); err != nil {
		return "", err
	}
	return target, unix.Mknod(target, unix.S_IFREG|0o644, 0)
}
