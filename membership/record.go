package membership

import (
	"errors"
	"fmt"
	"math"

	"github.com/hashicorp/memberlist"
	"google.golang.org/protobuf/proto"

	gossipv1 "github.com/vmpool/vmpool/api/gossip/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const formatVersion = 1

// Role is what a member does in the pool.
type Role = gossipv1.Role

// The roles of members.
const (
	RoleHost       = gossipv1.Role_ROLE_HOST
	RoleController = gossipv1.Role_ROLE_CONTROLLER
)

// Record is what a member says about itself. Treat its labels and capacity as read-only.
type Record struct {
	Role         Role
	Architecture string
	Labels       map[string]string
	// Capacity is nil for a controller.
	Capacity *hostv1.Capacity
}

// ValidateRecord checks that the record will fit into gossip whatever its capacity becomes.
func ValidateRecord(record Record) error {
	most := &podv1.Resources{MilliCpu: math.MaxInt64, MemoryBytes: math.MaxInt64, DiskBytes: math.MaxInt64, Pods: math.MaxInt64}
	record.Capacity = &hostv1.Capacity{Version: math.MaxUint64, Offered: most, Used: most}
	_, err := encode(record, true)
	return err
}

func encode(record Record, leaving bool) ([]byte, error) {
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(&gossipv1.Record{
		FormatVersion: formatVersion,
		Role:          record.Role,
		Architecture:  record.Architecture,
		Labels:        record.Labels,
		Capacity:      record.Capacity,
		Leaving:       leaving,
	})
	if err != nil {
		return nil, fmt.Errorf("encode the gossip record: %w", err)
	}
	if excess := len(encoded) - memberlist.MetaMaxSize; excess > 0 {
		return nil, fmt.Errorf("the host's labels are %d bytes too long for gossip: use fewer or shorter ones", excess)
	}
	return encoded, nil
}

func decode(encoded []byte) (record Record, leaving bool, err error) {
	var message gossipv1.Record
	if err := proto.Unmarshal(encoded, &message); err != nil {
		return Record{}, false, fmt.Errorf("malformed gossip record: %w", err)
	}
	if message.FormatVersion != formatVersion {
		return Record{}, false, fmt.Errorf("gossip record has format %d, and this build reads %d", message.FormatVersion, formatVersion)
	}
	// The leader adds these up into the Node's capacity, which the API server refuses below zero.
	for _, amount := range []*podv1.Resources{message.Capacity.GetOffered(), message.Capacity.GetUsed()} {
		if min(amount.GetMilliCpu(), amount.GetMemoryBytes(), amount.GetDiskBytes(), amount.GetPods()) < 0 {
			return Record{}, false, errors.New("malformed gossip record: its capacity is negative")
		}
	}
	record = Record{Role: message.Role, Architecture: message.Architecture, Labels: message.Labels, Capacity: message.Capacity}
	return record, message.Leaving, nil
}
