package confine

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

const (
	v2Mounts = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n" +
		"90 25 0:26 / /run/cilium/cgroupv2 rw - cgroup2 none rw\n"
	hybridMounts = "31 30 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n" +
		"32 30 0:28 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n" +
		"33 30 0:29 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n" +
		"34 30 0:30 /outer /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
	hybridCgroups = "5:rdma:/\n4:memory:/outer/node\n3:cpu,cpuacct:/node\n1:name=systemd:/node\n0::/a/node\n"
)

func TestWhereACgroupGoes(t *testing.T) {
	for name, c := range map[string]struct {
		cgroups, mounts, parent string
		want                    []string
	}{
		"v2":                      {"0::/system.slice/hostd.service\n", v2Mounts, "/vmpool", []string{"/sys/fs/cgroup/vmpool/vm"}},
		"v2, relative":            {"0::/user.slice/a.scope\n", v2Mounts, "dev", []string{"/sys/fs/cgroup/user.slice/dev/vm"}},
		"v2, relative, at root":   {"0::/\n", v2Mounts, "dev", []string{"/sys/fs/cgroup/dev/vm"}},
		"v2, outside a namespace": {"0::/../../a\n", v2Mounts, "dev", []string{"/sys/fs/cgroup/dev/vm"}},
		"hybrid": {hybridCgroups, hybridMounts, "/vmpool", []string{
			"/sys/fs/cgroup/memory/vmpool/vm", "/sys/fs/cgroup/cpu,cpuacct/vmpool/vm", "/sys/fs/cgroup/unified/vmpool/vm",
		}},
		"hybrid, relative": {hybridCgroups, hybridMounts, "dev", []string{
			"/sys/fs/cgroup/memory/node/dev/vm", "/sys/fs/cgroup/cpu,cpuacct/node/dev/vm", "/sys/fs/cgroup/unified/a/dev/vm",
		}},
	} {
		cgroups := Cgroups{parent: c.parent, hierarchies: parseHierarchies(c.cgroups, c.mounts)}
		assert.Equal(t, c.want, cgroups.Dirs("vm"), name)
	}
}

func TestAProcessLeavesSystemdsCgroupOnV1(t *testing.T) {
	cgroups := Cgroups{parent: "/vmpool", hierarchies: parseHierarchies("1:name=systemd:/system.slice/hostd.service\n", hybridMounts)}
	dir, own := cgroups.dir(cgroups.hierarchies[0], "vm")
	assert.Equal(t, "/sys/fs/cgroup/systemd", dir)
	assert.False(t, own)
}

func TestAParentMustBeAPlainPath(t *testing.T) {
	for _, parent := range []string{"", "/", ".", "../a", "/a/../b", "a//b"} {
		_, err := OpenCgroups(&Node{}, parent)
		assert.ErrorContains(t, err, "not a plain path", parent)
	}
}
