package copies

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/vmpool/vmpool/internal/pool/ledger"
)

func TestASnapshotHasNoProspectWhileTooFewHostsAnswer(t *testing.T) {
	check := func(stores ...ledger.Store) error {
		return (&situation{Settings: Settings{Copies: 2}, Holdings: ledger.Holdings{Stores: stores}}).enoughHosts()
	}
	up, silent, draining := ledger.Store{Known: true}, ledger.Store{}, ledger.Store{Known: true, Draining: true}
	assert.NoError(t, check(up))
	assert.NoError(t, check(up, up, silent))
	assert.NoError(t, check(up, draining))
	assert.EqualError(t, check(up, silent, draining), "a snapshot needs 2 copies, and only 1 host that can keep one answers")
}
