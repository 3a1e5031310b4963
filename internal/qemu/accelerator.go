package qemu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/vmpool/vmpool/internal/qemu/process"
)

// Accelerator is how guest code is run.
type Accelerator string

const (
	// KVM is hardware virtualisation.
	KVM Accelerator = "kvm"
	// Emulation is QEMU's translator. It is slow, and no security boundary.
	Emulation Accelerator = "tcg"
)

// bootDeadline is many times what a boot takes on a busy host. The kernel has to index all of RAM.
func (s shape) bootDeadline() time.Duration {
	forMemory := time.Duration(s.MemoryMiB/1024) * time.Second
	if s.Accelerator == KVM {
		return 20*time.Second + forMemory
	}
	return 5*time.Minute + forMemory
}

// probeResult saves a restart the boot. It holds until the machine, the bundle or the CPU model changes.
type probeResult struct {
	versioned
	BootID   string   `json:"bootID"`
	Bundle   string   `json:"bundle"`
	HasKVM   bool     `json:"hasKVM"`
	Platform platform `json:"platform"`
}

func hasKVM() bool {
	info, err := os.Stat("/dev/kvm")
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}

func (l *Launcher) choosePlatform(ctx context.Context) (platform, error) {
	boot, err := process.BootID()
	if err != nil {
		return platform{}, err
	}
	result := probeResult{versioned: currentVersion, BootID: boot, Bundle: l.bundle.Digest, HasKVM: hasKVM()}
	var last probeResult
	lastErr := readJSON(l.state.probe(), &last)
	result.Platform = last.Platform
	known := lastErr == nil && last == result && (last.Platform.Accelerator == KVM || l.config.AllowEmulation)
	if known && last.Platform == last.Platform.withModel(l.config.CPUModel) {
		return last.Platform, nil
	}
	tryBoot := func(ctx context.Context, p platform) error {
		if known && p.Accelerator == KVM && last.Platform.Accelerator != KVM {
			return errors.New("KVM did not work at the last probe")
		}
		return l.tryBoot(ctx, p)
	}
	result.Platform, err = firstThatBoots(ctx, result.HasKVM, l.config.AllowEmulation, l.config.CPUModel, tryBoot, func(cause error) {
		l.log.Warn("using emulation, which is slow and no security boundary", "cause", cause)
	})
	if err != nil || errors.Is(lastErr, errNewerFormat) {
		return result.Platform, err
	}
	return result.Platform, writeJSON(l.state.probe(), result)
}

// firstThatBoots trusts nothing less than a guest's answer: under nested virtualisation /dev/kvm
// can open and run a VM that never executes its kernel.
func firstThatBoots(ctx context.Context, hasKVM, allowEmulation bool, model string, boot func(context.Context, platform) error, warn func(error)) (platform, error) {
	kvmErr := errors.New("there is no /dev/kvm")
	if hasKVM {
		kvm := platform{Accelerator: KVM}.withModel(model)
		if kvmErr = boot(ctx, kvm); kvmErr == nil {
			return kvm, nil
		}
		// A wrong setting is no reason to give up KVM.
		if kvm.CPUModel != "" && boot(ctx, kvm.withModel("")) == nil {
			return platform{}, fmt.Errorf("KVM works, but not with the CPU model %s (set --cpu-model to one that this host has): %w", model, kvmErr)
		}
	}
	if ctx.Err() != nil {
		return platform{}, context.Cause(ctx)
	}
	if !allowEmulation {
		return platform{}, fmt.Errorf("KVM does not work, and emulation is not allowed (enable virtualisation, or set --allow-emulation): %w", kvmErr)
	}
	warn(kvmErr)
	emulation := platform{Accelerator: Emulation, TSCKHz: measureTSC()}.withModel(model)
	if err := boot(ctx, emulation); err != nil && emulation.CPUModel != "" {
		return platform{}, fmt.Errorf("no guest boots under emulation with the CPU model %s (see --cpu-model): %w", model, err)
	} else if err != nil {
		return platform{}, fmt.Errorf("no guest boots, even under emulation: %w", err)
	}
	return emulation, nil
}

// defaultPodMemory is the RAM of a pod with one container that states no resources.
const defaultPodMemory = 384 * mib

// tryBoot boots a VM. Unless templates are off, it keeps the result as the first template.
func (l *Launcher) tryBoot(ctx context.Context, p platform) error {
	s := shape{platform: p, VCPUs: 1, MemoryMiB: cmp.Or(l.config.FirstTemplateBytes, defaultPodMemory) / mib}
	if l.config.ColdBoot {
		return l.withScratchVM(ctx, s, nil, func(context.Context, *VM) error { return nil })
	}
	return l.templates.probe(ctx, s)
}

// measureTSC times the time stamp counter against the clock.
func measureTSC() int64 {
	startTicks, start := sampleTSC()
	time.Sleep(50 * time.Millisecond)
	endTicks, end := sampleTSC()
	return int64(float64(endTicks-startTicks) / end.Sub(start).Seconds() / 1000)
}

// sampleTSC returns, of several tries, the one least disturbed by the scheduler.
func sampleTSC() (ticks uint64, at time.Time) {
	best := ^uint64(0)
	for range 100 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if after-before < best {
			best, ticks, at = after-before, before+(after-before)/2, now
		}
	}
	return ticks, at
}
