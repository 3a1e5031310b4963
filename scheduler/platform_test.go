package scheduler

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASnapshotRunsOnlyOnItsPlatform(t *testing.T) {
	saved := Platform{Architecture: "amd64", Accelerator: "emulation", CPUModel: "max", CounterKHz: 3_000_000}
	for _, test := range []struct {
		change func(*Platform)
		want   string
	}{
		{func(p *Platform) { p.CounterKHz += 50 }, ""},
		{func(p *Platform) { p.CounterKHz = 2_900_000 }, "another TSC rate"},
		{func(p *Platform) { p.Architecture = "arm64" }, "another architecture"},
		{func(p *Platform) { p.Accelerator = "kvm" }, "another accelerator"},
		{func(p *Platform) { p.CPUModel = "qemu64" }, "another CPU model"},
		{func(p *Platform) { p.CPUIdentity = "other" }, "another CPU model"},
	} {
		hosts := emptyHosts(1)
		hosts[0].Platform = saved
		test.change(&hosts[0].Platform)
		_, err := Place(hosts, Request{Resources: small}, Spread)
		require.NoError(t, err, "a pod that boots runs anywhere")
		if _, err = Place(hosts, Request{Resources: small, Platform: saved}, Spread); test.want == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, test.want)
		}
	}
}

func TestAHolderWinsWhileItFits(t *testing.T) {
	hosts, request := emptyHosts(2), Request{Resources: small, Holders: []string{"host-2"}}
	for used, want := range map[int64]string{3 * gib: "host-2", 4 * gib: "host-1"} {
		hosts[1].Used.MemoryBytes = used
		chosen, err := Place(hosts, request, Spread)
		require.NoError(t, err)
		assert.Equal(t, want, chosen)
	}
}
