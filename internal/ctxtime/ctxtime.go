// Package ctxtime waits for no longer than a context lasts.
package ctxtime

import (
	"context"
	"time"
)

// Sleep reports whether the duration passed before ctx ended.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
