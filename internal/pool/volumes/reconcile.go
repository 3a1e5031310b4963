package volumes

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
)

const (
	// review catches the reports of pods, which raise no signal here.
	review = time.Second
	// reminderInterval is under the hour for which the API server keeps an event.
	reminderInterval = 30 * time.Minute
)

// reconcile waits for no host: orders last as long as the term, and queue the volume again when they end.
func (c *Controller) reconcile(ctx, term context.Context, id string) error {
	volume := c.latest(id)
	if volume == nil {
		return c.reconcileMissing(ctx, term, id)
	}
	if !belongs(volume, c.Pool) {
		return nil
	}
	if claim := volume.Spec.ClaimRef; claim != nil {
		defer c.wakeWaiters(cache.NewObjectName(claim.Namespace, claim.Name))
	}
	record, err := RecordOf(volume)
	if err != nil {
		c.pinUnreadable(id, err)
		c.remind(volume, "UnreadableRecord", fmt.Sprintf("The pool leaves the volume as it is: %v", err))
		return nil
	}
	c.enter(volume, record)
	s := c.observe(volume, record, c.cachedOwner(record))
	// The cache of a new leader may be behind the record, so only the API server can say that a use is over.
	if _, due := decide(s); due || slices.ContainsFunc(orders(s), func(o order) bool { return o.kind == closeOrder }) {
		owner, err := c.liveOwner(ctx, record)
		if err != nil {
			return err
		}
		s = c.observe(volume, record, owner)
	}
	c.pin(s)
	if next, due := decide(s); due {
		return c.apply(ctx, volume, next)
	}
	c.give(term, id, orders(s))
	c.lookAgain(s)
	if err := c.show(ctx, volume, s); err != nil {
		return err
	}
	return c.reclaim(ctx, volume, s)
}

