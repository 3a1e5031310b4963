package worker

import (
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
)

var v1SavedPod = &hostv1.SavedPod{
	Version: 1,
	Status:  &podv1.Status{Phase: podv1.Phase_PHASE_RUNNING, Initialized: true, Containers: []*podv1.ContainerStatus{{Name: "main", RestartCount: 2}}},
	Images: map[string]*hostv1.SavedImage{"main": {
		Reference: "web:1", Name: "docker.io/library/web:1", Id: "docker.io/library/web@sha256:bb", Disk: 1, Filesystem: "ext4",
		Config: &guestv1.ImageConfig{Entrypoint: []string{"web"}}, Run: 2,
	}},
	Disks: []string{"sha256:cc", "sha256:dd"},
	Logs:  []*hostv1.SavedLog{{Container: "main", Run: 2, EndOffset: 99}},
}

func TestASavedPodOfVersion1OpensWhole(t *testing.T) {
	encoded, err := os.ReadFile("testdata/v1/" + savedPodFile)
	require.NoError(t, err)
	saved := &hostv1.SavedPod{}
	require.NoError(t, proto.Unmarshal(encoded, saved))
	require.NoError(t, checkSavedPod(saved))
	assert.Empty(t, cmp.Diff(v1SavedPod, saved, protocmp.Transform()))
	assert.Equal(t, "logs/main.2", savedLogFile(podlog.Run{Container: "main", Number: 2}))

	saved.Version = savedPodVersion + 1
	assert.ErrorContains(t, checkSavedPod(saved), "has version 2, and this hostd reads 1")
}
