package history

import (
	"bytes"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/test/chaos/beat"
)

func TestTheFileHoldsWhatWasRecorded(t *testing.T) {
	var file bytes.Buffer
	log := NewLog(&file, Settings{Seed: 1<<63 + 1, Start: time.Unix(1e9, 0).UTC(), Least: map[Feat]int{FeatMove: 2}})
	address := netip.MustParseAddr("10.208.0.1")
	log.Add(Entry{Beat: &Beat{At: 1, From: address, To: address, Beat: beat.Beat{Run: 1<<63 + 1, Heard: []beat.ID{{From: address, Count: 3}}}}})
	log.Add(Entry{Pod: &Pod{UID: "a"}})
	log.Add(Entry{Pod: &Pod{UID: "b"}})
	log.Add(Entry{Pod: &Pod{UID: "a", Gone: true}})
	fault := log.NewFault(Cut)
	log.Add(Entry{Fault: &fault})
	during := log.History()
	fault.To = 5
	log.Add(Entry{Fault: &fault})
	require.NoError(t, log.Err())

	read, err := Read(&file)
	require.NoError(t, err)
	assert.Equal(t, log.History(), read)
	assert.Equal(t, []Fault{fault}, read.Faults)
	assert.Equal(t, Never, during.Faults[0].To, "an earlier view stays as it was")
	assert.Equal(t, []Pod{{UID: "b"}}, read.PodsNow())
}

func TestOtherFilesAreRefused(t *testing.T) {
	for content, want := range map[string]string{
		``:                          "line 1",
		`{"version":2}`:             "version 2",
		`{"version":1}` + "\n{\"be": "line 2",
	} {
		_, err := Read(strings.NewReader(content))
		assert.ErrorContains(t, err, want)
	}
}
