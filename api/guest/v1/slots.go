package guestv1

// Slots is how many virtio-blk slots a VM has.
const Slots = 20

// ClaimSlot returns the slot that has the disk of a pod's claim, by its index among the claims in
// the pod's volumes. Claims fill the slots from the last, and images from the other end.
func ClaimSlot(index int) int { return Slots - 1 - index }
