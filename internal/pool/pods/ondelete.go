package pods

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

const (
	reasonNotSaved = "SnapshotOnDeleteFailed"
	// saveOnDeletePause is how often a save that holds up a deletion is asked for again.
	saveOnDeletePause = 5 * time.Second
)

// keepFinalizer holds the object of a pod that is to be saved on deletion. Without that, a deletion
// with no grace period would remove it before the pool could act.
func (p *pass) keepFinalizer(ctx context.Context) error {
	name, _ := podspec.SnapshotName(p.pod, api.AnnotationSnapshotOnDelete) // A bad name can still be put right.
	wanted, present := name != "" && !podcache.Ended(p.pod), slices.Contains(p.pod.Finalizers, api.FinalizerSnapshot)
	if wanted == present || wanted && p.pod.DeletionTimestamp != nil {
		return nil
	}
	finalizers := slices.DeleteFunc(slices.Clone(p.pod.Finalizers), func(name string) bool { return name == api.FinalizerSnapshot })
	if wanted {
		finalizers = append(finalizers, api.FinalizerSnapshot)
	}
	patch, err := json.Marshal(map[string]any{
		"metadata": map[string]any{"uid": p.pod.UID, "resourceVersion": p.pod.ResourceVersion, "finalizers": finalizers},
	})
	if err != nil {
		return err
	}
	written, err := p.Client.CoreV1().Pods(p.pod.Namespace).Patch(ctx, p.pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if err != nil {
		return fmt.Errorf("update the finalizer %s: %w", api.FinalizerSnapshot, err)
	}
	written.ManagedFields = nil
	p.pod, p.memo.written = written, written
	return nil
}

// saveOnDelete works towards the VMSnapshot that a deleted pod asks for, and sets unsaved while the
// deletion has to wait for it.
func (p *pass) saveOnDelete(ctx context.Context) {
	name, err := podspec.SnapshotName(p.pod, api.AnnotationSnapshotOnDelete)
	switch {
	case name == "" || name == p.memo.savedAs || podcache.Ended(p.pod) || p.report.GetStopping():
		return
	case p.pod.DeletionTimestamp == nil:
		if err != nil {
			p.complain(reasonNotSaved, "A deletion would wait for this to be put right: "+err.Error())
		}
		return
	case p.pod.Status.Phase != corev1.PodRunning && !containersRun(p.report):
		p.complain(reasonNotSaved, fmt.Sprintf("The pod is deleted without VMSnapshot %s, since it never ran", name))
		return
	case p.namespaceEnding(ctx):
		// Its other objects go only after its pods, so one that is in the way would never go.
		p.memo.savedAs = name
		p.complain(reasonNotSaved, fmt.Sprintf("The pod is deleted without VMSnapshot %s, which would go with its namespace", name))
		return
	}

	p.unsaved = true
	p.queue.AddAfter(p.pod.UID, saveOnDeletePause)
	// A pod that is falling asleep, waking up or moving first gets to one side.
	if steady := p.sleep.Stage == placement.Awake && p.report.GetSuspension() == nil || p.sleep.Stage == placement.Asleep; !steady || p.move.UnderWay() {
		return
	}
	if err == nil {
		err = p.Snapshots.SaveOnDelete(ctx, p.pod, name)
	}
	notReady, _ := errors.AsType[*snapshots.NotReady](err)
	switch {
	case err == nil:
		p.unsaved, p.memo.savedAs = false, name
		p.Recorder.Eventf(p.pod, corev1.EventTypeNormal, "SnapshotOnDelete", "Saved as VMSnapshot %s", name)
	case notReady == nil || notReady.Failed:
		p.notSaved = fmt.Sprintf("The pod is kept until it is saved, or %s is removed: %v", api.AnnotationSnapshotOnDelete, err)
		p.complain(reasonNotSaved, p.notSaved)
	}
}

// namespaceEnding reports whether the pod's namespace is known to be being deleted.
func (p *pass) namespaceEnding(ctx context.Context) bool {
	// The controller may list namespaces, but not get one.
	named := fields.OneTermEqualSelector(metav1.ObjectNameField, p.pod.Namespace)
	list, err := p.Client.CoreV1().Namespaces().List(ctx, metav1.ListOptions{FieldSelector: named.String()})
	if err != nil {
		p.Logger.Warn("Cannot tell whether a pod's namespace is being deleted", "namespace", p.pod.Namespace, "err", err)
		return false
	}
	return slices.ContainsFunc(list.Items, func(namespace corev1.Namespace) bool { return namespace.DeletionTimestamp != nil })
}

// awaitedSnapshot names the VMSnapshot, if any, on whose changes the next step depends.
func (p *pass) awaitedSnapshot() string {
	annotation := api.AnnotationSnapshotOnDelete
	if p.forking() {
		annotation = api.AnnotationRestoreFrom
	} else if p.pod.DeletionTimestamp == nil {
		return ""
	}
	name, _ := podspec.SnapshotName(p.pod, annotation) // No snapshot has a bad name.
	return name
}
