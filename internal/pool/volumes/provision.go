package volumes

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
)

// The annotations with which Kubernetes hands a claim to a provisioner, and leaves a volume's deletion to it.
const (
	annotationProvisioner   = "volume.kubernetes.io/storage-provisioner"
	annotationProvisionedBy = "pv.kubernetes.io/provisioned-by"
)

const (
	// parameterCopyInterval is a StorageClass's one parameter, which its volumes keep as an attribute.
	parameterCopyInterval = "copyInterval"

	mib                = 1 << 20
	minBytes, maxBytes = 16 * mib, 8 << 40

	// refusalInterval is how often a refusal is repeated, since events expire and a class can be made anew.
	refusalInterval = time.Minute
)

// CheckCopyInterval says what is wrong with the time between an attached volume's copies.
func CheckCopyInterval(interval time.Duration) error {
	if interval != 0 && interval < time.Second {
		return fmt.Errorf("the time between a volume's copies must be at least 1s, or 0 for none, not %v", interval)
	}
	return nil
}

// belongs reports whether a volume is the pool's. A second object with the same handle is not.
func belongs(volume *corev1.PersistentVolume, pool string) bool {
	source := volume.Spec.CSI
	return source != nil && source.Driver == api.VolumeDriver && source.VolumeHandle == volume.Name &&
		volume.Annotations[annotationProvisionedBy] == api.Provisioner(pool)
}

func (c *Controller) provision(ctx context.Context, name cache.ObjectName) error {
	c.wakeWaiters(name)
	claim := c.Cache.claim(name)
	if claim == nil || claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil || ptr.Deref(claim.Spec.StorageClassName, "") == "" ||
		claim.Annotations[annotationProvisioner] != api.Provisioner(c.Pool) || c.Cache.volume(volumeName(claim)) != nil {
		return nil
	}
	class, err := c.Client.StorageV1().StorageClasses().Get(ctx, *claim.Spec.StorageClassName, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return err
	}
	var volume *corev1.PersistentVolume
	if err == nil {
		volume, err = volumeFor(claim, class, c.Pool)
	}
	if err != nil {
		c.Recorder.Eventf(claim, corev1.EventTypeWarning, "ProvisioningFailed", "Pool %s cannot provision the claim: %v", c.Pool, err)
		c.claims.AddAfter(name, refusalInterval)
		return nil
	}
	switch _, err := c.Client.CoreV1().PersistentVolumes().Create(ctx, volume, metav1.CreateOptions{}); {
	case apierrors.IsAlreadyExists(err):
	case err != nil:
		return err
	default:
		c.Recorder.Eventf(claim, corev1.EventTypeNormal, "ProvisioningSucceeded", "Made volume %s, which gets its disk on the host of its first pod", volume.Name)
	}
	return nil
}

func volumeName(claim *corev1.PersistentVolumeClaim) string { return "pvc-" + string(claim.UID) }

// volumeFor returns the volume that a claim gets, or names what the pool cannot give.
func volumeFor(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, pool string) (*corev1.PersistentVolume, error) {
	if err := errors.Join(checkClaim(&claim.Spec), checkClass(class, pool)); err != nil {
		return nil, err
	}
	size := (max(claim.Spec.Resources.Requests.Storage().Value(), minBytes) + mib - 1) / mib * mib
	if limit := claim.Spec.Resources.Limits.Storage(); !limit.IsZero() && limit.CmpInt64(size) < 0 {
		return nil, fmt.Errorf("spec.resources.limits.storage is refused: a volume has a whole number of MiB, at least %d, so this one needs %dMi", minBytes/mib, size/mib)
	}
	name := volumeName(claim)
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{api.LabelPool: pool}, Finalizers: []string{api.FinalizerVolume},
			Annotations: map[string]string{
				annotationProvisionedBy:    api.Provisioner(pool),
				api.AnnotationVolumeRecord: Record{Version: recordVersion, Bytes: size}.String(),
			},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:    corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(size, resource.BinarySI)},
			AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, StorageClassName: class.Name,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
			ClaimRef: &corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID,
			},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: api.VolumeDriver, VolumeHandle: name, VolumeAttributes: class.Parameters,
			}},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: api.LabelPool, Operator: corev1.NodeSelectorOpIn, Values: []string{pool}}},
			}}}},
		},
	}, nil
}

func checkClaim(spec *corev1.PersistentVolumeClaimSpec) error {
	shared := slices.IndexFunc(spec.AccessModes, func(mode corev1.PersistentVolumeAccessMode) bool {
		return mode != corev1.ReadWriteOnce && mode != corev1.ReadWriteOncePod
	})
	switch {
	case shared >= 0:
		return fmt.Errorf("spec.accessModes %s is refused: a volume is attached to one VM at a time", spec.AccessModes[shared])
	case spec.DataSource != nil || spec.DataSourceRef != nil:
		return errors.New("spec.dataSource is refused: a volume starts empty")
	case spec.Selector != nil:
		return errors.New("spec.selector is refused: it is for volumes that exist already")
	case ptr.Deref(spec.VolumeAttributesClassName, "") != "":
		return errors.New("spec.volumeAttributesClassName is refused: a volume has no attributes that can change")
	case spec.Resources.Requests.Storage().CmpInt64(maxBytes) > 0:
		return fmt.Errorf("spec.resources.requests.storage is refused: a volume may have at most %dTi", maxBytes>>40)
	}
	return nil
}

func checkClass(class *storagev1.StorageClass, pool string) error {
	switch {
	case class.Provisioner != api.Provisioner(pool):
		return fmt.Errorf("storage class %s has the provisioner %s", class.Name, class.Provisioner)
	case len(class.MountOptions) > 0:
		return fmt.Errorf("mountOptions of storage class %s is refused: volumes are mounted with the default options", class.Name)
	case ptr.Deref(class.AllowVolumeExpansion, false):
		return fmt.Errorf("allowVolumeExpansion of storage class %s is refused: a volume keeps its size", class.Name)
	}
	for _, name := range slices.Sorted(maps.Keys(class.Parameters)) {
		if name != parameterCopyInterval {
			return fmt.Errorf("storage class %s has the parameter %q, and the only one is %s", class.Name, name, parameterCopyInterval)
		}
		interval, err := time.ParseDuration(class.Parameters[name])
		if err = errors.Join(err, CheckCopyInterval(interval)); err != nil {
			return fmt.Errorf("%s of storage class %s: %w", name, class.Name, err)
		}
	}
	return nil
}
