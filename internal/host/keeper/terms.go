package keeper

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"time"

	keeperv1 "github.com/vmpool/vmpool/api/keeper/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

const (
	minDuration, maxDuration = time.Second, time.Hour
	maxWitnesses             = 16
)

var hostName = regexp.MustCompile(`^[a-z0-9.-]{1,253}$`)

// terms are the conditions of the lease. They are never changed in place.
type terms struct {
	Serial    uint64        `json:"serial"`
	Duration  time.Duration `json:"duration"`
	Witnesses []witness     `json:"witnesses,omitempty"`
}

type witness struct {
	Name           string         `json:"name"`
	Address        netip.AddrPort `json:"address"`
	KeyFingerprint string         `json:"keyFingerprint"`
}

func parseTerms(sent *keeperv1.Terms) (terms, error) {
	t := terms{Serial: sent.Serial, Duration: sent.Duration.AsDuration()}
	switch {
	case t.Serial == 0:
		return terms{}, errors.New("the terms have no serial")
	case t.Duration < minDuration || t.Duration > maxDuration:
		return terms{}, fmt.Errorf("a lease lasts from %v to %v, not %v", minDuration, maxDuration, t.Duration)
	case len(sent.Witnesses) > maxWitnesses:
		return terms{}, fmt.Errorf("a lease has at most %d witnesses, not %d", maxWitnesses, len(sent.Witnesses))
	}
	for _, w := range sent.Witnesses {
		if err := checkName(w.Name); err != nil {
			return terms{}, err
		}
		// It would count twice towards the half.
		if slices.ContainsFunc(t.Witnesses, func(other witness) bool { return other.Name == w.Name }) {
			return terms{}, fmt.Errorf("witness %s is named twice", w.Name)
		}
		address, err := netip.ParseAddrPort(w.Address)
		if err != nil || address.Addr().Zone() != "" {
			return terms{}, fmt.Errorf("the address of witness %s, %.63q, is not an IP address and port", w.Name, w.Address)
		}
		fingerprint, err := pki.ParseFingerprint(w.KeyFingerprint)
		if err != nil {
			return terms{}, fmt.Errorf("the key of witness %s: %w", w.Name, err)
		}
		t.Witnesses = append(t.Witnesses, witness{w.Name, address, fingerprint})
	}
	return t, nil
}

func checkName(name string) error {
	if !hostName.MatchString(name) {
		return fmt.Errorf("%.63q is not the name of a host", name)
	}
	return nil
}

// quorum is how many witnesses renew the lease. Any majority of them has one in common with it.
func (t terms) quorum() int { return (len(t.Witnesses) + 1) / 2 }

// askInterval is the time between asks, of the leader or of the witnesses.
func (t terms) askInterval() time.Duration {
	if t.Duration == 0 {
		return time.Second
	}
	return min(t.Duration/8, time.Second)
}

// patience is how long the leader may be silent before the witnesses are asked.
func (t terms) patience() time.Duration { return min(t.Duration/4, 3*time.Second) }
