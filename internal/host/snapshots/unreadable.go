package snapshots

import (
	"errors"
	"strings"
	"time"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/clip"
	"github.com/vmpool/vmpool/internal/host/records"
)

// reportUnreadable reports each copy whose record is corrupt as damaged and without an owner, so
// that the leader has it mended or dropped. A newer hostd's record is left to that hostd.
func (h *Holder) reportUnreadable() {
	pinned := map[string]bool{}
	for _, pin := range h.store.Pins() {
		id, own := strings.CutPrefix(pin.Name, pinPrefix)
		cause := h.unreadable[id]
		if !own || cause == nil || errors.Is(cause, records.ErrNewer) {
			continue
		}
		pinned[id] = true
		report := &hostv1.SnapshotReport{Name: &hostv1.SnapshotName{Id: id}, Damage: damageText(cause)}
		if pin.Err == nil {
			report.Manifest = pin.Manifest.String()
		}
		h.reporter.PutSnapshot(report)
	}
	for id, cause := range h.unreadable {
		// Without a pin it has no data, so it was the record of a drop.
		if !pinned[id] && errors.Is(cause, records.ErrCorrupt) {
			h.entries[id] = records.Snapshot{Dropped: true, Checked: time.Now()}
			delete(h.unreadable, id)
		}
	}
}

func damageText(damage error) string {
	return clip.Text(damage.Error(), maxDamageBytes)
}
