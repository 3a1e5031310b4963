// Package debiandisk builds a bootable disk from the packages of the machine's own distribution.
package debiandisk

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/vmpool/vmpool/internal/debs"
)

//go:embed build.sh
var script string

// Build returns the path of a qcow2 disk of 768 MiB, which it caches. It needs root.
func Build(ctx context.Context) (string, error) {
	suite := debs.Codename()
	source, err := debs.SourceLine(ctx, suite)
	if err != nil {
		return "", err
	}
	dir, err := debs.Cached(ctx, fmt.Sprintf("disks/%s-%.8x", suite, sha256.Sum256([]byte(script))), func(dir string) error {
		// In a mount namespace of its own, a build that is killed leaves nothing mounted.
		cmd := exec.CommandContext(ctx, "unshare", "--mount", "bash", "-c", script, "build.sh", suite, strings.TrimSpace(source))
		cmd.Dir = dir
		if output, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("build a disk of %s: %w\n%s", suite, err, output)
		}
		return nil
	})
	return filepath.Join(dir, "disk.qcow2"), err
}
