package podv1

// MaxClaims is how many persistent volumes one pod can have.
const MaxClaims = 8

// Claims returns the pod's persistent volumes, in the order of their disks.
func (x *Pod) Claims() (claims []*Volume) {
	for _, volume := range x.GetVolumes() {
		if volume.GetClaim() != nil {
			claims = append(claims, volume)
		}
	}
	return claims
}
