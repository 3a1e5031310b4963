package harness

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
)

// Lanes divides a suite between two processes, each with clusters of its own. Most tests disturb
// their cluster and so take turns, which leaves one process waiting for much of the time.
type Lanes struct {
	// Second has the beginnings of the names of the second lane's tests. All others are in the first.
	Second []string
	// Prepare fills caches before either lane starts, so that no build starves beside the clusters.
	// A test that needs what failed here says so itself.
	Prepare []func() (string, error)
}

// Main is as the function Main, and uses both lanes if all tests are to run on clusters of their own.
func (l Lanes) Main(m Tests) {
	begin()
	flag.Parse()
	isSet := func(name string) bool { return flag.Lookup(name).Value.String() != "" }
	// After a stray argument, a lane would not see the flag that makes it one.
	if slices.ContainsFunc([]string{"test.run", "test.skip", "test.list"}, isSet) || flag.NArg() > 0 || os.Getenv(existingVariable) != "" {
		os.Exit(run(m))
	}
	var preparing, running sync.WaitGroup
	for _, prepare := range l.Prepare {
		preparing.Go(func() { _, _ = prepare() })
	}
	preparing.Wait()
	second := "^(?:" + strings.Join(l.Second, "|") + ")"
	var exitCodes [2]int
	for i, selection := range []string{"-test.skip=" + second, "-test.run=" + second} {
		running.Go(func() { exitCodes[i] = report(runLane(i+1, selection)) })
	}
	running.Wait()
	os.Exit(slices.Max(exitCodes[:]))
}

func runLane(number int, selection string) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	lane := exec.Command(program, append(slices.Clone(os.Args[1:]), selection)...)
	lane.Stdout, lane.Stderr = os.Stdout, os.Stderr
	// The signal comes when the thread that started the lane ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	lane.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := lane.Run(); err != nil {
		return fmt.Errorf("lane %d: %w", number, err)
	}
	return nil
}
