// Package capacity works out what a host offers to VMs, and keeps count of what it has given out.
package capacity

import (
	"fmt"
	"sync"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Claim is what one VM holds.
type Claim struct {
	Charge  *podv1.Resources
	Address string
}

// Ledger is a host's offer and the claims on it. It is safe for concurrent use.
type Ledger struct {
	// full is the offer while nothing is withheld.
	full *podv1.Resources

	mu      sync.Mutex
	offered *podv1.Resources
	version uint64
	claims  map[string]Claim
}

// NewLedger returns an empty ledger whose versions start at firstVersion.
func NewLedger(offered *podv1.Resources, firstVersion uint64) *Ledger {
	return &Ledger{full: offered, offered: offered, version: firstVersion, claims: map[string]Claim{}}
}

// Admit records a pod's claim, or says why it does not fit.
func (l *Ledger) Admit(uid string, claim Claim) *hostv1.Refusal {
	l.mu.Lock()
	defer l.mu.Unlock()
	for holder, other := range l.claims {
		if other.Address == claim.Address {
			return refuse(hostv1.Refusal_REASON_ADDRESS_IN_USE, "pod %s has the address %s", holder, claim.Address)
		}
	}
	used, want := l.used(), claim.Charge
	if used.Pods >= l.offered.Pods {
		return refuse(hostv1.Refusal_REASON_TOO_MANY_PODS, "the host runs its limit of %d pods", l.offered.Pods)
	}
	if free := max(l.offered.MilliCpu-used.MilliCpu, 0); want.GetMilliCpu() > free {
		return refuse(hostv1.Refusal_REASON_NO_CPU, "the VM needs %dm of CPU and %dm is free", want.GetMilliCpu(), free)
	}
	if free := max(l.offered.MemoryBytes-used.MemoryBytes, 0); want.GetMemoryBytes() > free {
		return refuse(hostv1.Refusal_REASON_NO_MEMORY, "the VM needs %dMi of memory and %dMi is free", want.GetMemoryBytes()>>20, free>>20)
	}
	if free := max(l.offered.DiskBytes-used.DiskBytes, 0); want.GetDiskBytes() > free {
		return refuse(hostv1.Refusal_REASON_NO_DISK, "the VM needs %dMi of disk and %dMi is free", want.GetDiskBytes()>>20, free>>20)
	}
	l.claims[uid] = claim
	l.version++
	return nil
}

func refuse(reason hostv1.Refusal_Reason, format string, args ...any) *hostv1.Refusal {
	return &hostv1.Refusal{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Restore records the claim of a pod that was admitted earlier, even if the offer has shrunk since.
func (l *Ledger) Restore(uid string, claim Claim) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.claims[uid] = claim
	l.version++
}

// Release drops a pod's claim, if it has one.
func (l *Ledger) Release(uid string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, held := l.claims[uid]; held {
		delete(l.claims, uid)
		l.version++
	}
}

// WithholdDisk takes an amount off the offer, in place of the last.
func (l *Ledger) WithholdDisk(bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if left := max(l.full.DiskBytes-bytes, 0); left != l.offered.DiskBytes {
		l.offered = proto.CloneOf(l.full)
		l.offered.DiskBytes = left
		l.version++
	}
}

// UnclaimedDisk returns the part of the full offer that no pod has. It may be negative.
func (l *Ledger) UnclaimedDisk() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.full.DiskBytes - l.used().DiskBytes
}

// Capacity returns the offer and its use.
func (l *Ledger) Capacity() *hostv1.Capacity {
	l.mu.Lock()
	defer l.mu.Unlock()
	return &hostv1.Capacity{Version: l.version, Offered: l.offered, Used: l.used()}
}

func (l *Ledger) used() *podv1.Resources {
	used := &podv1.Resources{Pods: int64(len(l.claims))}
	for _, claim := range l.claims {
		used.MilliCpu += claim.Charge.GetMilliCpu()
		used.MemoryBytes += claim.Charge.GetMemoryBytes()
		used.DiskBytes += claim.Charge.GetDiskBytes()
	}
	return used
}
