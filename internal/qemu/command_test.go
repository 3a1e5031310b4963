package qemu

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

var smallShape = shape{platform: platform{Accelerator: Emulation, TSCKHz: 2_000_000}, VCPUs: 1, MemoryMiB: 256}

func TestAnIDCannotBecomeAnOption(t *testing.T) {
	plain := command(record{ID: "a", Shape: smallShape}, attachments{}, diskCaps{}).Args
	name := slices.Index(plain, "-name") + 1
	rapid.Check(t, func(t *rapid.T) {
		id := rapid.OneOf(rapid.String(), rapid.StringMatching(`[a-z,=%/. \n-]{1,80}`)).Draw(t, "id")
		args := command(record{ID: id, Shape: smallShape}, attachments{}, diskCaps{}).Args
		require.Regexp(t, `^guest=[\w-]{0,64}$`, args[name])
		args[name] = plain[name]
		require.Equal(t, plain, args)
	})
}

func TestKVMKeepsTheGuestsMitigations(t *testing.T) {
	line := strings.Join(command(record{Shape: shape{platform: platform{Accelerator: KVM}}}, attachments{}, diskCaps{}).Args, " ")
	assert.Contains(t, line, "-accel kvm")
	for _, emulatorOnly := range []string{"tcg", "mitigations=off", "tsc_early_khz"} {
		assert.NotContains(t, line, emulatorOnly)
	}
}

func TestABadSizeIsNamed(t *testing.T) {
	for want, machine := range map[string]*podv1.Machine{
		"vCPUs, not 0":        nil,
		"vCPUs, not 129":      {Vcpus: 129, MemoryBytes: 256 * mib, DiskBytes: 1 << 30},
		"not 268435457 bytes": {Vcpus: 1, MemoryBytes: 256*mib + 1, DiskBytes: 1 << 30},
		"not -1048576 bytes":  {Vcpus: 1, MemoryBytes: -mib, DiskBytes: 1 << 30},
		"disk must have":      {Vcpus: 1, MemoryBytes: 256 * mib},
	} {
		assert.ErrorContains(t, Spec{ID: "a", Dir: "b", Machine: machine}.check(), want)
	}
}

func TestTheAcceleratorIsOneThatBoots(t *testing.T) {
	for name, c := range map[string]struct {
		hasKVM, allowEmulation bool
		boots                  []Accelerator
		want                   Accelerator
		wantErr                string
	}{
		"KVM works":            {hasKVM: true, allowEmulation: true, boots: []Accelerator{KVM, Emulation}, want: KVM},
		"KVM only opens":       {hasKVM: true, allowEmulation: true, boots: []Accelerator{Emulation}, want: Emulation},
		"that, no emulation":   {hasKVM: true, boots: []Accelerator{Emulation}, wantErr: "--allow-emulation): silence"},
		"no KVM, no emulation": {boots: []Accelerator{KVM, Emulation}, wantErr: "no /dev/kvm"},
		"nothing boots":        {allowEmulation: true, wantErr: "even under emulation"},
	} {
		warned := false
		got, err := firstThatBoots(t.Context(), c.hasKVM, c.allowEmulation, "", func(_ context.Context, p platform) error {
			if !slices.Contains(c.boots, p.Accelerator) {
				return errors.New("silence")
			}
			return nil
		}, func(error) { warned = true })
		if c.wantErr != "" {
			assert.ErrorContains(t, err, c.wantErr, name)
			continue
		}
		require.NoError(t, err, name)
		assert.Equal(t, c.want, got.Accelerator, name)
		assert.Equal(t, c.want == Emulation, warned, name)
	}
}
