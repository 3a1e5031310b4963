package scheduler

import snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"

// counterTolerance, as one part in so many, allows for rates being measured.
const counterTolerance = 1000

// Platform is the processor that a guest sees, as far as a saved VM depends on it.
type Platform struct {
	Architecture, Accelerator string
	// CPUIdentity tells processors apart under a CPUModel that passes the host's through.
	CPUModel, CPUIdentity string
	// CounterKHz is the rate of a time stamp counter that guests read from the host. Otherwise zero.
	CounterKHz uint64
}

// PlatformOf reads a platform from a message. Nil is the zero Platform.
func PlatformOf(p *snapshotv1.Platform) Platform {
	return Platform{
		Architecture: p.GetArchitecture(), Accelerator: p.GetAccelerator(),
		CPUModel: p.GetCpuModel(), CPUIdentity: p.GetCpuIdentity(), CounterKHz: p.GetTscKhz(),
	}
}

// Refuses says why a host of this platform cannot run a VM that was saved on the other. It is empty
// when it can.
func (p Platform) Refuses(saved Platform) Reason {
	switch {
	case p.Architecture != saved.Architecture:
		return WrongArchitecture
	case p.Accelerator != saved.Accelerator:
		return WrongAccelerator
	case p.CPUModel != saved.CPUModel || p.CPUIdentity != saved.CPUIdentity:
		return WrongCPU
	case max(p.CounterKHz, saved.CounterKHz)-min(p.CounterKHz, saved.CounterKHz) > max(p.CounterKHz, saved.CounterKHz)/counterTolerance:
		return WrongCounterRate
	}
	return ""
}
