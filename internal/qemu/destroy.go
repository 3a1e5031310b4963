package qemu

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vmpool/vmpool/internal/qemu/confine"
	"github.com/vmpool/vmpool/internal/qemu/process"
)

// Destroy ends the VM in dir, if there is one, and removes its cgroup and its files, the writable
// disk included. It removes dir too if nothing else is in it. It may be repeated, and works from
// whatever point a crash left a start at.
func (l *Launcher) Destroy(ctx context.Context, dir string) error {
	return destroy(ctx, l.node, l.state, dir)
}

// Destroy is Launcher.Destroy for when there is no launcher. Of config it needs only StateDir and Contained.
func Destroy(ctx context.Context, config Config, dir string) error {
	node, err := confine.OpenNode(config.Contained)
	if err != nil {
		return err
	}
	defer node.Close()
	state, err := filepath.Abs(config.StateDir)
	if err != nil {
		return err
	}
	return destroy(ctx, node, layout(state), dir)
}

func destroy(ctx context.Context, node *confine.Node, state layout, dir string) error {
	if err := releaseDir(ctx, node, dir); err != nil {
		return err
	}
	link, _, err := state.linkTo(dir)
	if unlessMissing(err) != nil {
		return err
	}
	paths, err := children(dir)
	if err != nil {
		return err
	}
	for _, path := range append(paths, link) {
		if path == link || ownFile(filepath.Base(path)) {
			if err := os.RemoveAll(path); err != nil {
				return err
			}
		}
	}
	_ = os.Remove(dir)
	return nil
}

// ownFile also knows the names that files have while they are written.
func ownFile(name string) bool {
	switch name {
	case recordFile, spareFile, diskFile, diskFile + partialSuffix, consoleFile, monitorSocket, agentSocket, consoleSocket, diskSocket, SeedFile, NotesFile:
		return true
	}
	return slices.ContainsFunc([]string{recordFile, SeedFile, NotesFile}, func(own string) bool { return strings.HasPrefix(name, "."+own+".tmp") })
}

// DestroyAll ends every VM of a state directory that no Launcher is using, and removes their
// cgroups. Their files stay, as after a power cut.
func DestroyAll(ctx context.Context, stateDir string) error {
	node, err := confine.OpenNode(false)
	if err != nil {
		return err
	}
	defer node.Close()
	dirs, err := layout(stateDir).registered()
	for _, dir := range dirs {
		err = errors.Join(err, releaseDir(ctx, node, dir))
	}
	return err
}

func releaseDir(ctx context.Context, node *confine.Node, dir string) error {
	r, err := readRecord(dir)
	if err != nil {
		return unlessMissing(err)
	}
	return r.release(ctx, node)
}

// release ends the VM's process and removes its cgroup.
func (r record) release(ctx context.Context, node *confine.Node) error {
	ctx, cancel := context.WithTimeout(ctx, qemuDeadline)
	defer cancel()
	boot, err := process.BootID()
	if err != nil || boot != r.BootID {
		return err
	}
	var ids []process.ID
	if r.Process != nil {
		ids = append(ids, *r.Process)
	} else if r.UID >= confine.FirstUID {
		// The start was cut short, perhaps after the fork.
		if ids, err = process.OfUser(r.UID); err != nil {
			return err
		}
	}
	for _, id := range ids {
		p, err := process.Find(id)
		if errors.Is(err, process.ErrGone) {
			continue
		}
		if err != nil {
			return err
		}
		err = p.Kill(ctx)
		p.Release()
		if err != nil {
			return err
		}
	}
	return node.RemoveCgroups(ctx, r.Cgroups)
}

// clearScratch removes what an earlier process left in the middle of a probe or a template.
func (l *Launcher) clearScratch(ctx context.Context) error {
	paths, err := children(l.state.scratch())
	for _, path := range paths {
		if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
			if err := l.Destroy(ctx, path); err != nil {
				l.log.Warn("cannot remove a leftover VM", "dir", path, "error", err)
				continue
			}
		}
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}
