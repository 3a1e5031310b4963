package host

import "time"

const (
	storeChargeInterval = 5 * time.Second
	// storeChargeStep keeps the offer from changing with every chunk.
	storeChargeStep = 64 << 20
)

// storeAllowance is how much the store can grow before it takes disk that pods are charged for.
func (h *Host) storeAllowance() int64 {
	unclaimed := int64(float64(h.ledger.UnclaimedDisk()-h.volumeBytes()) / h.config.DiskOvercommit)
	return h.config.DiskReserve + unclaimed - h.snapshots.Store().Stats().Bytes
}

// chargeStore takes what the store has beyond the reserve, and the volumes' sizes, off the offer.
func (h *Host) chargeStore() {
	beyond := max(h.snapshots.Store().Stats().Bytes-h.config.DiskReserve, 0)
	steps := (beyond + storeChargeStep - 1) / storeChargeStep
	h.ledger.WithholdDisk(int64(float64(steps*storeChargeStep)*h.config.DiskOvercommit) + h.volumeBytes())
}

func (h *Host) keepChargingStore() {
	for {
		select {
		case <-h.ctx.Done():
			return
		case <-time.After(storeChargeInterval):
			h.chargeStore()
		}
	}
}
