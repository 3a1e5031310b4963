package volumes

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// bound is a pod's claim with its volume.
type bound struct {
	podspec.Claim
	volume *corev1.PersistentVolume
	record Record
}

func (b bound) blame(obstacle *Obstacle) *Obstacle {
	obstacle.Message = fmt.Sprintf("Claim %s, %s", b.Name, obstacle.Message)
	return obstacle
}

// find returns a pod's volumes in the order of its claims.
func (c *Controller) find(pod *corev1.Pod) (found []bound, _ *Obstacle) {
	for _, wanted := range podspec.Claims(pod) {
		claim := c.Cache.claim(cache.NewObjectName(pod.Namespace, wanted.Name))
		var volume *corev1.PersistentVolume
		if claim != nil {
			volume = c.latest(claim.Spec.VolumeName)
		}
		if obstacle := checkBinding(pod, wanted, claim, volume, c.Pool); obstacle != nil {
			return nil, obstacle
		}
		record, err := RecordOf(volume)
		if err != nil {
			return nil, &Obstacle{Reason: ReasonUnavailable, Message: fmt.Sprintf("Claim %s, volume %s: %v", wanted.Name, volume.Name, err)}
		}
		found = append(found, bound{wanted, volume, record})
	}
	return found, nil
}

// checkBinding says why a pod may not have what its claim is bound to. The claim and the volume may be nil.
func checkBinding(pod *corev1.Pod, wanted podspec.Claim, claim *corev1.PersistentVolumeClaim, volume *corev1.PersistentVolume, pool string) *Obstacle {
	wait := func(why string) *Obstacle {
		return &Obstacle{Reason: ReasonWaiting, Message: fmt.Sprintf("Claim %s %s", wanted.Name, why)}
	}
	refuse := func(format string, args ...any) *Obstacle {
		return &Obstacle{Reason: podspec.ReasonUnsupported, Message: fmt.Sprintf("spec.volumes[%s] is refused: claim %s ", wanted.Volume, wanted.Name) + fmt.Sprintf(format, args...)}
	}
	if claim == nil {
		return wait("does not exist")
	}
	class := ptr.Deref(claim.Spec.StorageClassName, "")
	switch block := ptr.Deref(claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock; {
	case wanted.Ephemeral && !metav1.IsControlledBy(claim, pod):
		return refuse("was not made for this pod")
	case volume == nil || volume.Spec.ClaimRef == nil || volume.Spec.ClaimRef.UID != claim.UID:
		return wait(fmt.Sprintf("of storage class %q is not bound", class))
	case !belongs(volume, pool):
		return refuse("has the storage class %q, whose volumes are not those of pool %s", class, pool)
	case block && wanted.Mounted:
		return refuse("has volumeMode Block, and is in volumeMounts")
	case !block && wanted.Block:
		return refuse("has volumeMode Filesystem, and is in volumeDevices")
	}
	return nil
}

// await has the pod woken at the next change. It comes before the look, so that none is missed.
func (c *Controller) await(pod *corev1.Pod) (forget func()) {
	each := func(change func(cache.ObjectName)) {
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, claim := range podspec.Claims(pod) {
			change(cache.NewObjectName(pod.Namespace, claim.Name))
		}
	}
	each(func(name cache.ObjectName) { c.waiters.add(name, pod.UID) })
	return func() { each(func(name cache.ObjectName) { c.waiters.remove(name, pod.UID) }) }
}

func (c *Controller) wakeWaiters(claim cache.ObjectName) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for uid := range c.waiters[claim] {
		c.wakePod(uid)
	}
	delete(c.waiters, claim)
}

// Needs is what a pod's volumes ask of its placement.
type Needs struct {
	// Hosts have the disks, or else copies.
	Hosts []string
	// Bytes adds up the sizes of the volumes that have a disk on no host.
	Bytes int64
}

