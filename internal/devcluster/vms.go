package devcluster

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// A VM is a QEMU as /proc shows it.
type VM struct {
	// Pod is empty for a VM that makes a template, and for one that is waiting.
	Pod types.UID
	// Waiting marks a warm VM that has no pod yet.
	Waiting bool
	// Cgroup is the last element of its cgroups' paths.
	Cgroup string
}

const uidPattern = `([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})`

var (
	namedForPod = regexp.MustCompile(`\x00guest=` + uidPattern + `\x00`)
	podsDisk    = regexp.MustCompile(`/vms/` + uidPattern + `/disk\.ext4`)
	vmCgroup    = regexp.MustCompile(`(?m)/vmpool/([^/\n]+)$`)
)

// VMAt describes the process with this directory under /proc, if it is a QEMU.
func VMAt(dir string) (vm VM, found bool) {
	// A process that has ended has none of these files.
	content, _ := os.ReadFile(filepath.Join(dir, "cmdline"))
	args := string(content)
	if program, _, _ := strings.Cut(args, "\x00"); !strings.HasPrefix(filepath.Base(program), "qemu") {
		return VM{}, false
	}
	cgroups, _ := os.ReadFile(filepath.Join(dir, "cgroup"))
	if match := vmCgroup.FindSubmatch(cgroups); match != nil {
		vm.Cgroup = string(match[1])
	}
	if match := namedForPod.FindStringSubmatch(args); match != nil {
		vm.Pod = types.UID(match[1])
	} else if strings.Contains(args, "\x00guest=warm\x00") {
		vm.Pod = ownerOfDisk(dir)
		vm.Waiting = vm.Pod == ""
	}
	return vm, true
}

// ownerOfDisk finds the pod of a VM that was warm, which keeps its name but not its directory.
func ownerOfDisk(dir string) types.UID {
	descriptors, _ := os.ReadDir(filepath.Join(dir, "fd"))
	for _, descriptor := range descriptors {
		path, _ := os.Readlink(filepath.Join(dir, "fd", descriptor.Name()))
		if match := podsDisk.FindStringSubmatch(path); match != nil {
			return types.UID(match[1])
		}
	}
	return ""
}

// WaitingCgroups returns the Cgroup of each waiting VM in a machine's /proc.
func WaitingCgroups(proc string) map[string]bool {
	waiting := map[string]bool{}
	dirs, _ := filepath.Glob(filepath.Join(proc, "[0-9]*")) // The pattern is well formed.
	for _, dir := range dirs {
		if vm, _ := VMAt(dir); vm.Waiting {
			waiting[vm.Cgroup] = true
		}
	}
	return waiting
}
