package qemu

import (
	"fmt"
	"path/filepath"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/guestlink"
)

func buildOf(b *bundle.Bundle) *snapshotv1.Build {
	return &snapshotv1.Build{Bundle: b.Digest, Qemu: b.QEMUVersion, Kernel: b.KernelRelease, Agent: b.AgentVersion}
}

// Build describes what new VMs run on.
func (l *Launcher) Build() *snapshotv1.Build { return buildOf(l.bundle) }

// Build describes what the VM runs on. It has only the digest if the bundle's manifest is damaged.
func (vm *VM) Build(stateDir string) *snapshotv1.Build {
	digest := vm.currentRecord().Bundle
	if b, err := bundle.Open(filepath.Join(layout(stateDir).bundles(), digest)); err == nil && b.Digest == digest {
		return buildOf(b)
	}
	return &snapshotv1.Build{Bundle: digest}
}

// checkAgent keeps a host from taking a VM that it could run but not talk to.
func checkAgent(b *bundle.Bundle) error {
	if b.AgentProtocol > guestlink.ProtocolVersion {
		return fmt.Errorf("its agent, version %.64s, speaks protocol %d, and this hostd only up to %d: upgrade hostd",
			b.AgentVersion, b.AgentProtocol, guestlink.ProtocolVersion)
	}
	return nil
}
