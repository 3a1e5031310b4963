package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// systemCgroup holds a sandbox's own processes: a v2 cgroup with controllers for its children
	// can hold none itself.
	systemCgroup = "system"
)

// A Cgroup is one cgroup in each of the machine's hierarchies.
type Cgroup []CgroupDir

// A CgroupDir is a cgroup in one hierarchy.
type CgroupDir struct {
	Path string
	// Mount is where the hierarchy is mounted.
	Mount string
	// Controllers are those of a v1 hierarchy, such as "cpu,cpuacct", and empty for v2.
	Controllers string
}

// NewCgroup names a cgroup without creating it.
func NewCgroup(name string) (Cgroup, error) {
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return nil, err
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	parent := parentCgroup(string(mounts), string(own))
	if len(parent) == 0 {
		return nil, fmt.Errorf("no cgroup file system is mounted at %s", cgroupRoot)
	}
	return parent.Child(name), nil
}

// parentCgroup picks where new cgroups go. In a v1 hierarchy that is the caller's own cgroup, whose
// limits then still apply. In v2 it is the top, as a cgroup with processes can pass on no controller.
func parentCgroup(mountinfo, own string) Cgroup {
	var parent Cgroup
	for membership := range strings.Lines(own) {
		fields := strings.SplitN(strings.TrimSpace(membership), ":", 3)
		if len(fields) != 3 {
			continue
		}
		controllers, path := fields[1], fields[2]
		for line := range strings.Lines(mountinfo) {
			before, after, _ := strings.Cut(line, " - ")
			place, kind := strings.Fields(before), strings.Fields(after)
			if len(place) < 5 || len(kind) < 3 || !strings.HasPrefix(place[4], cgroupRoot) {
				continue
			}
			mountedRoot, mountPoint := place[3], place[4]
			first, _, _ := strings.Cut(controllers, ",")
			if controllers == "" && kind[0] == "cgroup2" {
				parent = append(parent, CgroupDir{Path: mountPoint, Mount: mountPoint})
				break
			}
			if kind[0] == "cgroup" && slices.Contains(strings.Split(kind[2], ","), first) {
				parent = append(parent, CgroupDir{filepath.Join(mountPoint, strings.TrimPrefix(path, mountedRoot)), mountPoint, controllers})
				break
			}
		}
	}
	return parent
}

// Child names a cgroup under this one.
func (c Cgroup) Child(name string) Cgroup {
	child := slices.Clone(c)
	for i := range child {
		child[i].Path = filepath.Join(child[i].Path, name)
	}
	return child
}

// Create makes the cgroup as a parent for those of sandboxes.
func (c Cgroup) Create() error {
	for _, step := range []func(CgroupDir) error{CgroupDir.claimControllers, CgroupDir.make, CgroupDir.delegate} {
		if err := c.each(step); err != nil {
			return err
		}
	}
	return nil
}

// claimControllers has the top of a machine's only hierarchy pass on what VMs and kubelets need.
// systemd turns a controller on only once one of its own units uses it.
func (d CgroupDir) claimControllers() error {
	if d.Mount != cgroupRoot {
		return nil
	}
	control := filepath.Join(d.Mount, "cgroup.subtree_control")
	enabled, err := os.ReadFile(control)
	if err != nil {
		return err
	}
	for _, controller := range []string{"memory", "cpu", "pids"} {
		if slices.Contains(strings.Fields(string(enabled)), controller) {
			continue
		}
		if err := os.WriteFile(control, []byte("+"+controller), 0); errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("%s holds processes, so it can't pass on the %s controller: start this container with --cgroupns=host", d.Mount, controller)
		} else if err != nil {
			return fmt.Errorf("turn on the %s controller: %w", controller, err)
		}
	}
	return nil
}

// SetWeight makes the cgroup compete for CPU time as that many ordinary processes would. By default it counts as one.
func (c Cgroup) SetWeight(processes int) error {
	return c.each(func(dir CgroupDir) error {
		for file, perProcess := range map[string]int{"cpu.shares": 1024, "cpu.weight": 100} {
			path := filepath.Join(dir.Path, file)
			if _, err := os.Stat(path); err == nil {
				return os.WriteFile(path, []byte(strconv.Itoa(processes*perProcess)), 0)
			}
		}
		return nil
	})
}