// Inspect is for a pod that has no host. It changes nothing.
func (c *Controller) Inspect(pod *corev1.Pod, wakes bool) (needs Needs, _ *Obstacle) {
	forget := c.await(pod)
	found, obstacle := c.find(pod)
	if obstacle != nil {
		return Needs{}, obstacle
	}
	var holders []string
	for _, b := range found {
		s := c.observe(b.volume, b.record, c.cachedOwner(b.record))
		if obstacle := s.obstacle(pod.UID, wakes); obstacle != nil {
			return Needs{}, b.blame(obstacle)
		}
		if uses := s.uses(); slices.ContainsFunc(uses, s.has) {
			needs.Hosts = append(needs.Hosts, uses[slices.IndexFunc(uses, s.has)].Host)
		} else {
			needs.Bytes, holders = needs.Bytes+s.Bytes, append(holders, s.copy.Holders...)
		}
	}
	if len(needs.Hosts) == 0 {
		needs.Hosts = holders
	}
	forget()
	return needs, nil
}

// Unsaved says why a pod that is paused for a snapshot cannot go to sleep on it yet, or nothing once
// each of its volumes has a durable copy to go with it. failing says that this is not going well.
func (c *Controller) Unsaved(pod *corev1.Pod, snapshot string) (why string, failing bool) {
	forget := c.await(pod)
	found, obstacle := c.find(pod)
	if obstacle != nil {
		return obstacle.Message, true
	}
	for _, b := range found {
		if s := c.observe(b.volume, b.record, pod); !s.savedFor(snapshot) {
			return fmt.Sprintf("volume %s is being copied%s", s.name, s.copyTrouble()), s.copyFailure != "" || s.next.Failing || s.trouble().lost
		}
	}
	forget()
	return "", false
}

// Attach records that a placement, which the pod's status names, has the pod's volumes. It may be
// repeated. No host may hear of the placement before it has returned neither an obstacle nor an error.
func (c *Controller) Attach(ctx context.Context, pod *corev1.Pod, to Target) (*Obstacle, error) {
	forget := c.await(pod)
	found, obstacle := c.find(pod)
	if obstacle != nil {
		return obstacle, nil
	}
	// In one order, so that of two pods which want the same volumes one gets them all.
	slices.SortFunc(found, func(a, b bound) int { return cmp.Compare(a.volume.Name, b.volume.Name) })
	host := c.Ledger.Host(to.Host)
	for _, b := range found {
		if _, done := b.record.granted(pod.UID, to.Host, to.Generation); done {
			continue
		}
		store := host.Info.GetVolumes().GetStore()
		if store == "" {
			return &Obstacle{Reason: ReasonHostUnfit, Message: fmt.Sprintf("The hostd of %s keeps no volumes", to.Host)}, nil
		}
		owner := pod
		if !b.record.owns(pod.UID) {
			owner = c.cachedOwner(b.record)
		}
		record, obstacle := grant(c.observe(b.volume, b.record, owner), Pod{UID: pod.UID, Namespace: pod.Namespace, Name: pod.Name}, to, store)
		if obstacle != nil {
			return b.blame(obstacle), nil
		}
		if err := c.apply(ctx, b.volume, change{Record: record}); err != nil {
			return nil, fmt.Errorf("record the use of volume %s: %w", b.volume.Name, err)
		}
	}
	forget()
	return nil, nil
}

// Uses returns what an order must carry to admit a placement, under fresh grants. Once a use has begun
// it returns none: the host has them, and one that has lost them must not begin again.
func (c *Controller) Uses(pod *corev1.Pod, host string, generation uint64) (uses []*hostv1.VolumeUse, _ error) {
	found, _ := c.find(pod)
	for _, b := range found {
		use, granted := b.record.granted(pod.UID, host, generation)
		if !granted || !slices.Contains(b.record.Pending, use) {
			return nil, nil
		}
		described := &hostv1.VolumeUse{Id: b.volume.Name, Serial: use.Serial, SizeBytes: b.record.Bytes, Store: use.Store}
		switch {
		case use.Moved:
			described.Start = &hostv1.VolumeUse_Moved_{Moved: &hostv1.VolumeUse_Moved{}}
		case use.FromDisk != 0:
			described.Start = &hostv1.VolumeUse_Disk{Disk: use.FromDisk}
		case use.FromCopy != "":
			source, err := c.Copies.Source(use.FromCopy, host)
			if err != nil {
				return nil, fmt.Errorf("tell host %s where volume %s is: %w", host, b.volume.Name, err)
			}
			described.Start = &hostv1.VolumeUse_Copy{Copy: source}
		default:
			described.Start = &hostv1.VolumeUse_Blank_{Blank: &hostv1.VolumeUse_Blank{Block: b.Block}}
		}
		uses = append(uses, described)
	}
	return uses, nil
}
