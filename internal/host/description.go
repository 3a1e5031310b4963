package host

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	// MaxPodBytes bounds a pod's description. It leaves room in a message to the guest for the
	// configuration of the pod's images.
	MaxPodBytes   = 24 << 20
	maxContainers = 128
)

// These names end up in paths on the host.
var (
	uidPattern       = regexp.MustCompile(`^[A-Za-z0-9][-A-Za-z0-9]{0,63}$`)
	labelPattern     = regexp.MustCompile(`^[a-z0-9][-a-z0-9]{0,62}$`)
	subdomainPattern = regexp.MustCompile(`^[a-z0-9][-.a-z0-9]{0,252}$`)
)

func checkUID(uid string) error {
	if !uidPattern.MatchString(uid) {
		return fmt.Errorf("uid: %.80q is not up to 64 letters, digits and hyphens", uid)
	}
	return nil
}

func desiredOf(request *hostv1.EnsurePodRequest) records.Desired {
	desired := records.Desired{Order: orderOf(request.Order), Generation: request.Generation, Pod: records.WireOf(request.Pod), Shared: request.Shared}
	desired.Volumes, desired.VolumeSources = splitUses(request.Volumes)
	if request.Suspend != nil {
		desired.Suspend = &records.Wire[*hostv1.Save]{Message: request.Suspend}
	}
	if restore := request.Restore; restore != nil {
		desired.Restore = &records.Restore{Manifest: restore.Source.GetSubject().GetManifest(), Fork: restore.Fork, Held: restore.Hold, Source: restore.Source}
	}
	if request.MoveTo != nil {
		desired.MoveTo = &records.Wire[*hostv1.MoveTo]{Message: request.MoveTo}
	}
	if incoming := request.Incoming; incoming != nil {
		desired.Incoming = &records.Incoming{Generation: incoming.Generation, Source: incoming.Source}
		if peers := incoming.Source.GetPeers(); len(peers) == 1 {
			desired.Incoming.Host = peers[0].GetHost()
		}
	}
	return desired
}

// checkDesired checks the order that admits a pod.
func checkDesired(desired records.Desired) error {
	if err := checkPod(desired.Pod.Message); err != nil {
		return err
	}
	if desired.Restore != nil {
		if _, err := snapshot.ParseDigest(desired.Restore.Manifest); err != nil {
			return fmt.Errorf("restore.source.subject.manifest: %w", err)
		}
	}
	return errors.Join(checkSuspend(desired), checkIncoming(desired), checkUses(desired))
}

func checkSuspend(desired records.Desired) error {
	if desired.Suspend == nil {
		return nil
	}
	if err := checkSave(desired.Save(), desired.Pod.Message); err != nil {
		return fmt.Errorf("suspend: %w", err)
	}
	return nil
}

func checkSave(save *hostv1.Save, pod *podv1.Pod) error {
	if err := snapshots.CheckName(save.GetName()); err != nil {
		return err
	}
	if save.Name.Namespace != pod.Namespace {
		return fmt.Errorf("name.namespace: the pod is in %s, and its snapshot may not be in %.80q", pod.Namespace, save.Name.Namespace)
	}
	return nil
}

// carriesOn reports whether a later placement takes over the pod that the host has. If not, that
// has to go first. A pod that has run to its end stays ended.
func carriesOn(current, next records.Desired, state hostv1.VMState) bool {
	switch {
	case state == hostv1.VMState_VM_STATE_GONE:
		return true
	case state == hostv1.VMState_VM_STATE_NOT_RESTORED, state == hostv1.VMState_VM_STATE_INCOMING,
		state == hostv1.VMState_VM_STATE_HANDED_OVER, next.Incoming != nil, len(next.Volumes) > 0:
		return false
	case next.Restore != nil && (current.Restore == nil || current.Restore.Manifest != next.Restore.Manifest):
		return false
	default:
		return claimOf(next.Pod.Message).Address == claimOf(current.Pod.Message).Address
	}
}

