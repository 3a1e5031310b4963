package volume

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/system"
)

// Match returns the fork's volume for each of the original's that it takes over, by the original's
// name. Names may differ, as kube-api-access-xxxxx does, so volumes are told by where containers
// have them mounted. It fails if the running containers can't be given what the fork describes.
func Match(original, fork *podv1.Pod) (map[string]*podv1.Volume, error) {
	heirs, taken := map[string]*podv1.Volume{}, map[string]bool{}
	for _, before := range original.Containers {
		i := slices.IndexFunc(fork.Containers, func(c *podv1.Container) bool { return c.Name == before.Name })
		if i < 0 || before.Kind == podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL {
			continue
		}
		mounts := fork.Containers[i].Mounts
		if len(mounts) != len(before.Mounts) {
			return nil, fmt.Errorf("container %q has %d mounts, and had %d", before.Name, len(mounts), len(before.Mounts))
		}
		for _, mount := range before.Mounts {
			var heir *podv1.Volume
			if j := slices.IndexFunc(mounts, func(m *podv1.Mount) bool { return m.Path == mount.Path }); j >= 0 {
				heir = Named(fork, mounts[j].Volume)
			}
			switch known := heirs[mount.Volume]; {
			case heir == nil || !sameKind(heir, Named(original, mount.Volume)):
				return nil, fmt.Errorf("container %q lacks the kind of volume that it had on %s", before.Name, mount.Path)
			case known != heir && (known != nil || taken[heir.Name]):
				return nil, fmt.Errorf("container %q shares its volume on %s with other mounts than it did", before.Name, mount.Path)
			case heir.GetFiles().GetKeepCurrent():
				return nil, fmt.Errorf("volume %q has no content to replace the original's", heir.Name)
			}
			heirs[mount.Volume], taken[heir.Name] = heir, true
		}
	}
	// An emptyDir that only ephemeral containers have used goes by its name.
	for _, before := range original.Volumes {
		if heir := Named(fork, before.Name); heirs[before.Name] == nil && !taken[before.Name] && heir.GetEmptyDir() != nil && sameKind(heir, before) {
			heirs[before.Name] = heir
		}
	}
	return heirs, nil
}

// Named returns nil if the pod has no such volume.
func Named(pod *podv1.Pod, name string) *podv1.Volume {
	if i := slices.IndexFunc(pod.Volumes, func(v *podv1.Volume) bool { return v.Name == name }); i >= 0 {
		return pod.Volumes[i]
	}
	return nil
}

func sameKind(a, b *podv1.Volume) bool {
	return OnDisk(a) == OnDisk(b) && (a.GetFiles() == nil) == (b.GetFiles() == nil)
}

// Bequeath gives the volumes to the heirs that Match has found. Settle must succeed before the
// set is used again.
func (s *Set) Bequeath(heirs map[string]*podv1.Volume) {
	kept := map[string]*directory{}
	for name, made := range s.made {
		if heir := heirs[name]; heir != nil {
			made.wanted, kept[heir.Name] = s.Path(heir), made
		} else {
			s.unclaimed = append(s.unclaimed, made)
		}
	}
	s.made = kept
}

// Settle removes the volumes that have no heir and moves the others to their new names, which
// containers don't notice. After an error it may be called again.
func (s *Set) Settle() error {
	for len(s.unclaimed) > 0 {
		if err := s.unclaimed[0].remove(); err != nil {
			return err
		}
		s.unclaimed = s.unclaimed[1:]
	}
	// In two rounds, since volumes may have swapped names.
	for _, suffix := range []string{".moving", ""} {
		for _, made := range s.made {
			if made.path != made.wanted {
				if err := made.move(made.wanted + suffix); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// Clear removes every volume.
func (s *Set) Clear() error {
	s.Bequeath(nil)
	return s.Settle()
}

func (d *directory) move(path string) error {
	if path == d.path {
		return nil
	}
	if d.onDisk {
		if err := os.Rename(d.path, path); err != nil {
			return err
		}
	} else {
		if err := system.Mount(d.path, path, "", unix.MS_MOVE, ""); err != nil {
			return err
		}
		_ = os.Remove(d.path) // an empty directory is in nobody's way
	}
	d.path = path
	return nil
}

func (d *directory) remove() error {
	if !d.onDisk {
		// EINVAL is from a second try.
		if err := unix.Unmount(d.path, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) {
			return &os.PathError{Op: "unmount", Path: d.path, Err: err}
		}
	}
	return os.RemoveAll(d.path)
}
