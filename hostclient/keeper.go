package hostclient

import (
	"crypto/tls"
	"net/netip"
	"time"

	"google.golang.org/grpc"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
)

const (
	// maxKeeperReplyBytes is far above a witness's account of every host of a pool.
	maxKeeperReplyBytes = 1 << 20
	// keeperWriteBytes holds a grant with its terms.
	keeperWriteBytes = 1 << 10
)

// Keeper calls the process that holds one host's lease. Its calls have no deadlines of their own.
type Keeper struct {
	keeperv1.KeeperClient
	conn *grpc.ClientConn
}

// DialKeeper is Dial for a keeper. It tries more often, since a lease may be running out.
func DialKeeper(address netip.AddrPort, config *tls.Config) (*Keeper, error) {
	conn, err := dial(address, config, 500*time.Millisecond, maxKeeperReplyBytes, keeperWriteBytes)
	if err != nil {
		return nil, err
	}
	return &Keeper{KeeperClient: keeperv1.NewKeeperClient(conn), conn: conn}, nil
}

// Close ends the connection and every call on it.
func (k *Keeper) Close() error { return k.conn.Close() }
