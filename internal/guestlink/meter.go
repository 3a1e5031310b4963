package guestlink

import (
	"io"
	"net"
	"sync"
	"time"
)

// A guest is read as fast as its data is used, and beyond that at a low rate. So whatever else it
// sends, however it is cut up, takes little of the host's processors. The unit is a byte.
const (
	allowancePerSecond = 2 << 20
	allowanceBurst     = 16 << 20

	// stepCost is the least that a read of the wire costs, and what a frame costs besides its bytes.
	stepCost = 256
	// fieldCost is for decoding one field of a message.
	fieldCost = 32
	// exchangeCredit pays for the steps and fields of one small message.
	exchangeCredit = 4 * stepCost
	// shortestPause keeps the waiting itself cheap.
	shortestPause = 20 * time.Millisecond
)

// meter paces the reading of one session.
type meter struct {
	wire   io.ReadCloser
	closed chan struct{}
	close  func() error

	mu      sync.Mutex
	balance float64
	updated time.Time
}

func newMeter(wire io.ReadCloser) *meter {
	m := &meter{wire: wire, closed: make(chan struct{}), balance: allowanceBurst, updated: time.Now()}
	m.close = sync.OnceValue(func() error {
		close(m.closed)
		return m.wire.Close()
	})
	return m
}

func (m *meter) add(amount int) (balance float64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	m.balance = min(m.balance+now.Sub(m.updated).Seconds()*allowancePerSecond, allowanceBurst) + float64(amount)
	m.updated = now
	return m.balance
}

func (m *meter) charge(cost int) { m.add(-cost) }

// credit is for a message that carried data which somebody wanted. Escaping can double its size.
func (m *meter) credit(dataBytes int) { m.add(exchangeCredit + 2*dataBytes) }

func (m *meter) Read(p []byte) (int, error) {
	for m.add(0) < 0 {
		select {
		case <-time.After(shortestPause):
		case <-m.closed:
			return 0, net.ErrClosed
		}
	}
	n, err := m.wire.Read(p)
	m.charge(max(n, stepCost))
	return n, err
}

// Close closes the wire, and ends a pause.
func (m *meter) Close() error { return m.close() }
