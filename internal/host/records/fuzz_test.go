package records

import (
	"errors"
	"fmt"
	"hash/crc32"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// checkRecord checks that content is refused with a known error, or survives being stored again.
func checkRecord[T any](t *testing.T, content []byte) {
	record, err := decode[T]("record", content)
	if err != nil {
		require.True(t, errors.Is(err, ErrCorrupt) != errors.Is(err, ErrNewer), err)
		require.Zero(t, record)
		return
	}
	stored, err := encode(record)
	require.NoError(t, err)
	_, err = decode[T]("record", stored)
	require.NoError(t, err)
}

// FuzzRecord reads its input as a file, and as the body of one whose checksum is right.
func FuzzRecord(f *testing.F) {
	for _, record := range []any{
		Fence{Epoch: 3, Floor: Order{2, 1}},
		Desired{Generation: 1, Pod: WireOf(&podv1.Pod{Uid: "uid"}), Suspend: &Wire[*hostv1.Save]{&hostv1.Save{}}, Restore: &Restore{Fork: true}},
		Progress{Report: WireOf(&hostv1.PodReport{Uid: "uid"}), Started: true, Images: map[string]Image{"main": {Run: 1}}},
		Suspension{ID: "id", Paused: true, Status: WireOf(&podv1.Status{Reason: "r"})},
		Snapshot{Dropped: true, Checked: time.Unix(1e9, 0)},
		Tombstone{Generation: 2, Written: time.Unix(1e9, 0)},
	} {
		content, err := encode(record)
		require.NoError(f, err)
		f.Add(content)
		f.Add(content[len(fmt.Sprintf(headerFormat+"\n", formatVersion, 0)):])
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		for _, content := range [][]byte{input, fmt.Appendf(nil, headerFormat+"\n%s", formatVersion, crc32.ChecksumIEEE(input), input)} {
			checkRecord[Fence](t, content)
			checkRecord[Desired](t, content)
			checkRecord[Progress](t, content)
			checkRecord[Suspension](t, content)
			checkRecord[Departure](t, content)
			checkRecord[Snapshot](t, content)
			checkRecord[Tombstone](t, content)
		}
	})
}
