package harness

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"

	"github.com/vmpool/vmpool/internal/devcluster"
)

// janitorName is the name under which Main runs the test program again.
const janitorName = "e2e-janitor"

// Main is the body of TestMain. It takes the clusters down after the tests, however they end.
func Main(m Tests) {
	begin()
	os.Exit(run(m))
}

// Tests is a *testing.M.
type Tests interface{ Run() int }

// begin returns only in a test program that can run tests, and not in one of its helpers.
func begin() {
	devcluster.Main()
	if os.Args[0] == janitorName {
		os.Exit(report(sweep(os.Stdin)))
	}
	if os.Geteuid() != 0 {
		os.Exit(report(errors.New("the end-to-end tests make namespaces, which takes root: use `make e2e`")))
	}
}

func run(m Tests) (exitCode int) {
	// A panic or a timeout skips every deferred call, but closes the janitor's input.
	janitor := &exec.Cmd{Path: "/proc/self/exe", Args: []string{janitorName}, Stderr: os.Stderr}
	input, err := janitor.StdinPipe()
	if err := errors.Join(err, janitor.Start()); err != nil {
		return report(err)
	}
	toJanitor = input
	code := m.Run()
	return max(code, report(errors.Join(input.Close(), janitor.Wait())))
}

// sweep takes down the clusters whose directories input lists, once it ends.
func sweep(input io.Reader) error {
	signal.Ignore(os.Interrupt, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP, syscall.SIGPIPE)
	dirs, err := io.ReadAll(input)
	for dir := range strings.Lines(string(dirs)) {
		dir = strings.TrimSuffix(dir, "\n")
		err = errors.Join(err, devcluster.Down(devcluster.Dir(dir)))
		_ = os.Remove(dir) // still there, and empty, if `up` never ran
	}
	return err
}

func report(err error) (exitCode int) {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, err)
	return 1
}
