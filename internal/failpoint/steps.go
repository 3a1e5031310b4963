package failpoint

// The steps of a move on its source, in order. Up to SourceLoaded a kill fails the move.
const (
	SourceOffered   = "source-offered"
	SourceCopying   = "source-copying"
	SourceDiverted  = "source-diverted"
	SourceLoaded    = "source-loaded"
	SourceCommitted = "source-committed"
	SourceProved    = "source-proved"
)

// The steps of a move on its target, in order. Up to TargetLoaded a kill fails the move.
const (
	TargetOffered  = "target-offered"
	TargetPrepared = "target-prepared"
	TargetLoaded   = "target-loaded"
	TargetProved   = "target-proved"
	TargetResumed  = "target-resumed"
)
