package fleet

import (
	"fmt"
	"net/netip"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/hostclient"
)

// Keeper returns the connection to a host's keeper, and the only key that it accepts.
func (f *Fleet) Keeper(name string) (client keeperv1.KeeperClient, keyFingerprint string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c, err := f.connect(name)
	if err == nil && c.keeper == nil {
		err = c.dialKeeper()
	}
	if err != nil {
		return nil, "", fmt.Errorf("reach the keeper of host %s: %w", name, err)
	}
	return c.keeper, c.to.KeyFingerprint, nil
}

// RedialKeeper closes the connection to a host's keeper. The next call of Keeper makes a new one.
func (f *Fleet) RedialKeeper(name string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if c := f.connections[name]; c != nil {
		c.closeKeeper()
	}
}

func (c *connection) dialKeeper() (err error) {
	if !isPort(c.to.KeeperPort) {
		return fmt.Errorf("%d is no port", c.to.KeeperPort)
	}
	c.keeper, err = hostclient.DialKeeper(netip.AddrPortFrom(c.address, uint16(c.to.KeeperPort)), c.trust)
	return err
}

func (c *connection) closeKeeper() {
	if c.keeper != nil {
		_ = c.keeper.Close() // It fails only when closed twice.
		c.keeper = nil
	}
}