// reviseRestore keeps what a placement starts from, and takes only the newest word on where it is.
// Only an order that has a restore releases the pod, and for good.
func reviseRestore(current, next *records.Restore) *records.Restore {
	if current == nil {
		return nil
	}
	revised := &records.Restore{Manifest: current.Manifest, Fork: current.Fork, Held: current.Held && (next == nil || next.Held)}
	if next != nil && next.Manifest == current.Manifest {
		revised.Source = next.Source
	}
	return revised
}

// checkPod checks all that the host relies on. The guest checks the rest.
func checkPod(pod *podv1.Pod) error {
	machine, charge := pod.Machine, pod.Machine.GetCharge()
	address, _ := netip.ParseAddr(pod.Network.GetAddress())
	switch {
	case !labelPattern.MatchString(pod.Namespace):
		return fmt.Errorf("namespace: %.80q is not a DNS label", pod.Namespace)
	case !subdomainPattern.MatchString(pod.Name):
		return fmt.Errorf("name: %.80q is not a DNS name", pod.Name)
	case machine.GetVcpus() == 0 || machine.MemoryBytes <= 0 || machine.MemoryBytes%(1<<20) != 0 || machine.DiskBytes <= 0:
		return errors.New("machine: it needs a vCPU, a disk, and a whole number of MiB of memory")
	case charge.GetMemoryBytes() <= 0 || charge.MilliCpu < 0 || charge.DiskBytes < 0:
		return errors.New("machine.charge: it needs memory, and nothing in it may be negative")
	case !address.Is4() || !address.IsGlobalUnicast():
		return fmt.Errorf("network.address: %.80q is not an IPv4 unicast address", pod.Network.GetAddress())
	case pod.RestartPolicy < podv1.RestartPolicy_RESTART_POLICY_ALWAYS || pod.RestartPolicy > podv1.RestartPolicy_RESTART_POLICY_NEVER:
		return fmt.Errorf("restart_policy: %v is not known to this host", pod.RestartPolicy)
	case len(pod.Containers) == 0 || len(pod.Containers) > maxContainers:
		return fmt.Errorf("containers: a pod has from 1 to %d, and this one has %d", maxContainers, len(pod.Containers))
	case proto.Size(pod) > MaxPodBytes:
		return fmt.Errorf("the pod with its volumes' files takes %d bytes, and the limit is %dMi", proto.Size(pod), MaxPodBytes>>20)
	}
	seen := map[string]bool{}
	for _, container := range pod.Containers {
		switch name := container.GetName(); {
		case !labelPattern.MatchString(name):
			return fmt.Errorf("containers: the name %.80q is not a DNS label", name)
		case seen[name]:
			return fmt.Errorf("containers: two are named %q", name)
		case container.Image == nil:
			return fmt.Errorf("containers: %q has no image", name)
		}
		seen[container.Name] = true
	}
	return nil
}

// revise returns the description that replaces current. It keeps what may never change, and may
// alter next.
func revise(current, next *podv1.Pod) (*podv1.Pod, error) {
	stop := current.Stop
	if next.Stop != nil && (stop == nil || next.Stop.GracePeriod.AsDuration() < stop.GracePeriod.AsDuration()) {
		stop = next.Stop
		if current.Stop.GetReason() != "" {
			stop.Reason, stop.Message = current.Stop.Reason, current.Stop.Message
		}
	}
	if next.Network == nil {
		next.Network = &podv1.Network{}
	}
	next.Namespace, next.Name, next.Machine, next.Network.Address = current.Namespace, current.Name, current.Machine, current.Network.Address
	for _, volume := range next.Volumes {
		if !volume.GetFiles().GetKeepCurrent() {
			continue
		}
		// The guest of a later VM has no current files to keep, so the description carries them.
		if i := slices.IndexFunc(current.Volumes, func(v *podv1.Volume) bool { return v.Name == volume.Name }); i >= 0 {
			volume.Source = current.Volumes[i].Source
		}
	}
	if err := checkPod(next); err != nil {
		if next.Stop == nil {
			return nil, err
		}
		// Nothing may stand in the way of a stop.
		next = proto.CloneOf(current)
	}
	next.Stop = stop
	return next, nil
}
