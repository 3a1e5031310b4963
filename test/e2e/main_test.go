//go:build e2e

package e2e

import (
	"testing"

	"github.com/vmpool/vmpool/test/e2e/harness"
)

func TestMain(m *testing.M) {
	harness.Lanes{
		// These take about half of the time. None is parallel, as that would start a plain cluster again after Helm's.
		Second: []string{
			"TestABurstGrows", "TestConformance", "TestDrainLoses", "TestACutOffHost", "TestSnapshotsAndForks", "TestDebian", "TestHelm",
			"TestAddressesBelong",
		},
		Prepare: []func() (string, error){buildMetricsServer, findOtherSuite, buildDebianDisk},
	}.Main(m)
}
