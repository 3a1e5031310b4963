package podv1

// IsTerminal reports whether a pod in this phase has ended for good.
func (x Phase) IsTerminal() bool { return x == Phase_PHASE_SUCCEEDED || x == Phase_PHASE_FAILED }