func (c Cgroup) each(step func(CgroupDir) error) error {
	for _, dir := range c {
		if err := step(dir); err != nil {
			return fmt.Errorf("cgroup %s: %w", dir.Path, err)
		}
	}
	return nil
}

func (d CgroupDir) make() error {
	if err := os.MkdirAll(d.Path, 0o755); err != nil {
		return err
	}
	if !slices.Contains(strings.Split(d.Controllers, ","), "cpuset") {
		return nil
	}
	// A new v1 cpuset is empty, and takes no process.
	for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
		inherited, err := os.ReadFile(filepath.Join(filepath.Dir(d.Path), name))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(d.Path, name), inherited, 0); err != nil {
			return err
		}
	}
	return nil
}

// delegate gives a v2 cgroup's children all its controllers.
func (d CgroupDir) delegate() error {
	if d.Controllers != "" {
		return nil
	}
	available, err := os.ReadFile(filepath.Join(d.Path, "cgroup.controllers"))
	if err != nil {
		return err
	}
	for controller := range strings.FieldsSeq(string(available)) {
		if err := os.WriteFile(filepath.Join(d.Path, "cgroup.subtree_control"), []byte("+"+controller), 0); err != nil {
			return err
		}
	}
	return nil
}

// becomeRoot makes the cgroup the root of a new cgroup namespace, with the caller in systemCgroup.
func (c Cgroup) becomeRoot() error {
	for _, dir := range c {
		if err := enterCgroup(dir.Path); err != nil {
			return err
		}
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("make a cgroup namespace: %w", err)
	}
	for i, system := range c.Child(systemCgroup) {
		if err := errors.Join(system.make(), enterCgroup(system.Path), c[i].delegate()); err != nil {
			return err
		}
	}
	return nil
}

// mountAsRoot mounts the hierarchies of the caller's cgroup namespace where the machine has its own.
func (c Cgroup) mountAsRoot() error {
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if c[0].Mount != cgroupRoot {
		if err := mount("tmpfs", cgroupRoot, "tmpfs", flags, "mode=755"); err != nil {
			return err
		}
	}
	for _, dir := range c {
		filesystem := "cgroup"
		if dir.Controllers == "" {
			filesystem = "cgroup2"
		}
		if err := errors.Join(os.MkdirAll(dir.Mount, 0o755), mount(filesystem, dir.Mount, filesystem, flags, dir.Controllers)); err != nil {
			return err
		}
		if together := strings.Split(filepath.Base(dir.Mount), ","); len(together) > 1 {
			for _, controller := range together {
				if err := os.Symlink(filepath.Base(dir.Mount), filepath.Join(cgroupRoot, controller)); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// joinSystemCgroup moves the caller to systemCgroup in each hierarchy that is mounted at or in root.
func joinSystemCgroup(root string) error {
	for _, pattern := range []string{systemCgroup, "*/" + systemCgroup} {
		dirs, err := filepath.Glob(filepath.Join(root, pattern))
		if err != nil {
			return err
		}
		for _, dir := range dirs {
			if err := enterCgroup(dir); err != nil {
				return err
			}
		}
		if len(dirs) > 0 {
			return nil
		}
	}
	return fmt.Errorf("%s holds no cgroups: the machine is off", root)
}

func enterCgroup(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

// Remove deletes the cgroup and all under it, waiting for processes that are already dying.
func (c Cgroup) Remove() error {
	var errs []error
	deadline := time.Now().Add(time.Minute)
	for _, dir := range c {
		err := removeCgroupTree(dir.Path)
		for errors.Is(err, unix.EBUSY) && time.Now().Before(deadline) {
			time.Sleep(20 * time.Millisecond)
			err = removeCgroupTree(dir.Path)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func removeCgroupTree(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeCgroupTree(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	if err := unix.Rmdir(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("remove cgroup %s: %w", dir, err)
	}
	return nil
}
