package confine

import (
	"path"
	"slices"
	"strings"
)

// hierarchy is one mounted cgroup tree.
type hierarchy struct {
	mountPoint string
	unified    bool
	// controllers of a v1 hierarchy include its name, as in "name=systemd".
	controllers []string
	// own is the directory of the node's process.
	own string
}

func (h hierarchy) has(controllers ...string) bool {
	return slices.ContainsFunc(controllers, func(c string) bool { return slices.Contains(h.controllers, c) })
}

// base is the directory that the parent's path starts from.
func (h hierarchy) base(parent string) string {
	switch {
	case path.IsAbs(parent):
		return h.mountPoint
	case h.unified && h.own != h.mountPoint:
		// A v2 cgroup that has processes can give its children no controllers.
		return path.Dir(h.own)
	default:
		return h.own
	}
}

var mountEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// parseHierarchies matches the lines of /proc/PID/cgroup with those of mountinfo. It leaves out
// hierarchies that are not mounted.
func parseHierarchies(cgroups, mountinfo string) []hierarchy {
	var found []hierarchy
	for line := range strings.Lines(cgroups) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) != 3 {
			continue
		}
		h := hierarchy{unified: fields[1] == ""}
		if !h.unified {
			h.controllers = strings.Split(fields[1], ",")
		}
		root, ok := h.findMount(mountinfo)
		if !ok {
			continue
		}
		h.own = h.mountPoint
		if rest, ok := strings.CutPrefix(fields[2]+"/", strings.TrimSuffix(root, "/")+"/"); ok && !strings.HasPrefix(rest, "../") {
			h.own = path.Join(h.mountPoint, rest)
		}
		found = append(found, h)
	}
	return found
}

// findMount sets the mount point, and returns the cgroup that is mounted there. It prefers the
// usual place, and there the last mount, which hides the others.
func (h *hierarchy) findMount(mountinfo string) (root string, ok bool) {
	for line := range strings.Lines(mountinfo) {
		before, after, _ := strings.Cut(line, " - ")
		mount, filesystem := strings.Fields(before), strings.Fields(after)
		if len(mount) < 5 || len(filesystem) < 3 {
			continue
		}
		matches := h.unified && filesystem[0] == "cgroup2" ||
			!h.unified && filesystem[0] == "cgroup" && h.has(strings.Split(filesystem[2], ",")...)
		if matches && (!ok || strings.HasPrefix(mount[4], "/sys/fs/cgroup")) {
			root, h.mountPoint, ok = mountEscapes.Replace(mount[3]), mountEscapes.Replace(mount[4]), true
		}
	}
	return root, ok
}
