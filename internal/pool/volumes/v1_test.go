package volumes

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func recorded(text string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"vmpool.io/record": text}}}
}

// Every field is set, whether or not a real volume could have them all.
func TestARecordOfVersion1OpensWhole(t *testing.T) {
	text, err := os.ReadFile("testdata/v1/record.json")
	require.NoError(t, err)
	record, err := RecordOf(recorded(string(text)))
	require.NoError(t, err)
	assert.Equal(t, Record{
		Version: 1, Bytes: 1 << 30, Serial: 5, Pod: &Pod{UID: "uid-1", Namespace: "team", Name: "db-0"}, Changed: noon, Erased: true,
		Disk:    &Use{Serial: 4, Host: "host-1", Store: "AAAA", Generation: 2, FromDisk: 3, Closed: true},
		Pending: []Use{{Serial: 5, Host: "host-2", Store: "BBBB", Generation: 3, FromCopy: "s-1", Moved: true, Wakes: "s-0"}},
		Copy:    &Copy{ID: "s-1", Manifest: "sha256:aa", Serial: 4, Whole: true, Taken: noon, Sleeps: "s-0"},
		Next:    &Copy{ID: "s-2", Serial: 4, Taken: noon},
	}, record)
	assert.JSONEq(t, string(text), record.String())
}

func TestARecordThatCannotBeReadIsNoEmptyVolume(t *testing.T) {
	for text, want := range map[string]string{"": "cannot be read", "{}": "it has version 0", `{"version":2,"disk":7}`: "it has version 2, and this build reads 1"} {
		_, err := RecordOf(recorded(text))
		require.ErrorContains(t, err, want)
		assert.True(t, NamesCopy(recorded(text), "s-1"), "its copies are kept")
	}
}
