// Command guest is PID 1 of every VM. Under other names it is also the kernel's modprobe and the
// first process of a shared PID namespace.
package main

import (
	"log/slog"
	"os"
	"runtime"

	"github.com/vmpool/vmpool/internal/guest"
	"github.com/vmpool/vmpool/internal/guest/container"
	"github.com/vmpool/vmpool/internal/guest/system"
)

// The main thread stands for the process in /proc and can't end, so no other goroutine may get it
// and change its namespaces.
func init() { runtime.LockOSThread() }

func main() {
	switch {
	case os.Args[0] == container.PausePath:
		container.Pause()
	case os.Args[0] == system.ModprobePath:
		// The kernel runs "modprobe -q -- NAME", and often asks for names that no module has.
		if system.Modprobe(os.Args[len(os.Args)-1]) != nil {
			os.Exit(1)
		}
	case os.Getpid() == 1 && os.Args[0] == system.AgentPath:
		// On another goroutine, since every wake-up of a locked one costs a switch of threads.
		failed := make(chan error)
		go func() { failed <- guest.Run() }()
		slog.Error("the guest agent failed", "error", <-failed)
		os.Exit(1)
	default:
		slog.Error("guest runs only as the first process of a vmpool VM")
		os.Exit(2)
	}
}
