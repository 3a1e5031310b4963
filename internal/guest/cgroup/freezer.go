package cgroup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"
)

const (
	// A process that waits in the kernel for another, as for a FUSE server, can't freeze once that
	// one has. A short thaw lets it finish.
	freezeAttempts = 4
	freezePatience = 2500 * time.Millisecond
	freezeRespite  = 50 * time.Millisecond
)

// Freeze returns once every process in the group and below it has stopped. After an error they
// all run.
func (g Group) Freeze(ctx context.Context) error {
	for attempt := 1; ; attempt++ {
		if err := g.set("cgroup.freeze", "1"); err != nil {
			return err
		}
		if g.awaitFrozen(ctx) {
			return nil
		}
		stuck := g.unfrozenChildren()
		if err := errors.Join(g.Thaw(), ctx.Err()); err != nil {
			return err
		}
		if attempt == freezeAttempts {
			return fmt.Errorf("a process is stuck in the kernel, and has not stopped within %s (cgroup %s)",
				freezeAttempts*freezePatience, strings.Join(stuck, ", "))
		}
		time.Sleep(freezeRespite)
	}
}

// Thaw lets the group's processes run.
func (g Group) Thaw() error { return g.set("cgroup.freeze", "0") }

func (g Group) frozen() bool { return g.counters("cgroup.events")["frozen"] == 1 }

// awaitFrozen polls, since the kernel spaces the file's notifications further apart than most
// freezes take.
func (g Group) awaitFrozen(ctx context.Context) bool {
	deadline := time.Now().Add(freezePatience)
	for wait := time.Millisecond; !g.frozen(); wait = min(2*wait, freezeRespite) {
		if ctx.Err() != nil || time.Now().After(deadline) {
			return false
		}
		time.Sleep(wait)
	}
	return true
}

func (g Group) unfrozenChildren() (names []string) {
	entries, _ := os.ReadDir(string(g))
	for _, entry := range entries {
		if entry.IsDir() && !(g + Group("/"+entry.Name())).frozen() {
			names = append(names, entry.Name())
		}
	}
	return names
}
