//go:build integration

package guest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func TestVolumes(t *testing.T) {
	files := &podv1.Files{KeepCurrent: true}
	mounting := func(mounts ...*podv1.Mount) *podv1.Container { return &podv1.Container{Mounts: mounts} }
	p := newPod(t, never,
		shell("setup", `ln -s / /work/absolute; ln -s ../.. /work/relative; mkdir /work/real; ln -s real /work/inside; touch /work/real/found`, asInit, withWork),
		shell("main", idle, withWork, mounting(
			&podv1.Mount{Volume: "memory", Path: "/etc/app/nested"},
			&podv1.Mount{Volume: "config", Path: "/etc/app"},
			&podv1.Mount{Volume: "config", Path: "/var/run/secrets/token", SubPath: "one"},
			&podv1.Mount{Volume: "work", Path: "/made", SubPath: "new/dir"},
			&podv1.Mount{Volume: "work", Path: "/linked", SubPath: "inside", ReadOnly: true},
			&podv1.Mount{Volume: "work", Path: "/follows", Propagation: podv1.Propagation_PROPAGATION_HOST_TO_CONTAINER},
		)),
		shell("absolute", "true", mounting(&podv1.Mount{Volume: "work", Path: "/x", SubPath: "absolute/etc"})),
		shell("relative", "true", mounting(&podv1.Mount{Volume: "work", Path: "/x", SubPath: "relative/new"})),
		shell("mounter", idle, privileged,
			mounting(&podv1.Mount{Volume: "work", Path: "/work", Propagation: podv1.Propagation_PROPAGATION_BIDIRECTIONAL})),
	)
	p.spec.Volumes = []*podv1.Volume{
		workVolume,
		emptyDir("memory", &podv1.EmptyDir{InMemory: true, SizeLimitBytes: 1 << 20}),
		{Name: "config", Source: &podv1.Volume_Files{Files: files}},
	}
	p.sync()
	p.awaitWaiting("setup", "PodInitializing")
	files.KeepCurrent, files.Files = false, []*podv1.File{
		{Path: "one", Content: []byte("1\n"), Mode: 0o644}, {Path: "sub/two", Content: []byte("2\n"), Mode: 0o400},
	}
	p.sync()
	p.awaitRunning("mounter")
	assert.Equal(t, lines("1", "2", "1", "400", "777", "found", "2", "No space"), p.sh("main", `
		cat /etc/app/one /etc/app/sub/two /run/secrets/token; stat -c %a /etc/app/sub/two /work/new/dir; ls /linked
		touch /made/file; [ -e /work/new/dir/file ]; touch /etc/app/x /linked/x 2>&1 | grep -c Read-only
		dd if=/dev/zero of=/etc/app/nested/big bs=1M count=2 2>&1 | grep -o 'No space'`))
	for _, name := range []string{"absolute", "relative"} {
		assert.Contains(t, p.awaitWaiting(name, "CreateContainerConfigError").GetWaiting().Message, "failed to prepare subPath")
	}
	p.awaitEvent("Failed", `"absolute/etc" leads out of the volume`)
	p.awaitEvent("Failed", `"relative/new" leads out of the volume`)

	p.sh("mounter", `mkdir /work/mnt; mount -t tmpfs x /work/mnt; touch /work/mnt/propagated`)
	assert.Equal(t, "propagated\n", p.sh("main", `ls /follows/mnt; ls /work/mnt`))

	files.Files = []*podv1.File{{Path: "one", Content: []byte("new\n"), Mode: 0o644}, {Path: "three", Mode: 0o644}}
	p.sync()
	assert.Equal(t, lines("new", "1", "nested", "one", "three"), p.sh("main", `
		until [ ! -L /etc/app/sub ]; do sleep 0.1; done; cat /etc/app/one /run/secrets/token; ls /etc/app`))
}

func TestEviction(t *testing.T) {
	p := newPod(t, always, shell("main", `dd if=/dev/zero of=/work/big bs=1M count=3; `+idle, withWork))
	p.spec.Volumes = []*podv1.Volume{emptyDir("work", &podv1.EmptyDir{SizeLimitBytes: 2 << 20})}
	p.sync()
	status := p.awaitEnd()
	assert.Equal(t, []any{podv1.Phase_PHASE_FAILED, "Evicted", `Usage of EmptyDir volume "work" exceeds the limit "2Mi". `},
		[]any{status.Phase, status.Reason, status.Message})
}
