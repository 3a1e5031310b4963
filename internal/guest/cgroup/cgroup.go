// Package cgroup limits and measures the pod and its containers with cgroup v2. The agent stays in
// the root cgroup, beside the pod's, so the pod can starve it of neither memory, PIDs nor CPU.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/spawn"
	"github.com/vmpool/vmpool/internal/guest/system"
)

const (
	root       = "/sys/fs/cgroup"
	agentTasks = 4096
	cpuPeriod  = 100_000 // microseconds
)

// Group is a cgroup's directory.
type Group string

// Pod is the cgroup above all containers.
type Pod struct {
	Group
	namespace *os.File
	devices   int
}

// NewPod makes the pod's cgroup, with a limit on its memory.
func NewPod(memory int64) (*Pod, error) {
	pod := &Pod{Group: root + "/pod"}
	controllers, err := os.ReadFile(root + "/cgroup.controllers")
	if err != nil {
		return nil, err
	}
	if err := Group(root).set("cgroup.subtree_control", "+"+strings.Join(strings.Fields(string(controllers)), " +")); err != nil {
		return nil, err
	}
	if err := os.Mkdir(string(pod.Group), 0o755); err != nil {
		return nil, err
	}
	if pod.namespace, err = namespaceAt(pod.Group); err != nil {
		return nil, fmt.Errorf("make the pod's cgroup namespace: %w", err)
	}
	if pod.devices, err = loadDeviceFilter(); err != nil {
		return nil, fmt.Errorf("load the device filter: %w", err)
	}
	// The first filter that is attached anywhere makes the kernel patch its code. This one is for the template.
	unused := Group(root + "/unused")
	return pod, errors.Join(
		os.Mkdir(string(unused), 0o755),
		attachDeviceFilter(pod.devices, unused),
		pod.set("cgroup.subtree_control", "+cpu +memory +pids"),
		pod.set("memory.max", strconv.FormatInt(memory, 10)),
		pod.set("pids.max", strconv.Itoa(system.MaxTasks-agentTasks)),
	)
}

// namespaceAt makes a cgroup namespace, whose root is always its maker's cgroup.
func namespaceAt(group Group) (namespace *os.File, err error) {
	if err := group.set("cgroup.procs", "0"); err != nil {
		return nil, err
	}
	err = spawn.OnThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWCGROUP); err == nil {
			namespace, err = os.Open("/proc/thread-self/ns/cgroup")
		}
		return err
	})
	return namespace, errors.Join(err, Group(root).set("cgroup.procs", "0"))
}

// JoinNamespace makes the pod's cgroup the root for the calling thread. A privileged container
// sees it as a machine's whole tree, and what it starts there still counts as the pod's.
func (p *Pod) JoinNamespace() error {
	return os.NewSyscallError("setns", unix.Setns(int(p.namespace.Fd()), unix.CLONE_NEWCGROUP))
}

// NewChild makes a container's cgroup. Unless it is privileged, it may open only harmless devices,
// and the block devices with the numbers in disks.
func (p *Pod) NewChild(name string, limits *podv1.Limits, privileged bool, disks ...uint64) (Group, error) {
	group := p.Group + Group("/"+name)
	if err := os.Mkdir(string(group), 0o755); err != nil {
		return "", err
	}
	var errs []error
	for file, value := range settings(limits) {
		errs = append(errs, group.set(file, value))
	}
	if !privileged {
		errs = append(errs, p.filterDevices(group, disks))
	}
	if err := errors.Join(errs...); err != nil {
		_ = group.Remove()
		return "", err
	}
	return group, nil
}

// settings converts limits as the kubelet and runc do.
func settings(limits *podv1.Limits) map[string]string {
	shares := min(max(limits.GetMilliCpuRequest()*1024/1000, 2), 262144)
	files := map[string]string{
		"cpu.weight":       strconv.FormatInt(1+(shares-2)*9999/262142, 10),
		"memory.oom.group": "1",
	}
	if milli := limits.GetMilliCpu(); milli > 0 {
		files["cpu.max"] = fmt.Sprintf("%d %d", max(milli*cpuPeriod/1000, 1000), cpuPeriod)
	}
	if bytes := limits.GetMemoryBytes(); bytes > 0 {
		files["memory.max"] = strconv.FormatInt(bytes, 10)
	}
	return files
}

// Of returns the cgroup that a process is in.
func Of(pid int) (Group, error) {
	memberships, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return "", err
	}
	_, path, _ := strings.Cut(string(memberships), "0::")
	return Group(root + strings.TrimSpace(path)), nil
}

// Open returns the handle with which a process is started in the group.
func (g Group) Open() (*os.File, error) {
	return os.OpenFile(string(g), unix.O_RDONLY|unix.O_DIRECTORY, 0)
}

// Kill kills every process in the group and below it, however fast they fork.
func (g Group) Kill() error { return g.set("cgroup.kill", "1") }

// Remove removes the group and those below it. It fails while they hold a process.
func (g Group) Remove() error {
	var groups []string
	err := filepath.WalkDir(string(g), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			groups = append(groups, path)
		}
		return err
	})
	for _, group := range slices.Backward(groups) {
		err = errors.Join(err, unix.Rmdir(group))
	}
	return err
}

// OOMKilled reports whether the kernel has killed a process of the group for want of memory.
func (g Group) OOMKilled() bool { return g.counters("memory.events")["oom_kill"] > 0 }

// Usage is all zero for a group that is gone.
func (g Group) Usage() *podv1.ComputeUsage {
	memory, total := g.counters("memory.stat"), g.number("memory.current")
	return &podv1.ComputeUsage{
		CpuNanoseconds:  g.counters("cpu.stat")["usage_usec"] * 1000,
		MemoryBytes:     total,
		WorkingSetBytes: total - min(total, memory["inactive_file"]),
		RssBytes:        memory["anon"],
		PageFaults:      memory["pgfault"],
		MajorPageFaults: memory["pgmajfault"],
	}
}

// Tasks counts the group's processes and threads.
func (g Group) Tasks() uint64 { return g.number("pids.current") }

func (g Group) set(file, value string) error { return system.WriteSetting(string(g)+"/"+file, value) }

func (g Group) number(file string) uint64 {
	text, _ := os.ReadFile(string(g) + "/" + file)
	number, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	return number
}

func (g Group) counters(file string) map[string]uint64 {
	text, _ := os.ReadFile(string(g) + "/" + file)
	counters := map[string]uint64{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		counters[name], _ = strconv.ParseUint(value, 10, 64)
	}
	return counters
}
