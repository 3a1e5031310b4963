package volumes

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
)

// sighting is all of a host that its volumes depend on.
type sighting struct {
	link      ledger.Link
	givenUp   bool
	inventory *hostv1.VolumeInventory
}

// lookAtHost queues the volumes that a change in a host may concern.
func (c *Controller) lookAtHost(_ context.Context, name string) error {
	host := c.Ledger.Host(name)
	now := sighting{host.Link, host.Lease.GivenUp, host.Info.GetVolumes()}
	c.mu.Lock()
	defer c.mu.Unlock()
	last := c.seen[name]
	if now.link == last.link && now.givenUp == last.givenUp && (now.inventory == last.inventory || proto.Equal(now.inventory, last.inventory)) {
		return nil
	}
	if c.seen[name] = now; now.link == ledger.Absent {
		delete(c.seen, name)
	}
	for _, disk := range last.inventory.GetDisks() {
		c.reporters.remove(disk.GetId(), name)
		c.queue.Add(disk.GetId())
	}
	for _, disk := range now.inventory.GetDisks() {
		c.reporters.add(disk.GetId(), name)
		c.queue.Add(disk.GetId())
	}
	for id := range c.byHost[name] {
		c.queue.Add(id)
	}
	return nil
}

// latest returns the newest version of a volume that this term has seen, or nil.
func (c *Controller) latest(id string) *corev1.PersistentVolume {
	c.mu.Lock()
	defer c.mu.Unlock()
	cached, written := c.Cache.volume(id), c.written[id]
	if cached != nil && written != nil && newer(written, cached) {
		return written
	}
	delete(c.written, id)
	return cached
}

func newer(a, b *corev1.PersistentVolume) bool {
	order, err := resourceversion.CompareResourceVersion(a.ResourceVersion, b.ResourceVersion)
	return err == nil && order > 0
}

// viewHosts describes the hosts that report a disk of the volume, and those of the uses.
func (c *Controller) viewHosts(id string, uses []Use) map[string]hostView {
	c.mu.Lock()
	names := slices.Collect(maps.Keys(c.reporters[id]))
	c.mu.Unlock()
	for _, use := range uses {
		names = append(names, use.Host)
	}
	views := map[string]hostView{}
	for _, name := range names {
		host := c.Ledger.Host(name)
		inventory := host.Info.GetVolumes()
		view := hostView{link: host.Link, givenUp: host.Lease.GivenUp, store: inventory.GetStore()}
		if i := slices.IndexFunc(inventory.GetDisks(), func(disk *hostv1.VolumeDisk) bool { return disk.GetId() == id }); i >= 0 {
			view.disk = inventory.GetDisks()[i]
		}
		views[name] = view
	}
	return views
}

// observe returns a volume's situation. owner is the record's pod, or nil if that is gone.
func (c *Controller) observe(volume *corev1.PersistentVolume, record Record, owner *corev1.Pod) *situation {
	s := &situation{
		Record: record, name: volume.Name, hosts: c.viewHosts(volume.Name, record.uses()), owner: viewOwner(owner),
		interval: c.CopyInterval, accept: volume.Annotations[api.AnnotationAcceptOlder],
		doomed:   volume.DeletionTimestamp != nil && unclaimed(volume) && deletes(volume),
		settling: time.Since(c.began) < settleTime, freshID: copies.NewID(), now: time.Now().UTC().Truncate(time.Second),
	}
	if interval, err := time.ParseDuration(volume.Spec.CSI.VolumeAttributes[parameterCopyInterval]); err == nil {
		s.interval = interval
	}
	if owner != nil && record.Disk != nil {
		if known := c.Ledger.Pod(owner.UID, record.Disk.Host); !known.Lease.GivenUp {
			s.owner.report = known.Reports[record.Disk.Host]
		}
	}
	if record.Copy != nil {
		s.copy = c.Copies.Status(record.Copy.ID)
	}
	if record.Next != nil {
		s.next = c.Copies.Status(record.Next.ID)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if m := c.memos[volume.Name]; m != nil {
		s.copyAfter, s.nextFailed = m.copyAfter, record.Next != nil && m.failedCopy == record.Next.ID
		s.copyFailure = m.copyFailure
	}
	return s
}

func (c *Controller) cachedOwner(record Record) *corev1.Pod {
	if record.Pod == nil {
		return nil
	}
	return c.Pods.ByUID(record.Pod.UID)
}

func viewOwner(pod *corev1.Pod) ownerView {
	if pod == nil || podcache.Ended(pod) {
		return ownerView{gone: true}
	}
	placed, placedErr := placement.Of(pod)
	sleep, sleepErr := placement.HibernationOf(pod)
	move, moveErr := placement.MoveOf(pod)
	if errors.Join(placedErr, sleepErr, moveErr) != nil {
		return ownerView{unreadable: true}
	}
	return ownerView{placed: placed, sleep: sleep, move: move}
}

// unclaimed is false for a new volume too, which is not bound yet and has a claim.
func unclaimed(volume *corev1.PersistentVolume) bool {
	return slices.Contains([]corev1.PersistentVolumePhase{corev1.VolumeReleased, corev1.VolumeAvailable, corev1.VolumeFailed}, volume.Status.Phase)
}

func deletes(volume *corev1.PersistentVolume) bool {
	return volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}
