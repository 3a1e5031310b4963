package records

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// Incoming is the move that a placement begins with.
type Incoming struct {
	// Host and Generation are the source's.
	Host       string `json:"host"`
	Generation uint64 `json:"generation"`
	// Proven says that the leader has seen the source hand the pod over.
	Proven bool `json:"proven,omitempty"`
	// Source is never stored, since its grant expires and the leader repeats it.
	Source *snapshotv1.Source `json:"-"`
}

// Move returns the move that is asked for, or nil.
func (d Desired) Move() *hostv1.MoveTo {
	if d.MoveTo == nil {
		return nil
	}
	return d.MoveTo.Message
}

// Departure is the last move that the host began with a pod. One that an earlier hostd did not
// hand over has failed.
type Departure struct {
	// Generation is the source's placement.
	Generation uint64               `json:"generation"`
	To         Wire[*hostv1.MoveTo] `json:"to"`
	HandedOver bool                 `json:"-"`
}

// A departure's file is one of these bytes and a record. The handover is in the VM's pause, so it
// overwrites that byte: one flush, which needs no free space and cannot be torn.
const (
	markKept       = 'N'
	markHandedOver = 'Y'
)

// PutDeparture records that a move has begun.
func (s *Store) PutDeparture(uid string, generation uint64, to *hostv1.MoveTo) error {
	content, err := encode(Departure{Generation: generation, To: WireOf(to)})
	if err != nil {
		return err
	}
	return s.replace(s.path("pods", uid, "departure"), append([]byte{markKept}, content...))
}

// MarkDeparture records whether the pod is handed over. After an error it may be either.
func (s *Store) MarkDeparture(uid string, handedOver bool) error {
	mark := byte(markKept)
	if handedOver {
		mark = markHandedOver
	}
	file, err := os.OpenFile(s.path("pods", uid, "departure"), os.O_WRONLY|unix.O_DSYNC, 0)
	if err != nil {
		return err
	}
	_, err = file.Write([]byte{mark})
	return errors.Join(err, file.Close())
}

func (s *Store) departure(uid string) (Departure, error) {
	path := s.path("pods", uid, "departure")
	content, err := os.ReadFile(path)
	if err != nil {
		return Departure{}, err
	}
	if len(content) == 0 || content[0] != markKept && content[0] != markHandedOver {
		return Departure{}, fmt.Errorf("%s: %w: it does not say whether the pod was handed over", path, ErrCorrupt)
	}
	departure, err := decode[Departure](path, content[1:])
	departure.HandedOver = content[0] == markHandedOver
	return departure, err
}
