package podv1

// MaxPolicyRules bounds the pairs of a peer and a port in a NetworkPolicy. A short policy can have
// millions, and a host writes those of all its pods as one table.
const MaxPolicyRules = 10_000
