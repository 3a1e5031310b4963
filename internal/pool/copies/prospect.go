package copies

import "fmt"

// CanKeep says why a new snapshot of about that size could not be made durable now, so that no pod
// is paused for it. A size of zero means that it is not known.
func (k *Keeper) CanKeep(namespace string, bytes int64) error {
	if err := k.AdmitBytes(namespace, bytes); err != nil {
		return err
	}
	return (&situation{Settings: k.Settings, Holdings: k.Ledger.Snapshot("", "")}).enoughHosts()
}

func (s *situation) enoughHosts() error {
	c, answering := s.count(), 0
	for _, store := range s.Stores {
		if store.Known && (!store.Draining || c.staying == 0) {
			answering++
		}
	}
	if answering < c.wanted {
		return fmt.Errorf("a snapshot needs %s, and only %s", plural(c.wanted, "copy", "copies"), plural(answering, "host that can keep one answers", "hosts that can keep one answer"))
	}
	return nil
}
