package main

import (
	"os"
	"runtime/debug"
)

// heapGrowthPercent is half of Go's own. Nearly all of a large pool's heap is caches that stay, and
// letting it double would take the leader of 20,000 pods past 1 GiB.
const heapGrowthPercent = 50

// tuneCollector leaves the choice to an operator who has set GOGC.
func tuneCollector() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(heapGrowthPercent)
	}
}
