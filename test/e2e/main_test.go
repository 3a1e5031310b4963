//go:build e2e

package e2e

import (
	"testing"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestMain(m *testing.M) {
	harness.Main(m, func() { _, _ = buildMetricsServer() }, func() { _, _ = findOtherSuite() }, func() { _, _ = buildDebianDisk() })
}
