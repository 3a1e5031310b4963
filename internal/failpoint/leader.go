package failpoint

// The leader's steps in a move, in order.
const (
	// LeaderRecorded is after the move is in the pod's status, and before any host knows of it.
	LeaderRecorded = "leader-recorded"
	// LeaderOffered is after the target has admitted the pod.
	LeaderOffered = "leader-offered"
	// LeaderOrdered is after the source has been told to send it.
	LeaderOrdered = "leader-ordered"
	// LeaderSeen is after the leader has heard of the handover, and before it records that.
	LeaderSeen = "leader-seen"
	// LeaderSwitched is after the pod is placed on the target, and before the source is removed.
	LeaderSwitched = "leader-switched"
)

// LeaderSteps lists them.
var LeaderSteps = []string{LeaderRecorded, LeaderOffered, LeaderOrdered, LeaderSeen, LeaderSwitched}
