package sandbox

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestParentCgroup(t *testing.T) {
	for name, c := range map[string]struct {
		mountinfo, own string
		want           Cgroup
	}{
		"v2": {
			"31 23 0:26 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n",
			"0::/user.slice/session-1.scope\n",
			Cgroup{{Path: "/sys/fs/cgroup", Mount: "/sys/fs/cgroup"}},
		},
		"hybrid": {
			"30 23 0:25 / /sys/fs/cgroup ro - tmpfs tmpfs ro\n" +
				"31 30 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n" +
				"32 30 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n" +
				"33 30 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n" +
				"34 30 0:29 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n",
			"4:rdma:/\n3:cpu,cpuacct:/job\n2:cpuset:/\n1:name=systemd:/a:b\n0::/job\n",
			Cgroup{
				{"/sys/fs/cgroup/cpu,cpuacct/job", "/sys/fs/cgroup/cpu,cpuacct", "cpu,cpuacct"},
				{"/sys/fs/cgroup/cpuset", "/sys/fs/cgroup/cpuset", "cpuset"},
				{"/sys/fs/cgroup/systemd/a:b", "/sys/fs/cgroup/systemd", "name=systemd"},
				{"/sys/fs/cgroup/unified", "/sys/fs/cgroup/unified", ""},
			},
		},
		"v1 in a container": {
			"32 30 0:27 /docker/1f /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n",
			"2:memory:/docker/1f/shell\n",
			Cgroup{{"/sys/fs/cgroup/memory/shell", "/sys/fs/cgroup/memory", "memory"}},
		},
		"none": {"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n", "0::/\n", nil},
	} {
		assert.Equal(t, c.want, parentCgroup(c.mountinfo, c.own), name)
	}
}
