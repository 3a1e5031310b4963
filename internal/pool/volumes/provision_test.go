package volumes

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/kubelet/podspec"
)

func storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

func claimAndClass(size string) (*corev1.PersistentVolumeClaim, *storagev1.StorageClass) {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "data", UID: "1"},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: new("fast"), AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources: corev1.VolumeResourceRequirements{Requests: storage(size)},
		},
	}, &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "fast"}, Provisioner: "vmpool.io/default"}
}

func TestAVolumeHasWholeMebibytes(t *testing.T) {
	for asked, want := range map[string]int64{"1": 16 << 20, "1G": 954 << 20, "8Ti": 8 << 40} {
		claim, class := claimAndClass(asked)
		volume, err := volumeFor(claim, class, "default")
		require.NoError(t, err)
		record, err := RecordOf(volume)
		require.NoError(t, err)
		assert.Equal(t, []int64{want, want}, []int64{record.Bytes, volume.Spec.Capacity.Storage().Value()})
	}
}

func TestWhatCannotBeProvisionedIsNamed(t *testing.T) {
	type spec = corev1.PersistentVolumeClaimSpec
	type class = storagev1.StorageClass
	for named, change := range map[string]func(*spec, *class){
		"spec.accessModes ReadOnlyMany":   func(s *spec, _ *class) { s.AccessModes = append(s.AccessModes, corev1.ReadOnlyMany) },
		"spec.dataSource":                 func(s *spec, _ *class) { s.DataSource = &corev1.TypedLocalObjectReference{} },
		"spec.selector":                   func(s *spec, _ *class) { s.Selector = &metav1.LabelSelector{} },
		"spec.volumeAttributesClassName":  func(s *spec, _ *class) { s.VolumeAttributesClassName = new("gold") },
		"spec.resources.requests.storage": func(s *spec, _ *class) { s.Resources.Requests = storage("1E") },
		"spec.resources.limits.storage":   func(s *spec, _ *class) { s.Resources.Limits = storage("1Mi") },
		"provisioner vmpool.io/second":    func(_ *spec, c *class) { c.Provisioner = "vmpool.io/second" },
		"mountOptions":                    func(_ *spec, c *class) { c.MountOptions = []string{"noatime"} },
		"allowVolumeExpansion":            func(_ *spec, c *class) { c.AllowVolumeExpansion = new(true) },
		`parameter "fsType"`:              func(_ *spec, c *class) { c.Parameters = map[string]string{"fsType": "xfs"} },
		"copyInterval":                    func(_ *spec, c *class) { c.Parameters = map[string]string{"copyInterval": "daily"} },
	} {
		claim, class := claimAndClass("1Mi")
		change(&claim.Spec, class)
		_, err := volumeFor(claim, class, "default")
		assert.ErrorContains(t, err, named)
	}
}

func TestAPodGetsOnlyTheVolumeThatIsItsClaims(t *testing.T) {
	claim, class := claimAndClass("1Gi")
	volume, err := volumeFor(claim, class, "default")
	require.NoError(t, err)
	pod, mounted := &corev1.Pod{}, podspec.Claim{Volume: "v", Name: "data", Mounted: true}
	require.Nil(t, checkBinding(pod, mounted, claim, volume, "default"))

	namesake, twin := claim.DeepCopy(), volume.DeepCopy()
	namesake.UID, twin.Name = "2", "twin"
	assert.Contains(t, checkBinding(pod, mounted, nil, nil, "default").Message, "does not exist")
	assert.Contains(t, checkBinding(pod, mounted, namesake, volume, "default").Message, "is not bound")
	assert.Contains(t, checkBinding(pod, mounted, claim, volume, "second").Message, `storage class "fast", whose volumes are not those of pool second`)
	assert.Equal(t, podspec.ReasonUnsupported, checkBinding(pod, mounted, claim, twin, "default").Reason)
	assert.Contains(t, checkBinding(pod, podspec.Claim{Ephemeral: true}, claim, volume, "default").Message, "was not made for this pod")
	assert.Contains(t, checkBinding(pod, podspec.Claim{Block: true}, claim, volume, "default").Message, "is in volumeDevices")
}
