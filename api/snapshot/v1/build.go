package snapshotv1

import (
	"cmp"
	"fmt"
)

// Text describes a build to people, in the same words wherever it is shown. Nil has none.
func (b *Build) Text() string {
	if b.GetBundle() == "" {
		return ""
	}
	part := func(text string) string { return cmp.Or(text, "unknown") }
	return fmt.Sprintf("QEMU %.64s, Linux %.64s, agent %.64s, bundle %.12s", part(b.Qemu), part(b.Kernel), part(b.Agent), b.Bundle)
}
