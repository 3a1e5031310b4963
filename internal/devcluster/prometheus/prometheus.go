// Package prometheus finds Debian's Prometheus, against which the chart's alerts and dashboard are tested.
package prometheus

import (
	"context"
	"path/filepath"
	"slices"

	"github.com/vmpool/vmpool/internal/debs"
)

// Programs are paths.
type Programs struct{ Server, Promtool string }

// Find unpacks the packages first if need be.
func Find(ctx context.Context) (Programs, error) {
	packages := []string{"prometheus"}
	needs, err := debs.Source{}.Dependencies(ctx, "prometheus")
	if err != nil {
		return Programs{}, err
	}
	// Newer releases have it in a package of its own.
	if slices.Contains(needs, "promtool") {
		packages = append(packages, "promtool")
	}
	root, err := debs.Unpack(ctx, packages...)
	return Programs{Server: filepath.Join(root, "usr/bin/prometheus"), Promtool: filepath.Join(root, "usr/bin/promtool")}, err
}
