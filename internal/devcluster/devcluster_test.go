package devcluster

import (
	"fmt"
	"io"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWrongOptionsAreNamed(t *testing.T) {
	require.NoError(t, DefaultOptions().Validate())
	for complaint, spoil := range map[string]func(*Options){
		"--hosts is -1":             func(o *Options) { o.Hosts = -1 },
		"machines that fit":         func(o *Options) { o.Hosts = 253 },
		"--controllers is 0":        func(o *Options) { o.Controllers = 0 },
		"names no pool":             func(o *Options) { o.Pools = nil },
		`"Big_Pool" is no pool`:     func(o *Options) { o.Pools = []string{"Big_Pool"} },
		`"a" twice`:                 func(o *Options) { o.Pools = []string{"a", "b", "a"} },
		"--host-disk: the disk's":   func(o *Options) { o.HostDisk = "1Mi" },
		"with --helm":               func(o *Options) { o.HostDisk, o.Helm = "1Gi", true },
		"--node-grace-period is 5s": func(o *Options) { o.NodeGracePeriod = 5 * time.Second },
		"at most 8":                 func(o *Options) { o.Pools = make([]string, 9) },
		`--host-memory is "4GB"`:    func(o *Options) { o.HostMemory = "4GB" },
		`--host-cpu is "0"; give `:  func(o *Options) { o.HostCPU = "0" },
	} {
		options := DefaultOptions()
		spoil(&options)
		assert.ErrorContains(t, options.Validate(), complaint)
	}
}

func TestRangesDoNotOverlap(t *testing.T) {
	ranges := []netip.Prefix{netip.MustParsePrefix(nodePodRange), netip.MustParsePrefix(serviceRange), netip.MustParsePrefix(machineRange)}
	var options Options
	for i := range maxPools {
		options.Pools = append(options.Pools, fmt.Sprint("pool-", i))
		next := options.PodRange(options.Pools[i])
		for _, taken := range ranges {
			assert.False(t, next.Overlaps(taken), "%s and %s", next, taken)
		}
		ranges = append(ranges, next)
	}
}

func TestNamesAndAddressesAreNeverReused(t *testing.T) {
	current := state{Made: map[Role]int{RoleControlPlane: 1}}
	names, addresses := map[string]bool{ControlPlane: true}, map[string]bool{hubAddress: true}
	for i := 1; i < maxMachines; i++ {
		machine, err := current.claim([]Role{RoleHost, RoleNode, RoleBare}[i%3], "")
		require.NoError(t, err)
		names[machine.Name], addresses[machine.Address.Addr().String()] = true, true
	}
	assert.Len(t, names, maxMachines)
	assert.Len(t, addresses, maxMachines)
	_, err := current.claim(RoleHost, "")
	assert.ErrorContains(t, err, "all its 254")
}

func TestStateOfANewerVersionIsLeftAlone(t *testing.T) {
	dir := Dir(t.TempDir())
	newer := []byte(`{"Version": 2, "Options": "another shape"}`)
	require.NoError(t, os.WriteFile(dir.path(stateFile), newer, 0o600))

	assert.ErrorContains(t, Down(dir), "has version 2")
	assert.ErrorContains(t, Up(t.Context(), dir, t.TempDir(), DefaultOptions(), io.Discard), "has version 2")

	kept, err := os.ReadFile(dir.path(stateFile))
	require.NoError(t, err)
	assert.Equal(t, newer, kept)
}

func TestSomeoneElsesDirectoryIsLeftAlone(t *testing.T) {
	dir := Dir(t.TempDir())
	require.NoError(t, os.WriteFile(dir.Kubeconfig(), []byte("precious"), 0o600))

	assert.ErrorContains(t, Up(t.Context(), dir, t.TempDir(), DefaultOptions(), io.Discard), "would be overwritten")
	assert.NoError(t, Down(dir))

	assert.FileExists(t, dir.Kubeconfig())
}

func TestUpSaysWhatIsNotBuilt(t *testing.T) {
	t.Setenv("VMPOOL_CACHE_DIR", t.TempDir())
	assert.ErrorContains(t, Up(t.Context(), Dir(t.TempDir()), t.TempDir(), DefaultOptions(), io.Discard), "make build")
}
