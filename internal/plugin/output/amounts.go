package output

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

const barWidth = 10

// Bar draws a share. It is empty only for nothing, and full only for all.
func Bar(used, total int64) string {
	var filled int
	switch {
	case used <= 0:
	case used >= total:
		filled = barWidth
	default:
		filled = min(max(int(math.Round(barWidth*float64(used)/float64(total))), 1), barWidth-1)
	}
	return strings.Repeat("█", filled) + strings.Repeat("░", barWidth-filled)
}

// Bytes rounds a size for people.
func Bytes(bytes int64) string {
	const kib, mib, gib = 1 << 10, 1 << 20, 1 << 30
	switch {
	case bytes == 0:
		return "0"
	case bytes < mib:
		return fmt.Sprintf("%dKi", (bytes+kib-1)/kib)
	case bytes < gib:
		return fmt.Sprintf("%dMi", bytes/mib)
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", float64(bytes)/gib), ".0") + "Gi"
}

// Cores writes thousandths of a core as cores.
func Cores(milli int64) string { return strconv.FormatFloat(float64(milli)/1000, 'f', -1, 64) }

// Number writes a count.
func Number(count int64) string { return strconv.FormatInt(count, 10) }

// Count writes "1 pod" or "2 pods".
func Count(count int, noun string) string {
	if count == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", count, noun)
}
