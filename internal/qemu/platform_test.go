package qemu

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestACPUModelCannotBecomeAnOption(t *testing.T) {
	for _, good := range []string{"", "host", "Haswell-v4", "Opteron_G5"} {
		assert.NoError(t, CheckCPUModel(good))
	}
	for _, bad := range []string{"host,vmx=on", "-snapshot", "Haswell ", "Haswell\n", "?", "a=b"} {
		assert.ErrorContains(t, CheckCPUModel(bad), "not the name of a QEMU CPU model", bad)
	}
	_, err := NewLauncher(t.Context(), Config{StateDir: t.TempDir(), CPUModel: "host,vmx=on"})
	assert.ErrorContains(t, err, "not the name of a QEMU CPU model")
}

func TestOnlyAGuestThatSeesTheHostsProcessorIsTiedToIt(t *testing.T) {
	kvm := platform{Accelerator: KVM}
	assert.NotEmpty(t, kvm.withModel("").CPUIdentity)
	assert.Equal(t, kvm.withModel(""), kvm.withModel("host"))
	assert.Equal(t, "host", kvm.withModel("").message().CpuModel)
	assert.Empty(t, kvm.withModel("Haswell-v4").CPUIdentity)
	assert.Contains(t, kvm.withModel("Haswell-v4").cpuOption(), "Haswell-v4,enforce=on")
	assert.Equal(t, smallShape.platform, smallShape.withModel("host"))

	processor := map[string]string{"vendor_id": "GenuineIntel", "cpu family": "6", "model": "85", "stepping": "7", "flags": "fpu rtm md_clear avx2"}
	assert.Equal(t, "GenuineIntel-6-85-7+avx2+rtm", cpuIdentity(processor))
}

func TestAMissingCPUModelDoesNotLeadToEmulation(t *testing.T) {
	_, err := firstThatBoots(t.Context(), true, true, "EPYC-v1", func(_ context.Context, p platform) error {
		if p.Accelerator == KVM && p.CPUModel != "" {
			return errors.New("no sse4a")
		}
		return nil
	}, func(error) { t.Error("emulation was chosen") })
	assert.ErrorContains(t, err, "not with the CPU model EPYC-v1")
	assert.ErrorContains(t, err, "no sse4a")
}

func TestASavedVMRunsOnlyOnALikeMachine(t *testing.T) {
	for want, change := range map[string]func(*shape){
		"":                      func(s *shape) { s.TSCKHz += 1500 },
		"counts at 2003000 kHz": func(s *shape) { s.TSCKHz += 3000 },
		"counts at 1997000 kHz": func(s *shape) { s.TSCKHz -= 3000 },
		"accelerator kvm":       func(s *shape) { s.Accelerator = KVM },
		"CPU model a,b":         func(s *shape) { s.CPUModel = "a,b" },
		"processor other":       func(s *shape) { s.CPUIdentity = "other" },
		"had 2 vCPUs":           func(s *shape) { s.VCPUs = 2 },
		"and 512 MiB":           func(s *shape) { s.MemoryMiB = 512 },
	} {
		saved := smallShape
		change(&saved)
		if want == "" {
			assert.NoError(t, smallShape.canRun(saved))
		} else {
			assert.ErrorContains(t, smallShape.canRun(saved), want)
		}
	}
}
