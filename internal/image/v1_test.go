package image

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/image/rootfs"
)

const v1Tag, v1ID = "registry.test/web:1", "registry.test/web@sha256:aa"

var v1Credential = &podv1.RegistryCredential{Username: "user", Password: "password"}

func v1Index(grant string) *index {
	config := runConfig{
		Entrypoint: []string{"web"}, Command: []string{"--serve"}, Env: []string{"A=b"}, User: "1000", WorkingDir: "/srv", StopSignal: "SIGINT", Volumes: []string{"/data"},
	}
	return &index{
		Version: 1, Salt: "salt", Tags: map[string]string{v1Tag: v1ID}, Pins: map[string][]string{"uid-1": {"sha256:bb"}},
		Images: map[string]imageRecord{v1ID: {Disk: "sha256:bb", Config: config, Grants: []string{grant}}, "registry.test/open@sha256:cc": {Disk: "sha256:bb", Public: true}},
		Disks:  map[string]diskRecord{"sha256:bb": {Size: 4096, LastUsed: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}},
	}
}

func TestAnIndexOfVersion1OpensWhole(t *testing.T) {
	loaded, err := loadIndex("testdata/v1/" + indexFile)
	require.NoError(t, err)
	assert.Equal(t, v1Index(loaded.fingerprint(v1Credential)), loaded)
	// Pods' records have this path, and agents of every release look in this directory.
	assert.Equal(t, "images/disks/sha256-bb.ext4", (&Store{config: Config{Dir: "images"}}).diskPath("sha256:bb"))
	assert.Equal(t, "rootfs", rootfs.Directory)
}
