package copies

import (
	"fmt"
	"strings"
)

// AdmitBytes fails when a namespace has no room for a snapshot of that size. It reserves nothing:
// a snapshot is admitted for good when its size is known.
func (k *Keeper) AdmitBytes(namespace string, bytes int64) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.admit(namespace, "", bytes)
}

// used counts one copy of each manifest, so a second name for a snapshot is free.
func (k *Keeper) used(namespace string) (used int64, counted map[string]bool) {
	counted = map[string]bool{}
	for e := range k.byNamespace[namespace] {
		if e.admitted && !counted[e.manifest] {
			counted[e.manifest] = true
			used += e.bytes
		}
	}
	return used, counted
}

func (k *Keeper) admit(namespace, manifest string, bytes int64) error {
	if k.NamespaceQuota == 0 {
		return nil
	}
	used, counted := k.used(namespace)
	if counted[manifest] || used+max(bytes, 1) <= k.NamespaceQuota {
		return nil
	}
	if bytes == 0 {
		return fmt.Errorf("namespace %s has used up its snapshot quota of %s", namespace, ShortBytes(k.NamespaceQuota))
	}
	return fmt.Errorf("the snapshot takes %s, and namespace %s has used %s of its snapshot quota of %s",
		ShortBytes(bytes), namespace, ShortBytes(used), ShortBytes(k.NamespaceQuota))
}

// ShortBytes writes a size for people, such as "3.4Mi".
func ShortBytes(bytes int64) string {
	size, unit := float64(bytes), ""
	for _, next := range []string{"Ki", "Mi", "Gi", "Ti"} {
		if size < 1024 {
			break
		}
		size, unit = size/1024, next
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", size), ".0") + unit
}
