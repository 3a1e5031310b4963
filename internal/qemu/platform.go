package qemu

import (
	"cmp"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// platform is the processor that this machine shows its guests.
type platform struct {
	Accelerator Accelerator `json:"accelerator"`
	// CPUModel is empty for all that the accelerator can give.
	CPUModel string `json:"cpuModel,omitempty"`
	// CPUIdentity is set where the guest sees the host's own processor.
	CPUIdentity string `json:"cpuIdentity,omitempty"`
	// TSCKHz is the rate of the time stamp counter, which an emulated guest cannot reliably measure.
	TSCKHz int64 `json:"tscKHz,omitempty"`
}

var cpuModelName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

// CheckCPUModel reports why text cannot be Config.CPUModel. Only NewLauncher shows that the host has it.
func CheckCPUModel(text string) error {
	if text != "" && !cpuModelName.MatchString(text) {
		return fmt.Errorf("%q is not the name of a QEMU CPU model, such as Haswell-v4 or EPYC-Rome-v2", text)
	}
	return nil
}

// withModel returns the platform with a model from the settings.
func (p platform) withModel(model string) platform {
	p.CPUModel, p.CPUIdentity = "", ""
	if model != "" && model != "host" && model != "max" {
		p.CPUModel = model
	} else if p.Accelerator == KVM {
		p.CPUIdentity = cpuIdentity(firstProcessor())
	}
	return p
}

func (p platform) model() string {
	if p.Accelerator == KVM {
		return cmp.Or(p.CPUModel, "host")
	}
	return cmp.Or(p.CPUModel, "max")
}

// cpuOption is the value of -cpu.
func (p platform) cpuOption() string {
	switch {
	case p.CPUModel != "":
		// Left to itself, QEMU would drop what the host lacks, and guests would differ unseen.
		return p.CPUModel + ",enforce=on,vmx=off,svm=off"
	case p.Accelerator == KVM:
		return "host,vmx=off,svm=off"
	default:
		// Five-level paging and the string instructions that guests take for fast emulate slowly.
		return "max,la57=off,erms=off,fsrm=off,svm=off"
	}
}

// canRun reports why a guest that was saved on another platform cannot go on here.
func (p platform) canRun(saved platform) error {
	switch {
	case saved.Accelerator != p.Accelerator:
		return fmt.Errorf("it ran with the accelerator %s, and this host has %s", saved.Accelerator, p.Accelerator)
	case saved.CPUModel != p.CPUModel:
		return fmt.Errorf("it ran with the CPU model %s, and this host has %s", saved.model(), p.model())
	case saved.CPUIdentity != p.CPUIdentity:
		return fmt.Errorf("it ran on the processor %s, and this host has %s", saved.CPUIdentity, p.CPUIdentity)
	// The rate is measured, so it differs a little even on one machine.
	case max(saved.TSCKHz-p.TSCKHz, p.TSCKHz-saved.TSCKHz) > max(saved.TSCKHz, p.TSCKHz)/1000:
		return fmt.Errorf("its clock counts at %d kHz, and this host's at %d kHz", saved.TSCKHz, p.TSCKHz)
	}
	return nil
}

func (p platform) message() *snapshotv1.Platform {
	accelerator := "emulation"
	if p.Accelerator == KVM {
		accelerator = "kvm"
	}
	return &snapshotv1.Platform{
		Architecture: runtime.GOARCH, Accelerator: accelerator, CpuModel: p.model(), CpuIdentity: p.CPUIdentity, TscKhz: uint64(p.TSCKHz),
	}
}

// Platform returns the processor that new VMs see. Only VMs that were saved on a like one can be restored.
func (l *Launcher) Platform() *snapshotv1.Platform { return l.platform.message() }

// firstProcessor returns the first entry of /proc/cpuinfo.
var firstProcessor = sync.OnceValue(func() map[string]string {
	processors, _ := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(processors), "\n\n")
	fields := map[string]string{}
	for line := range strings.Lines(first) {
		key, value, _ := strings.Cut(line, ":")
		fields[strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	return fields
})

// switchableFeatures are those that firmware, microcode or a hypervisor may hide on one processor
// of a model. The whole list of flags would change with the kernel, and strand every snapshot.
var switchableFeatures = []string{"aes", "amx_tile", "avx", "avx2", "avx512f", "hle", "la57", "pku", "rdrand", "rdseed", "rtm", "xsaves"}

func cpuIdentity(processor map[string]string) string {
	identity := strings.Join([]string{processor["vendor_id"], processor["cpu family"], processor["model"], processor["stepping"]}, "-")
	flags := strings.Fields(processor["flags"])
	for _, feature := range switchableFeatures {
		if slices.Contains(flags, feature) {
			identity += "+" + feature
		}
	}
	return identity
}

// Platform returns the processor that the VM's guest sees.
func (vm *VM) Platform() *snapshotv1.Platform { return vm.currentRecord().Shape.message() }
