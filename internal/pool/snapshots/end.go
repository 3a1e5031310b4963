package snapshots

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/copies"
)

const (
	// deletionPatience is how long a host or registry that fails can hold up a deletion.
	deletionPatience = 2 * time.Minute
	artifactTimeout  = 20 * time.Second
)

// expire deletes a snapshot whose time is up, unless it has changed since it was read.
func (p *pass) expire(ctx context.Context) (expired bool, err error) {
	at := expiry(p.snapshot)
	if at == nil {
		return false, nil
	}
	if left := time.Until(at.Time); left > 0 {
		p.lookAgain(left)
		return false, nil
	}
	err = p.Client.In(p.snapshot.Namespace).Delete(ctx, p.snapshot.Name, metav1.DeleteOptions{
		Preconditions: &metav1.Preconditions{UID: &p.snapshot.UID, ResourceVersion: &p.snapshot.ResourceVersion},
	})
	if err == nil {
		p.Recorder.Eventf(p.snapshot, corev1.EventTypeNormal, "Expired", "Deleted, since its ttl of %s has passed", p.snapshot.Spec.TTL)
	}
	return true, err
}

// addFinalizer comes before the capture. Without it, a deletion that no controller saw would look like
// a restore of etcd, after which the copies are kept.
func (p *pass) addFinalizer(ctx context.Context) error {
	if slices.Contains(p.snapshot.Finalizers, v1alpha1.FinalizerData) {
		return nil
	}
	return p.setFinalizers(ctx, append(slices.Clone(p.snapshot.Finalizers), v1alpha1.FinalizerData))
}

func (p *pass) setFinalizers(ctx context.Context, finalizers []string) error {
	next := p.snapshot.DeepCopy()
	next.Finalizers = finalizers
	written, err := p.Client.In(next.Namespace).Update(ctx, next, metav1.UpdateOptions{})
	if err == nil {
		p.snapshot, p.memo.written = written, written
	}
	return err
}

func (p *pass) finalize(ctx context.Context) error {
	snapshot := p.snapshot
	p.memo.capture.stop()
	own := p.Copies.ReleaseOwn(nameOf(snapshot))
	if !slices.Contains(snapshot.Finalizers, v1alpha1.FinalizerData) {
		return nil
	}
	if !own {
		return p.removeFinalizer(ctx)
	}
	if p.memo.endingSince.IsZero() {
		p.memo.endingSince = time.Now()
	}
	age := time.Since(p.memo.endingSince)
	if hosts := p.Copies.Lingering(snapshot.Status.ID); len(hosts) > 0 {
		if age < deletionPatience {
			p.lookAgain(max(settlePause, age/10))
			return nil
		}
		p.Recorder.Eventf(snapshot, corev1.EventTypeWarning, "CopyLeft", "Host %s has not dropped its copy yet", hosts[0])
	}
	if err := p.deleteArtifact(ctx); err != nil {
		if !errors.Is(err, copies.ErrUndeletable) && age < deletionPatience {
			p.Recorder.Eventf(snapshot, corev1.EventTypeWarning, "ArtifactNotDeleted", "The deletion waits for the registry, for at most %s: %.400s", deletionPatience, err)
			return err
		}
		p.Recorder.Eventf(snapshot, corev1.EventTypeWarning, "ArtifactLeft", "The snapshot stays in the registry: %.400s", err)
	}
	return p.removeFinalizer(ctx)
}

func (p *pass) removeFinalizer(ctx context.Context) error {
	return p.setFinalizers(ctx, slices.DeleteFunc(slices.Clone(p.snapshot.Finalizers), func(name string) bool { return name == v1alpha1.FinalizerData }))
}

func (p *pass) deleteArtifact(ctx context.Context) error {
	snapshot, registry := p.snapshot, p.Copies.Registry
	switch {
	case snapshot.Spec.RetainArtifact || snapshot.Spec.Artifact != "" || snapshot.Status.Manifest == "":
		return nil
	case registry == nil && snapshot.Status.Artifact == "":
		return nil
	case registry == nil:
		return fmt.Errorf("%s %w: the pool no longer has a registry", snapshot.Status.Artifact, copies.ErrUndeletable)
	}
	ctx, cancel := context.WithTimeout(ctx, artifactTimeout)
	defer cancel()
	// By the tag if need be, since a push may have ended without anyone hearing of it.
	return registry.Delete(ctx, snapshot.Namespace, cmp.Or(snapshot.Status.Artifact, registry.Reference(snapshot.Status.ID)))
}
