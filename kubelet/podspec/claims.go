package podspec

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// claimSuffix ends the path under which Digests notes that a volume is a claim.
const claimSuffix = ".persistentVolumeClaim"

// Claim is a PersistentVolumeClaim that a pod uses.
type Claim struct {
	// Volume is its name in the pod, and Name that of the object.
	Volume, Name string
	// Ephemeral says that the pod must own the object.
	Ephemeral bool
	ReadOnly  bool
	// Block and Mounted say that a container has it in volumeDevices, or in volumeMounts.
	Block, Mounted bool
}

// IsClaim reports whether a volume stands for a PersistentVolumeClaim.
func IsClaim(volume *corev1.Volume) bool {
	return volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil
}

// Claims returns those that the pod's init and regular containers use, in the order of its volumes.
// They never change.
func Claims(pod *corev1.Pod) (claims []Claim) {
	for i := range pod.Spec.Volumes {
		volume := &pod.Spec.Volumes[i]
		if !IsClaim(volume) {
			continue
		}
		claim := Claim{Volume: volume.Name, Name: pod.Name + "-" + volume.Name, Ephemeral: true}
		if source := volume.PersistentVolumeClaim; source != nil {
			claim = Claim{Volume: volume.Name, Name: source.ClaimName, ReadOnly: source.ReadOnly}
		}
		for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			claim.Block = claim.Block || slices.ContainsFunc(container.VolumeDevices, func(d corev1.VolumeDevice) bool { return d.Name == volume.Name })
			claim.Mounted = claim.Mounted || slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == volume.Name })
		}
		if claim.Block || claim.Mounted {
			claims = append(claims, claim)
		}
	}
	return claims
}

func (r *Refusal) checkClaims(path *field.Path, pod *corev1.Pod) {
	claims, volumes := Claims(pod), path.Child("volumes")
	if len(claims) == 0 {
		return
	}
	r.atMost(volumes, int64(len(claims)), podv1.MaxClaims, "claims")
	r.atMost(volumes, int64(len(claims)+len(Images(pod))), maxImages, "claims and different images together")
	for i, claim := range claims {
		if first := slices.IndexFunc(claims, func(c Claim) bool { return c.Name == claim.Name }); first < i {
			r.add(volumes.Key(claim.Volume), fmt.Sprintf("volume %s has the same claim; mount that one twice instead", claims[first].Volume))
		}
	}
}

// checkNoClaim refuses the digests of a pod whose memory goes with disks that a fork cannot have.
func checkNoClaim(saved map[string]string) error {
	for _, path := range slices.Sorted(maps.Keys(saved)) {
		if volume, isClaim := strings.CutSuffix(path, claimSuffix); isClaim {
			return fmt.Errorf("%s of the saved pod was a claim, and a snapshot does not hold a persistent volume", volume)
		}
	}
	return nil
}
