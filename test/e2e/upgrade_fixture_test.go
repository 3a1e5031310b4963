//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"

	"github.com/vmpool/vmpool/internal/bundle"
	"github.com/vmpool/vmpool/internal/bundle/assemble"
	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/test/e2e/harness"
)

const (
	nextVersion = "99.0.0-next"
	// suiteVariable names the one suite to take the second build from.
	suiteVariable = "VMPOOL_E2E_SUITE"
)

// otherSuites lists where another QEMU and kernel may be, the smallest download first. Backports
// go from the mirrors before their release does.
func otherSuites() []string {
	if suite := os.Getenv(suiteVariable); suite != "" {
		return []string{suite}
	}
	own := debs.Codename()
	if ubuntu := []string{"noble", "jammy", "resolute"}; slices.Contains(ubuntu, own) {
		return ubuntu
	}
	return []string{own + "-backports", "trixie", "bookworm"}
}

// findOtherSuite returns one whose QEMU and kernel both differ from the checkout's, and leaves them in the cache.
var findOtherSuite = sync.OnceValues(func() (string, error) {
	own, err := bundle.Open(filepath.Join(harness.Checkout(), "lib/vmpool/bundle"))
	if err != nil {
		return "", err
	}
	var failures []error
	for _, suite := range otherSuites() {
		other, err := assemble.Base(context.Background(), assemble.Options{Suite: suite})
		if err == nil && (other.QEMUVersion == own.QEMUVersion || other.KernelRelease == own.KernelRelease) {
			err = fmt.Errorf("it has QEMU %s and Linux %s", other.QEMUVersion, other.KernelRelease)
		}
		if err == nil {
			return suite, nil
		}
		failures = append(failures, fmt.Errorf("%s: %w", suite, err))
	}
	return "", fmt.Errorf("no suite has another QEMU and kernel (name one in %s): %w", suiteVariable, errors.Join(failures...))
})

// installNext installs another release under prefix. Its programs are the checkout's, linked with
// another version and with their functions at other addresses, so that no VM's memory would work with them.
func installNext(ctx context.Context, prefix string) (*bundle.Bundle, error) {
	suite, err := findOtherSuite()
	if err != nil {
		return nil, err
	}
	link := "-ldflags=-s -w -randlayout=1 -X github.com/vmpool/vmpool/internal/version.Version=" + nextVersion
	build := exec.CommandContext(ctx, "go", "build", link, "-o", prefix+"/bin/", "./cmd/hostd", "./cmd/guest")
	build.Dir, build.Env = harness.Checkout(), append(os.Environ(), "CGO_ENABLED=0")
	if err := harness.Try(build).Err; err != nil {
		return nil, err
	}
	return assemble.Build(ctx, assemble.Options{Guest: prefix + "/bin/guest", GuestVersion: nextVersion, Suite: suite, Out: prefix + "/lib/vmpool/bundle"})
}
