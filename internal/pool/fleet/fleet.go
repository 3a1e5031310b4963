// Package fleet keeps a connection to each host's hostd and keeper, on the leader and on standbys alike.
package fleet

import (
	"crypto/tls"
	"fmt"
	"math"
	"net/netip"
	"sync"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
)

// Credentials returns the TLS settings that accept only the named host, and only with that key.
type Credentials func(name, keyFingerprint string) *tls.Config

type connection struct {
	to      v1alpha1.Enrolment
	address netip.Addr
	trust   *tls.Config
	client  *hostclient.Client
	// keeper is nil until it is dialled.
	keeper *hostclient.Keeper
}

func (c *connection) close() {
	_ = c.client.Close() // It fails only when closed twice.
	c.closeKeeper()
}

func isPort(port int32) bool { return port >= 1 && port <= math.MaxUint16 }

// Fleet follows the VMHosts. When one is deleted or changes its key or address, the connections to
// it are closed, which ends every call on them.
type Fleet struct {
	hosts       *vmhosts.Informer
	credentials Credentials
	stop        func()

	mu sync.Mutex
	// connections is nil after Close.
	connections map[string]*connection
}

// Connect starts connecting to every host.
func Connect(hosts *vmhosts.Informer, credentials Credentials) (*Fleet, error) {
	f := &Fleet{hosts: hosts, credentials: credentials, connections: map[string]*connection{}}
	// Whoever next needs the client gets the same error, and reports it.
	stop, err := hosts.OnChange(func(name string) { _, _, _ = f.Keeper(name) })
	if err != nil {
		return nil, err
	}
	f.stop = stop
	return f, nil
}

// Client returns the connection to a host as its VMHost now describes it.
func (f *Fleet) Client(name string) (*hostclient.Client, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c, err := f.connect(name)
	if err != nil {
		return nil, err
	}
	return c.client, nil
}

func (f *Fleet) connect(name string) (*connection, error) {
	host, member := f.hosts.Get(name)
	if existing, ok := f.connections[name]; ok {
		if member && existing.to == host.Spec.Enrolment {
			return existing, nil
		}
		existing.close()
		delete(f.connections, name)
	}
	if f.connections == nil {
		return nil, fmt.Errorf("cannot reach host %s: the controller is stopping", name)
	}
	if !member {
		return nil, fmt.Errorf("host %s is not in the pool", name)
	}

	to := host.Spec.Enrolment
	address, err := netip.ParseAddr(to.Address)
	if err != nil || !isPort(to.APIPort) {
		return nil, fmt.Errorf("host %s has no usable address: %q, port %d", name, to.Address, to.APIPort)
	}
	c := &connection{to: to, address: address, trust: f.credentials(name, to.KeyFingerprint)}
	if c.client, err = hostclient.Dial(netip.AddrPortFrom(address, uint16(to.APIPort)), c.trust); err != nil {
		return nil, err
	}
	f.connections[name] = c
	return c, nil
}

// Close ends every connection.
func (f *Fleet) Close() {
	f.stop()
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, existing := range f.connections {
		existing.close()
	}
	f.connections = nil
}
