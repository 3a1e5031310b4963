// Package snapshot is a content-addressed store for saved VMs and what they run on.
//
// A manifest lists sparse files, whose pages are packed into compressed chunks. Both are named by
// the SHA-256 of their plain content, which is checked on every read. Writing and fetching go
// through a [Lease]; what is to outlive the lease needs a pin, and [Store.Collect] removes the
// rest. docs/snapshot-format.md describes the format.
package snapshot
