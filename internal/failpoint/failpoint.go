// Package failpoint lets the dev cluster kill a process at a named step, to show that the step is
// safe to die at. Without its environment variable it does nothing.
package failpoint

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
)

// Variable names the directory in which a step is armed, by a file with the step's name.
const Variable = "VMPOOL_FAILPOINT_DIR"

var dir = os.Getenv(Variable)

// Reach kills the process if the step is armed. It deletes the step's file first, so of all the
// processes that share the directory one dies, once.
func Reach(step string) {
	if dir == "" || os.Remove(filepath.Join(dir, step)) != nil {
		return
	}
	fmt.Fprintf(os.Stderr, "dying at the failpoint %s\n", step)
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	select {}
}
