package security

import (
	"fmt"
	"maps"
	"runtime"
	"slices"

	"github.com/elastic/go-seccomp-bpf/arch"
	"github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// Offsets in the kernel's struct seccomp_data, on a little-endian machine.
const (
	offsetNumber = 0
	offsetArch   = 4
	offsetArgs   = 16
)

// DefaultSeccomp compiles Moby's default profile, which containerd's RuntimeDefault follows, for a
// container with the given capabilities.
func DefaultSeccomp(capabilities Capabilities) ([]unix.SockFilter, error) {
	profile, err := seccomp.GetDefaultProfile(&specs.Spec{
		Process: &specs.Process{Capabilities: &specs.LinuxCapabilities{Bounding: capabilities.ociNames()}},
	})
	if err != nil {
		return nil, err
	}
	architectures := map[string][]*arch.Info{
		"amd64": {arch.X86_64, arch.I386},
		"arm64": {arch.AARCH64, arch.ARM},
	}[runtime.GOARCH]
	if architectures == nil {
		return nil, fmt.Errorf("there is no seccomp profile for %s", runtime.GOARCH)
	}
	filter := []unix.SockFilter{load(offsetArch)}
	for _, architecture := range architectures {
		section, err := compileArchitecture(profile, architecture)
		if err != nil {
			return nil, err
		}
		filter = append(filter, jump(unix.BPF_JEQ, uint32(architecture.ID), 1, 0), skip(len(section)))
		filter = append(filter, section...)
	}
	return append(filter, verdict(unix.SECCOMP_RET_KILL_PROCESS)), nil
}

func compileArchitecture(profile *specs.LinuxSeccomp, architecture *arch.Info) ([]unix.SockFilter, error) {
	refuse, err := action(profile.DefaultAction, profile.DefaultErrnoRet)
	if err != nil {
		return nil, err
	}
	rules := map[int][]specs.LinuxSyscall{}
	for _, rule := range profile.Syscalls {
		for _, name := range rule.Names {
			if number, ok := architecture.SyscallNames[name]; ok {
				rules[number] = append(rules[number], rule)
			}
		}
	}
	numbers := slices.Sorted(maps.Keys(rules))
	// Each span judges the numbers from the end of the one before it up to its own end.
	type span struct {
		end  int
		body []unix.SockFilter
	}
	var spans []span
	for number := range numbers[len(numbers)-1] + 1 {
		body, err := compileRules(rules[number], refuse)
		if err != nil {
			return nil, err
		}
		if last := len(spans) - 1; last >= 0 && slices.Equal(spans[last].body, body) {
			spans[last].end = number
		} else {
			spans = append(spans, span{number, body})
		}
	}
	section := []unix.SockFilter{load(offsetNumber)}
	for _, s := range spans {
		section = append(section, jump(unix.BPF_JGT, uint32(s.end), 0, 1), skip(len(s.body)))
		section = append(section, s.body...)
	}
	// A call newer than the profile must look absent, so that libc falls back on an older one.
	return append(section, verdict(unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS))), nil
}

// compileRules judges one system call by the first of its rules that matches.
func compileRules(rules []specs.LinuxSyscall, otherwise unix.SockFilter) ([]unix.SockFilter, error) {
	var body []unix.SockFilter
	for _, rule := range rules {
		result, err := action(rule.Action, rule.ErrnoRet)
		if err != nil {
			return nil, err
		}
		if len(rule.Args) == 0 {
			return append(body, result), nil
		}
		// The profile tests one argument at a time, and only ones of which the kernel reads 32 bits.
		arg := rule.Args[0]
		if len(rule.Args) > 1 || (arg.Value|arg.ValueTwo)>>32 != 0 {
			return nil, fmt.Errorf("the seccomp rule for %v is too complex", rule.Names)
		}
		body = append(body, load(offsetArgs+8*uint32(arg.Index)))
		switch value := uint32(arg.Value); arg.Op {
		case specs.OpEqualTo:
			body = append(body, jump(unix.BPF_JEQ, value, 0, 1))
		case specs.OpNotEqual:
			body = append(body, jump(unix.BPF_JEQ, value, 1, 0))
		case specs.OpLessThan:
			body = append(body, jump(unix.BPF_JGE, value, 1, 0))
		case specs.OpGreaterThan:
			body = append(body, jump(unix.BPF_JGT, value, 0, 1))
		case specs.OpMaskedEqual:
			body = append(body, unix.SockFilter{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: value},
				jump(unix.BPF_JEQ, uint32(arg.ValueTwo), 0, 1))
		default:
			return nil, fmt.Errorf("the seccomp rule for %v uses the unknown operator %s", rule.Names, arg.Op)
		}
		body = append(body, result)
	}
	return append(body, otherwise), nil
}

func action(name specs.LinuxSeccompAction, errno *uint) (unix.SockFilter, error) {
	switch {
	case name == specs.ActAllow:
		return verdict(unix.SECCOMP_RET_ALLOW), nil
	case name == specs.ActErrno && errno != nil:
		return verdict(unix.SECCOMP_RET_ERRNO | uint32(*errno)), nil
	case name == specs.ActErrno:
		return verdict(unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)), nil
	}
	return unix.SockFilter{}, fmt.Errorf("the seccomp action %s is unknown", name)
}

func load(offset uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
}

func jump(test uint16, value uint32, ifTrue, ifFalse uint8) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: value, Jt: ifTrue, Jf: ifFalse}
}

func skip(instructions int) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JA, K: uint32(instructions)}
}

func verdict(result uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: result}
}
