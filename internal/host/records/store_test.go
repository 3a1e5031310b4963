package records

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func open(t *testing.T, dir string) *Store {
	store, err := Open(dir)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func TestOneHostdAtATime(t *testing.T) {
	dir := t.TempDir()
	first := open(t, dir)
	_, err := Open(dir)
	require.ErrorIs(t, err, ErrLocked)
	assert.True(t, InUse(dir))
	require.NoError(t, first.Close())
	assert.False(t, InUse(dir))
	open(t, dir)
}

func TestAPodKeepsUnknownFieldsAndItsSecretsPrivate(t *testing.T) {
	store := open(t, t.TempDir())
	pod := &podv1.Pod{Uid: "uid"}
	pod.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	require.NoError(t, store.PutDesired("uid", Desired{Generation: 3, Pod: WireOf(pod)}))
	pods, err := store.Pods()
	require.NoError(t, err)
	require.Len(t, pods, 1)
	require.NoError(t, pods[0].Damage)
	assert.True(t, proto.Equal(pod, pods[0].Desired.Pod.Message))
	info, err := os.Stat(store.path("pods/uid/desired"))
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode().Perm())
}

func TestEveryTornOrAlteredRecordIsNoticed(t *testing.T) {
	store := open(t, t.TempDir())
	whole, err := encode(Fence{Epoch: 12345})
	require.NoError(t, err)
	for i := range whole {
		altered := append([]byte(nil), whole...)
		altered[i] ^= 0x01
		for _, content := range [][]byte{whole[:i], altered} {
			require.NoError(t, os.WriteFile(store.path("fence"), content, 0o600))
			_, err := store.Fence()
			require.ErrorIs(t, err, ErrCorrupt, "%q", content)
		}
	}
	require.NoError(t, os.WriteFile(store.path("fence"), []byte("vmpool-record 2 in another form"), 0o600))
	_, err = store.Fence()
	assert.ErrorIs(t, err, ErrNewer)
}

func TestWhatAKillLeftHalfDoneIsCleared(t *testing.T) {
	dir := t.TempDir()
	for _, path := range []string{"pods/new/.desired.tmp1", "pods/.deleted/desired", "tombstones/.uid.tmp1"} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, path)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, path), nil, 0o600))
	}
	pods, err := open(t, dir).Pods()
	require.NoError(t, err)
	assert.Empty(t, pods)
	left, _ := filepath.Glob(filepath.Join(dir, "*/*"))
	assert.Empty(t, left)
}
