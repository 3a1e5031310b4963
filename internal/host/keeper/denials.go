package keeper

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

// maxHosts bounds the hosts that a witness remembers. It serves a handful at a time, so one that it
// forgets was given up a thousand hosts ago.
const maxHosts = 1024

var (
	errDenied     = errors.New("this lease has been denied")
	errUninformed = errors.New("this witness has yet to learn its denials from the leader")
)

// denial is the highest serial of a host that a witness no longer vouches for.
type denial struct {
	Host   string `json:"host"`
	Serial uint64 `json:"serial"`
}

func checkDenials(serials map[string]uint64) error {
	if len(serials) > maxHosts {
		return fmt.Errorf("at most %d hosts can be denied at once, not %d", maxHosts, len(serials))
	}
	for host := range serials {
		if err := checkName(host); err != nil {
			return err
		}
	}
	return nil
}

// deny takes effect at once, and is on disk after the next save. whole says that the leader knows
// of no other denial for this witness.
func (k *keeper) deny(serials map[string]uint64, whole bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	r, told := &k.record, maps.Clone(serials)
	var denials []denial
	unchanged := 0
	for _, d := range r.Denials {
		if serial, again := told[d.Host]; !again {
			denials = append(denials, d)
		} else if serial <= d.Serial {
			told[d.Host] = d.Serial
			unchanged++
		}
	}
	for _, host := range slices.Sorted(maps.Keys(told)) {
		denials = append(denials, denial{host, told[host]})
	}
	r.Denials = denials[max(len(denials)-maxHosts, 0):]
	if unchanged < len(told) || whole && !r.Informed {
		r.Informed = r.Informed || whole
		k.changed()
	}
}

// vouch says why this witness will not renew a host's lease, or is nil. No terms have the serial
// zero, which only tries the way here.
func (k *keeper) vouch(host string, serial uint64) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case serial == 0 || slices.ContainsFunc(k.record.Denials, func(d denial) bool { return d.Host == host && d.Serial >= serial }):
		return errDenied
	case !k.record.Informed:
		return errUninformed
	}
	if k.vouched[host] = k.now(); len(k.vouched) > maxHosts {
		oldest := slices.Min(slices.Collect(maps.Values(k.vouched)))
		maps.DeleteFunc(k.vouched, func(_ string, at time.Duration) bool { return at == oldest })
	}
	return nil
}

// quiet is the time since this keeper last vouched for a host, or else since it started.
func (k *keeper) quiet(host string) time.Duration {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.now() - max(k.vouched[host], k.started)
}
