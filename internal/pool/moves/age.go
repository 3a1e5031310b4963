package moves

import "time"

// noteTurn times a move from when it first had its turn, through all its waits and tries.
func (e *entry) noteTurn(status Status) {
	switch {
	case status.State == Idle || status.State == Queued && status.Failures == 0:
		e.turnAt = time.Time{}
	case e.turnAt.IsZero():
		e.turnAt = time.Now()
	}
}

// Oldest returns the age of the oldest move that has had its turn and is not over.
func (b *Board) Oldest() (age time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range b.entries {
		if !e.turnAt.IsZero() {
			age = max(age, time.Since(e.turnAt))
		}
	}
	return age
}
