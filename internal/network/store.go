package network

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	storeFormat = 1
	routesFile  = "routes"
	clusterFile = "cluster"
)

var errNewerFormat = errors.New("written by a newer hostd")

func policyFile(address netip.Addr) string { return "policy-" + address.String() }

// store keeps the last description, so that hostd can repair the kernel's copy without a leader.
type store struct{ dir string }

func newStore(stateDir string) store { return store{filepath.Join(stateDir, "network")} }

func (s store) write(name string, stored *hostv1.StoredNetwork) error {
	stored.FormatVersion = storeFormat
	content, err := proto.Marshal(stored)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(s.dir, name), content, 0o600)
}

// read returns nil for a file that is not there.
func (s store) read(name string) (*hostv1.StoredNetwork, error) {
	path := filepath.Join(s.dir, name)
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var stored hostv1.StoredNetwork
	if err := proto.Unmarshal(content, &stored); err != nil {
		return nil, fmt.Errorf("%s is corrupt: %w", path, err)
	}
	switch {
	case stored.FormatVersion > storeFormat:
		return nil, fmt.Errorf("%s was %w: its format is %d, and this one reads %d", path, errNewerFormat, stored.FormatVersion, storeFormat)
	case stored.FormatVersion == 0:
		return nil, fmt.Errorf("%s is corrupt: it has no format version", path)
	}
	return &stored, nil
}

func (s store) remove(name string) error {
	return os.RemoveAll(filepath.Join(s.dir, name))
}

func (s store) removeAll() error { return s.remove("") }

// restore loads what the last hostd stored. The leader sends all of it again, so a corrupt file is
// only skipped; a pod whose policy cannot be read is cut off until then.
func (n *Network) restore() error {
	var newer error
	load := func(name string, use func(*hostv1.StoredNetwork) error) (ok bool) {
		stored, err := n.store.read(name)
		if stored != nil {
			err = use(stored)
		}
		if errors.Is(err, errNewerFormat) {
			newer = err
		} else if err != nil {
			n.log.Warn("Skipping stored network state", "file", name, "err", err)
		}
		return err == nil
	}

	load(routesFile, func(stored *hostv1.StoredNetwork) error {
		restored, err := parseTopology(stored.GetRoutes(), n.config.Address)
		if err == nil {
			n.stored, n.topology = stored.GetRoutes(), restored
		}
		return err
	})
	if n.config.GatewayOnly {
		return newer
	}
	load(clusterFile, func(stored *hostv1.StoredNetwork) error {
		restored, err := n.cluster.with(stored.GetCluster())
		if err == nil {
			n.cluster = restored
		}
		return err
	})
	taps, err := listTaps()
	if err != nil {
		return err
	}
	for address := range taps {
		if !load(policyFile(address), func(stored *hostv1.StoredNetwork) (err error) {
			n.policies[address], err = parsePolicy(stored.GetPolicy())
			return err
		}) {
			n.policies[address] = denyAll()
		}
	}
	return newer
}
