// Package security turns a container's security context into a user, capabilities and a seccomp
// filter.
package security

import (
	"slices"
	"strings"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Capabilities is a set, with one bit for each capability's number.
type Capabilities uint64

// capabilityNames is in the order of the kernel's numbers.
var capabilityNames = [...]string{
	"CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID",
	"SETPCAP", "LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW",
	"IPC_LOCK", "IPC_OWNER", "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT",
	"SYS_ADMIN", "SYS_BOOT", "SYS_NICE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD",
	"LEASE", "AUDIT_WRITE", "AUDIT_CONTROL", "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG",
	"WAKE_ALARM", "BLOCK_SUSPEND", "AUDIT_READ", "PERFMON", "BPF", "CHECKPOINT_RESTORE",
}

// AllCapabilities is what a privileged container has.
const AllCapabilities Capabilities = 1<<len(capabilityNames) - 1

var defaultCapabilities = []string{
	"CHOWN", "DAC_OVERRIDE", "FSETID", "FOWNER", "MKNOD", "NET_RAW", "SETGID", "SETUID", "SETFCAP",
	"SETPCAP", "NET_BIND_SERVICE", "SYS_CHROOT", "KILL", "AUDIT_WRITE",
}

// CapabilitiesOf applies a context to the default set in containerd's order: add ALL, drop ALL,
// add names, drop names. It also returns the names to add that no capability has.
func CapabilitiesOf(context *podv1.Security) (set Capabilities, unknown []string) {
	if context.GetPrivileged() {
		return AllCapabilities, nil
	}
	set, _, _ = parseCapabilities(defaultCapabilities)
	add, addAll, unknown := parseCapabilities(context.GetAddCapabilities())
	drop, dropAll, _ := parseCapabilities(context.GetDropCapabilities())
	if addAll {
		set = AllCapabilities
	}
	if dropAll {
		set = 0
	}
	return (set | add) &^ drop, unknown
}

func parseCapabilities(names []string) (set Capabilities, all bool, unknown []string) {
	for _, name := range names {
		upper := strings.ToUpper(name)
		if number := slices.Index(capabilityNames[:], upper); number >= 0 {
			set |= 1 << number
		} else if upper == "ALL" {
			all = true
		} else {
			unknown = append(unknown, name)
		}
	}
	return set, all, unknown
}

// Missing returns the numbers of the capabilities that are not in the set.
func (c Capabilities) Missing() (numbers []uintptr) {
	for number := range capabilityNames {
		if c&(1<<number) == 0 {
			numbers = append(numbers, uintptr(number))
		}
	}
	return numbers
}

func (c Capabilities) ociNames() (names []string) {
	for number, name := range capabilityNames {
		if c&(1<<number) != 0 {
			names = append(names, "CAP_"+name)
		}
	}
	return names
}
