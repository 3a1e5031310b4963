//go:build integration

package network

import (
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestASpareTapIsDownUntilItHasItsPodsPolicy(t *testing.T) {
	one := newLab(t).machine("192.0.2.1").open(twoHosts())
	other := one.vm("10.208.1.2", nil)
	guest, inner := newGuest(t, "10.208.1.1")
	var spare Spare
	outer := one.tap(func(*Network, netip.Addr, *podv1.NetworkPolicy) (tap *os.File, err error) {
		spare, tap, err = NewSpare()
		return tap, err
	}, "10.208.1.1", nil)
	assert.Contains(t, one.ip("link show "+spare.name), "state DOWN")

	one.do(func() error {
		return one.network.PlugSpare(spare, netip.MustParseAddr("10.208.1.1"), &podv1.NetworkPolicy{Ingress: &podv1.Allowance{}})
	})
	go copyFrames(inner, outer)
	go copyFrames(outer, inner)
	guest.reaches("10.208.1.2:80", "10.208.1.2 sees 10.208.1.1")
	other.isCutFrom("10.208.1.1:80")

	one.do(func() error { return one.network.Unplug(netip.MustParseAddr("10.208.1.1")) })
	assert.NotContains(t, one.ip("link show"), tapName(netip.MustParseAddr("10.208.1.1")))
}
