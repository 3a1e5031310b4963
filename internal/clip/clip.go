// Package clip bounds text that comes from outside, before it goes into a message or an object.
package clip

import "strings"

// Text returns valid UTF-8 of at most limit bytes, which keeps no hold on a longer text's memory.
func Text(text string, limit int) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), limit)], ""))
}
