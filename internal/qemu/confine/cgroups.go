package confine

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// cpuPeriod is the kernel's default, in microseconds.
	cpuPeriod = 100_000
	// The kernel's largest CPU weights, in v1 and v2.
	maxShares, maxWeight = 262_144, 10_000
)

// Limits are the caps of one cgroup.
type Limits struct {
	MilliCPU int64
	// MilliCPUShare is its weight when processors are short.
	MilliCPUShare int64
	MemoryBytes   int64
	Tasks         int64
}

// Cgroups makes cgroups under one parent in the node's hierarchies: v1, v2 or both.
type Cgroups struct {
	node        *Node
	parent      string
	hierarchies []hierarchy
}

// OpenCgroups finds the node's hierarchies. An absolute parent starts at their roots, and a
// relative one at the node's own cgroup, whose limits then cover the new ones.
func OpenCgroups(node *Node, parent string) (*Cgroups, error) {
	if relative := strings.TrimPrefix(parent, "/"); !fs.ValidPath(relative) || relative == "." {
		return nil, fmt.Errorf("the cgroup parent %q is not a plain path such as /vmpool", parent)
	}
	c := &Cgroups{node: node, parent: parent}
	err := node.enter(func() error {
		cgroups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", node.pid))
		if err != nil {
			return err
		}
		mounts, err := os.ReadFile("/proc/thread-self/mountinfo")
		if err != nil {
			return err
		}
		c.hierarchies = parseHierarchies(string(cgroups), string(mounts))
		for i, h := range c.hierarchies {
			if h.unified {
				offered, err := os.ReadFile(path.Join(h.base(parent), "cgroup.controllers"))
				if err != nil {
					return err
				}
				c.hierarchies[i].controllers = strings.Fields(string(offered))
			}
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("find the node's cgroups: %w", err)
	}
	for _, controller := range []string{"cpu", "memory"} {
		if !slices.ContainsFunc(c.hierarchies, func(h hierarchy) bool { return h.has(controller) }) {
			return nil, fmt.Errorf("no mounted cgroup hierarchy offers the %s controller to %s, so VMs cannot be capped", controller, parent)
		}
	}
	return c, nil
}

// dir returns a cgroup's directory. In a v1 hierarchy that caps nothing, a process only has to
// leave its parent's cgroup, so it goes to the base, and own is false.
func (c *Cgroups) dir(h hierarchy, name string) (dir string, own bool) {
	if h.unified || h.has("cpu", "cpuacct", "memory", "pids") {
		return path.Join(h.base(c.parent), c.parent, name), true
	}
	return h.base(c.parent), false
}

// Dirs returns the directories that Create makes for this name.
func (c *Cgroups) Dirs(name string) []string {
	var dirs []string
	for _, h := range c.hierarchies {
		if dir, own := c.dir(h, name); own {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// Create makes a cgroup and moves a process into it, out of its present one in every hierarchy.
func (c *Cgroups) Create(name string, limits Limits, pid int) error {
	return c.node.enter(func() error {
		for _, h := range c.hierarchies {
			dir, own := c.dir(h, name)
			if own {
				if err := c.make(h, dir, limits); err != nil {
					return fmt.Errorf("make a cgroup: %w", err)
				}
			}
			if err := set(dir, "cgroup.procs", strconv.Itoa(pid)); err != nil {
				return fmt.Errorf("join a cgroup: %w", err)
			}
		}
		return nil
	})
}

// Reweigh gives a cgroup from Create other limits on its processors' time.
func (c *Cgroups) Reweigh(name string, limits Limits) error {
	return c.node.enter(func() error {
		for _, h := range c.hierarchies {
			if dir, own := c.dir(h, name); own && h.has("cpu") {
				if err := c.make(h, dir, limits); err != nil {
					return fmt.Errorf("change a cgroup: %w", err)
				}
			}
		}
		return nil
	})
}

func (c *Cgroups) make(h hierarchy, dir string, limits Limits) error {
	var err error
	// The removal of the parent's last other child takes the parent with it, at any moment.
	for range 20 {
		if err = c.makeDirs(h, dir); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENODEV) {
			break
		}
	}
	if err != nil {
		return err
	}
	for _, s := range settings(h, limits) {
		err := set(dir, s.file, s.value)
		// v1 refuses a quota above an ancestor's, which then is the tighter cap.
		if err != nil && (s.file != "cpu.cfs_quota_us" || !errors.Is(err, unix.EINVAL)) {
			return err
		}
	}
	if !h.has("cpu") {
		return nil
	}
	return weighParent(h, path.Dir(dir))
}

// weighParent gives a parent the sum of its children's weights. With the default, all of a host's
// VMs together would count for one processor against its other work.
func weighParent(h hierarchy, parent string) error {
	file, least, most := "cpu.shares", 1024, maxShares
	if h.unified {
		file, least, most = "cpu.weight", 100, maxWeight
	}
	children, err := os.ReadDir(parent)
	if err != nil {
		return err
	}
	sum := 0
	for _, child := range children {
		if child.IsDir() {
			// A child that has just been removed counts for nothing.
			content, _ := os.ReadFile(path.Join(parent, child.Name(), file))
			weight, _ := strconv.Atoi(strings.TrimSpace(string(content)))
			sum += weight
		}
	}
	return set(parent, file, strconv.Itoa(min(max(sum, least), most)))
}

func (c *Cgroups) makeDirs(h hierarchy, dir string) error {
	var enable []string
	for _, controller := range []string{"cpu", "memory", "pids"} {
		if h.unified && h.has(controller) {
			enable = append(enable, "+"+controller)
		}
	}
	current := h.base(c.parent)
	for element := range strings.SplitSeq(strings.TrimPrefix(dir, current+"/"), "/") {
		if len(enable) > 0 {
			if err := set(current, "cgroup.subtree_control", strings.Join(enable, " ")); err != nil {
				return err
			}
		}
		current = path.Join(current, element)
		if err := os.Mkdir(current, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		// A v1 cpuset takes no process until it has processors and memory nodes.
		if !h.unified && h.has("cpuset") {
			if err := errors.Join(inherit(current, "cpuset.cpus"), inherit(current, "cpuset.mems")); err != nil {
				return err
			}
		}
	}
	return nil
}

func inherit(dir, file string) error {
	value, err := os.ReadFile(path.Join(path.Dir(dir), file))
	if err != nil {
		return err
	}
	return set(dir, file, string(value))
}

type setting struct{ file, value string }

func settings(h hierarchy, limits Limits) []setting {
	decimal := func(n int64) string { return strconv.FormatInt(n, 10) }
	quota := decimal(limits.MilliCPU * cpuPeriod / 1000)
	var all []setting
	switch {
	case h.has("cpu") && h.unified:
		weight := min(max(limits.MilliCPUShare/10, 1), maxWeight)
		all = append(all, setting{"cpu.max", quota + " " + decimal(cpuPeriod)}, setting{"cpu.weight", decimal(weight)})
	case h.has("cpu"):
		shares := min(max(limits.MilliCPUShare*1024/1000, 2), maxShares)
		all = append(all, setting{"cpu.cfs_period_us", decimal(cpuPeriod)}, setting{"cpu.cfs_quota_us", quota}, setting{"cpu.shares", decimal(shares)})
	}
	switch {
	case h.has("memory") && h.unified:
		all = append(all, setting{"memory.max", decimal(limits.MemoryBytes)})
	case h.has("memory"):
		all = append(all, setting{"memory.limit_in_bytes", decimal(limits.MemoryBytes)})
	}
	if h.has("pids") {
		all = append(all, setting{"pids.max", decimal(limits.Tasks)})
	}
	return all
}

func set(dir, name, value string) error {
	file, err := os.OpenFile(path.Join(dir, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(value)
	return errors.Join(err, file.Close())
}

// RemoveCgroups removes what is left of directories from Dirs, whose processes have ended, and
// their parents if that leaves them empty.
func (n *Node) RemoveCgroups(ctx context.Context, dirs []string) error {
	return n.enter(func() error {
		for _, dir := range dirs {
			if err := removeCgroup(ctx, dir); err != nil {
				return fmt.Errorf("remove cgroup %s: %w", dir, err)
			}
			_ = unix.Rmdir(path.Dir(dir))
		}
		return nil
	})
}

func removeCgroup(ctx context.Context, dir string) error {
	// A cgroup stays busy for a moment after its last thread has ended.
	for wait := time.Millisecond; ; wait = min(2*wait, 100*time.Millisecond) {
		err := unix.Rmdir(dir)
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV) {
			return nil
		}
		if !errors.Is(err, unix.EBUSY) {
			return err
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return err
		}
	}
}