func (c *Controller) liveOwner(ctx context.Context, record Record) (*corev1.Pod, error) {
	if record.Pod == nil || record.Pod.Name == "" {
		return c.cachedOwner(record), nil
	}
	pod, err := c.Client.CoreV1().Pods(record.Pod.Namespace).Get(ctx, record.Pod.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && pod.UID != record.Pod.UID {
		return nil, nil
	}
	return pod, err
}

// enter brings the indexes and the copies in line with a record. Records are only ever seen in order,
// so a copy that one no longer names is done with.
func (c *Controller) enter(volume *corev1.PersistentVolume, record Record) {
	c.mu.Lock()
	m := c.memoOf(volume.Name)
	last := m.record
	m.orphan = false
	// What kept the last copies from being made need not concern the next.
	if !reflect.DeepEqual(last.Copy, record.Copy) || !reflect.DeepEqual(last.Disk, record.Disk) {
		m.copyFailures, m.copyAfter, m.copyFailure = 0, time.Time{}, ""
	}
	c.index(volume.Name, m, record)
	c.mu.Unlock()
	for _, copied := range record.copies() {
		c.Copies.Want(copies.Want{Name: copyName(volume, copied.ID), Manifest: copied.Manifest, Committed: copied.Manifest != ""})
	}
	for _, copied := range last.copies() {
		if !record.names(copied.ID) {
			c.Copies.Release(copied.ID)
		}
	}
}

// index needs the lock.
func (c *Controller) index(id string, m *memo, record Record) {
	if m.record.Pod != nil {
		c.byPod.remove(m.record.Pod.UID, id)
	}
	for _, use := range m.record.uses() {
		c.byHost.remove(use.Host, id)
	}
	if m.record = record; record.Pod != nil {
		c.byPod.add(record.Pod.UID, id)
	}
	for _, use := range record.uses() {
		c.byHost.add(use.Host, id)
	}
}

func (r Record) names(id string) bool {
	return slices.ContainsFunc(r.copies(), func(copied *Copy) bool { return copied.ID == id })
}

// NamesCopy reports whether a volume needs the snapshot with that ID. One whose record cannot be read may.
func NamesCopy(volume *corev1.PersistentVolume, id string) bool {
	record, err := RecordOf(volume)
	return err != nil || record.names(id)
}

// MayBeBehind reports whether a volume has no copy of its own that a host holds, so that one which its
// record does not name may be all that is left, as after a restore of etcd.
func MayBeBehind(volume *corev1.PersistentVolume, held func(id string) bool) bool {
	record, err := RecordOf(volume)
	return err == nil && !record.Erased && (record.Copy == nil || !held(record.Copy.ID))
}

func copyName(volume *corev1.PersistentVolume, id string) *hostv1.SnapshotName {
	return &hostv1.SnapshotName{
		Id: id, OwnerKind: hostv1.SnapshotName_OWNER_KIND_VOLUME, Namespace: copies.VolumeNamespace, OwnerName: volume.Name, OwnerUid: string(volume.UID),
	}
}

// pin keeps the hosts that the volume depends on from being drained.
func (c *Controller) pin(s *situation) {
	_, words := s.describe()
	c.Ledger.PinVolume(s.name, s.needed(), words)
}

func (c *Controller) pinUnreadable(id string, why error) {
	var hosts []string
	for name := range c.viewHosts(id, nil) {
		hosts = append(hosts, name)
	}
	c.Ledger.PinVolume(id, hosts, why.Error())
}

func (c *Controller) apply(ctx context.Context, volume *corev1.PersistentVolume, next change) error {
	annotations := map[string]string{api.AnnotationVolumeRecord: next.String()}
	if next.answered {
		annotations[api.AnnotationAcceptOlder] = ""
	}
	if err := c.write(ctx, volume, annotations, volume.Finalizers); err != nil {
		return err
	}
	if next.reason != "" {
		c.Recorder.Event(volume, next.kind, next.reason, next.message)
	}
	return nil
}

// write fails with a conflict if the volume has changed since it was read. An empty annotation is removed.
func (c *Controller) write(ctx context.Context, volume *corev1.PersistentVolume, annotations map[string]string, finalizers []string) error {
	type metadata struct {
		ResourceVersion string             `json:"resourceVersion"`
		Annotations     map[string]*string `json:"annotations,omitempty"`
		Finalizers      []string           `json:"finalizers"`
	}
	changes := metadata{volume.ResourceVersion, map[string]*string{}, finalizers}
	for key, value := range annotations {
		if changes.Annotations[key] = nil; value != "" {
			changes.Annotations[key] = &value
		}
	}
	patch, err := json.Marshal(map[string]metadata{"metadata": changes})
	if err != nil {
		return err
	}
	written, err := c.Client.CoreV1().PersistentVolumes().Patch(ctx, volume.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := c.written[volume.Name]; last == nil || newer(written, last) {
		c.written[volume.Name] = written
	}
	// The next step need not wait for the watch.
	c.queue.Add(volume.Name)
	return nil
}

func (c *Controller) lookAgain(s *situation) {
	due := s.Changed.Add(s.interval)
	if s.Disk == nil || s.Disk.Closed || s.copyAfter.After(due) {
		due = s.copyAfter
	}
	switch {
	case s.settling || len(s.Pending) > 0 && s.trouble().why == "":
		c.queue.AddAfter(s.name, review)
	case due.After(s.now):
		// The situation's clock has whole seconds.
		c.queue.AddAfter(s.name, max(time.Until(due), review/10))
	}
}

// show keeps the annotations for people true, and tells of a volume that has got into trouble.
func (c *Controller) show(ctx context.Context, volume *corev1.PersistentVolume, s *situation) error {
	if s.awaited() {
		return nil
	}
	state, words := s.describe()
	shown := map[string]string{
		api.AnnotationVolumeState: string(state), api.AnnotationVolumeMessage: words,
		api.AnnotationHost: "", api.AnnotationVolumeCopies: strings.Join(s.copy.Holders, ","), api.AnnotationVolumeCopied: "",
	}
	if s.Disk != nil && (!s.current() || s.has(*s.Disk)) {
		shown[api.AnnotationHost] = s.Disk.Host
	}
	if s.Copy != nil {
		shown[api.AnnotationVolumeCopied] = s.Copy.Taken.UTC().Format(time.RFC3339)
	}
	c.mu.Lock()
	c.memoOf(s.name).state = state
	c.mu.Unlock()
	for key, value := range shown {
		if volume.Annotations[key] == value {
			delete(shown, key)
		}
	}
	if len(shown) == 0 {
		return nil
	}
	if err := c.write(ctx, volume, shown, volume.Finalizers); err != nil {
		return err
	}
	if reason := map[State]string{Lost: ReasonLost, Unavailable: ReasonUnavailable}[State(shown[api.AnnotationVolumeState])]; reason != "" {
		c.Recorder.Eventf(volume, corev1.EventTypeWarning, reason, "No other pod can have the volume: %s", words)
	}
	return nil
}

// reclaim follows the reclaim policy. The data goes only with the object, and only under Delete.
func (c *Controller) reclaim(ctx context.Context, volume *corev1.PersistentVolume, s *situation) error {
	deleted := volume.DeletionTimestamp != nil
	switch {
	case !deleted && volume.Status.Phase == corev1.VolumeReleased && deletes(volume):
		return c.Client.CoreV1().PersistentVolumes().Delete(ctx, volume.Name, metav1.DeleteOptions{
			Preconditions: &metav1.Preconditions{UID: &volume.UID, ResourceVersion: &volume.ResourceVersion},
		})
	case deleted && s.erased() && slices.Contains(volume.Finalizers, api.FinalizerVolume):
		c.erased.Add(volume.Name, nil)
		return c.write(ctx, volume, nil, slices.DeleteFunc(slices.Clone(volume.Finalizers), func(name string) bool { return name == api.FinalizerVolume }))
	case deleted && !s.Erased && unclaimed(volume):
		c.remind(volume, "VolumeRetained", "The volume stays, since nothing else could reach its data. To delete both, set persistentVolumeReclaimPolicy to Delete")
	}
	return nil
}

// reminderDue reports whether it is time for a complaint that lasts, and comes back when it is again.
func (c *Controller) reminderDue(id string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	m := c.memoOf(id)
	due := !time.Now().Before(m.remindAt)
	if due {
		m.remindAt = time.Now().Add(reminderInterval)
	}
	c.queue.AddAfter(id, time.Until(m.remindAt))
	return due
}

func (c *Controller) remind(volume *corev1.PersistentVolume, reason, message string) {
	if c.reminderDue(volume.Name) {
		c.Recorder.Event(volume, corev1.EventTypeWarning, reason, message)
	}
}

// reconcileMissing deals with an ID for which the cache has no volume. Its copies, unless it was
// erased, stay until a leader judges them as orphans.
func (c *Controller) reconcileMissing(ctx, term context.Context, id string) error {
	hosts := c.viewHosts(id, nil)
	c.mu.Lock()
	m := c.memoOf(id)
	c.index(id, m, Record{})
	if m.state = ""; len(hosts) == 0 {
		delete(c.memos, id)
	}
	judged := m.orphan
	c.mu.Unlock()
	_, erased := c.erased.Get(id)
	if erased || len(hosts) == 0 {
		c.Ledger.PinVolume(id, nil, "")
	}
	if len(hosts) == 0 || !erased && judged && !c.reminderDue(id) {
		return nil
	}
	if !erased {
		// With no error the cache is behind, and will bring the volume.
		if _, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, id, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
	}
	var drops []order
	var kept []string
	for name, host := range hosts {
		switch {
		case !host.known() || host.disk == nil:
		case erased || !c.Orphan(id, name):
			drops = append(drops, order{kind: dropOrder, host: name, serial: host.disk.GetSerial()})
		default:
			kept = append(kept, name)
			c.reminderDue(id)
		}
	}
	slices.Sort(kept)
	c.Ledger.PinVolume(id, kept, "it has no PersistentVolume, and the orphan policy keeps its disk")
	c.give(term, id, drops)
	c.mu.Lock()
	defer c.mu.Unlock()
	m.orphan = len(kept) > 0
	return nil
}
