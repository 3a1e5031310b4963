//go:build integration

package guest_test

import (
	"context"
	"crypto/rand"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
	"github.com/vmpool/vmpool/snapshot"
)

// save takes a snapshot as hostd does, and lets the pod go on.
func (p *pod) save(whilePaused func()) qemu.Restoration {
	p.Helper()
	began := time.Now()
	p.freeze()
	p.Logf("froze in %s", time.Since(began))
	require.NoError(p, p.vm.Pause(p.ctx))
	whilePaused()
	capture, err := qemutest.Launcher(p).Capture(p.ctx, p.vm)
	require.NoError(p, err)
	defer capture.Close()
	require.NoError(p, p.vm.Resume(p.ctx))
	require.NoError(p, p.link.Thaw(p.ctx, p.thawing(time.Now())))

	lease := qemutest.Store(p).Begin()
	p.Cleanup(func() { lease.Close() })
	saved, err := capture.Put(p.ctx, lease, snapshot.Digest{})
	require.NoError(p, err)
	manifest, err := lease.Commit(&snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_POD, Files: saved.Files, Requires: saved.Requires})
	require.NoError(p, err)
	return qemu.Restoration{Manifest: manifest, Images: capture.Images()}
}

// restore returns a frozen copy of the pod in a VM of its own, which nobody watches yet.
func (p *pod) restore(from qemu.Restoration) *pod {
	p.Helper()
	launcher := qemutest.Launcher(p)
	spec := qemu.Spec{ID: p.Name() + rand.Text(), Dir: p.TempDir(), Machine: qemutest.Machine()}
	p.Cleanup(func() { assert.NoError(p, launcher.Destroy(context.Background(), spec.Dir)) })
	vm, err := launcher.Restore(p.ctx, spec, from)
	require.NoError(p, err)
	p.Cleanup(func() {
		if p.Failed() {
			p.Logf("the restored guest's console:\n%s", vm.ConsoleTail())
		}
	})
	began := time.Now()
	require.NoError(p, vm.Resume(p.ctx))
	link, err := vm.Connect(p.ctx)
	require.NoError(p, err)
	hello, err := link.Hello(p.ctx)
	require.NoError(p, err)
	p.Logf("answered in %s", time.Since(began))
	require.True(p, hello.Frozen)
	return &pod{T: p.T, ctx: p.ctx, vm: vm, link: link, disk: p.disk, spec: proto.CloneOf(p.spec), changed: make(chan struct{}, 1)}
}
