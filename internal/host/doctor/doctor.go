// Package doctor checks whether a machine can be a host, and says what to do where it can't.
package doctor

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/vmpool/vmpool/internal/host/config"
)

type verdict string

const (
	passed  verdict = "ok"
	warning verdict = "warn"
	failed  verdict = "FAIL"
)

// finding is the outcome of one check. Unless it passed, it has a remedy.
type finding struct {
	verdict verdict
	detail  string
	remedy  string
}

func pass(format string, args ...any) finding {
	return finding{verdict: passed, detail: fmt.Sprintf(format, args...)}
}

func warn(detail, remedy string) finding { return finding{warning, detail, remedy} }

func fail(err error, remedy string) finding { return finding{failed, err.Error(), remedy} }

type check struct {
	name string
	run  func(context.Context, *config.Settings) finding
}

var checks = []check{
	{"user", checkUser},
	{"state-dir", checkStateDir},
	{"log-dir", checkLogDir},
	{"capacity", checkCapacity},
	{"bundle", checkBundle},
	{"cgroups", checkCgroups},
	{"virtualisation", checkVirtualisation},
	{"kernel network", checkKernelNetwork},
	{"ports", checkPorts},
	{"keeper", checkKeeper},
	{"controllers", checkControllers},
	{"joining", checkJoining},
	{"registries", checkRegistries},
	{"dns", checkResolver},
}

// Run writes a line for each check, and fails if any check did. It is safe beside a running hostd.
func Run(ctx context.Context, settings *config.Settings, out io.Writer) error {
	return run(ctx, checks, settings, out)
}

func run(ctx context.Context, checks []check, settings *config.Settings, out io.Writer) error {
	var failures []string
	for _, check := range checks {
		found := check.run(ctx, settings)
		if err := ctx.Err(); err != nil {
			return err
		}
		fmt.Fprintf(out, "%-5s %-15s %s\n", found.verdict, check.name, strings.Join(strings.Fields(found.detail), " "))
		if found.remedy != "" {
			fmt.Fprintf(out, "%21s fix: %s\n", "", found.remedy)
		}
		if found.verdict == failed {
			failures = append(failures, check.name)
		}
	}
	if len(failures) > 0 {
		return fmt.Errorf("this machine is not ready to be a host; failed: %s", strings.Join(failures, ", "))
	}
	return nil
}
