package qemu

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vmpool/vmpool/internal/atomicfile"
	"github.com/vmpool/vmpool/internal/qemu/qmp"
)

// The files of a template.
const (
	templateMemory   = "memory"
	templateState    = "state"
	templateManifest = "template.json"
)

// template is a booted VM that has run no pod: its RAM as a sparse file, and its devices' state.
//
// A clone maps the RAM privately through a read-only descriptor, so nothing that it does can reach
// the file. A sealed memfd would be as safe, but a clone's first write to each of its holes would
// fill the hole as well as the private copy, with memory that the kernel cannot take back.
type template struct {
	versioned
	// Key covers all that must be the same for the state to load. See templates.key. It is empty
	// in a template that came with a snapshot, and is not for new VMs.
	Key string `json:"key"`
	// Provisional marks the probe's template until a VM uses it: another host's is preferred.
	Provisional bool   `json:"provisional,omitempty"`
	Bundle      string `json:"bundle"`
	Shape       shape  `json:"shape"`
	// Digest covers both files, and names the directory.
	Digest string `json:"digest"`

	dir string
}

func readTemplate(dir string) (*template, error) {
	t := &template{dir: dir}
	return t, readJSON(filepath.Join(dir, templateManifest), t)
}

// digestTemplate does not depend on where a file system keeps holes.
func digestTemplate(dir string) (string, error) {
	hash := sha256.New()
	for _, name := range []string{templateState, templateMemory} {
		file, err := os.Open(filepath.Join(dir, name))
		if err != nil {
			return "", err
		}
		info, err := file.Stat()
		if err == nil {
			fmt.Fprintln(hash, name, info.Size())
			err = eachRun(file, func(offset int64, data []byte) error {
				for page := range slices.Chunk(data, pageBytes) {
					hash.Write(binary.BigEndian.AppendUint64(nil, uint64(offset)))
					hash.Write(page)
					offset += pageBytes
				}
				return nil
			})
		}
		if err := errors.Join(err, file.Close()); err != nil {
			return "", err
		}
	}
	return hex.EncodeToString(hash.Sum(nil)), nil
}

func (t *template) write() error { return writeJSON(filepath.Join(t.dir, templateManifest), t) }

func (t *template) verify() error {
	digest, err := digestTemplate(t.dir)
	if err == nil && digest != t.Digest {
		err = errors.New("its content does not match its digest")
	}
	return err
}

// load gives a QEMU that has mapped the template's memory the rest of its state.
func (t *template) load(ctx context.Context, monitor *qmp.Client) error {
	state, err := os.Open(filepath.Join(t.dir, templateState))
	if err != nil {
		return err
	}
	defer state.Close()
	return transferState(ctx, monitor, "migrate-incoming", state, withoutSharedRAM)
}

// withoutSharedRAM leaves out of a stream the RAM that is written through to a file.
const withoutSharedRAM = "x-ignore-shared"

// transferState saves or loads a VM, with these migration capabilities.
func transferState(ctx context.Context, monitor *qmp.Client, command string, file *os.File, with ...string) error {
	settings := map[string]bool{}
	for _, name := range with {
		settings[name] = true
	}
	if err := beginTransfer(ctx, monitor, command, file, settings); err != nil {
		return err
	}
	return awaitTransfer(ctx, monitor, command)
}

func beginTransfer(ctx context.Context, monitor *qmp.Client, command string, file *os.File, settings map[string]bool) error {
	capabilities := []qmp.Arguments{{"capability": "events", "state": true}}
	for name, state := range settings {
		capabilities = append(capabilities, qmp.Arguments{"capability": name, "state": state})
	}
	if err := monitor.Execute(ctx, "migrate-set-capabilities", qmp.Arguments{"capabilities": capabilities}, nil); err != nil {
		return err
	}
	if err := monitor.ExecuteWithFile(ctx, "getfd", qmp.Arguments{"fdname": "state"}, file, nil); err != nil {
		return err
	}
	return monitor.Execute(ctx, command, qmp.Arguments{"uri": "fd:state"}, nil)
}

func awaitTransfer(ctx context.Context, monitor *qmp.Client, command string) error {
	for {
		var progress struct{ Status string }
		if err := monitor.NextEvent(ctx, "MIGRATION", &progress); err != nil {
			return err
		}
		switch progress.Status {
		case "completed":
			return nil
		case "failed", "cancelled":
			return fmt.Errorf("QEMU command %s %s", command, progress.Status)
		}
	}
}

// buildTemplate boots a VM and saves it. The VM writes only to files in memory, which are copied
// once it is dead, so no QEMU ever holds a template's own files for writing.
func (l *Launcher) buildTemplate(ctx context.Context, s shape, provisional bool) (*template, error) {
	memory, err := newMemoryFile("template-memory", s.MemoryMiB*mib)
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	state, err := newMemoryFile("template-state", 0)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	err = l.withScratchVM(ctx, s, memory, func(ctx context.Context, vm *VM) error {
		return vm.withMonitor(ctx, func(ctx context.Context, monitor *qmp.Client) error {
			if err := monitor.Execute(ctx, "stop", nil, nil); err != nil {
				return err
			}
			return transferState(ctx, monitor, "migrate", state, withoutSharedRAM)
		})
	})
	if err != nil {
		return nil, err
	}
	t := &template{versioned: currentVersion, Key: l.templates.key(s), Provisional: provisional, Bundle: l.bundle.Digest, Shape: s}
	return t, t.store(l.state, memory, state)
}

func (t *template) store(in layout, memory, state *os.File) error {
	partial, err := os.MkdirTemp(in.scratch(), "template")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	for name, source := range map[string]*os.File{templateMemory: memory, templateState: state} {
		if err := writeSparse(filepath.Join(partial, name), source, 0o400); err != nil {
			return err
		}
	}
	if t.Digest, err = digestTemplate(partial); err != nil {
		return err
	}
	if err := writeJSON(filepath.Join(partial, templateManifest), t); err != nil {
		return err
	}
	t.dir = filepath.Join(in.templates(), t.Digest)
	return atomicfile.Rename(partial, t.dir)
}

var errNoAgent = errors.New("its agent did not come up")

// withScratchVM boots a VM with no disk or network, waits for its agent, calls use, and destroys it.
func (l *Launcher) withScratchVM(ctx context.Context, s shape, memory *os.File, use func(context.Context, *VM) error) (err error) {
	dir, err := os.MkdirTemp(l.state.scratch(), "vm")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.Destroy(context.WithoutCancel(ctx), dir)) }()
	vm, err := l.launch(ctx, launchPlan{id: "template", dir: dir, shape: s, bundle: l.bundle, sharedMemory: memory})
	if err != nil {
		return err
	}
	if err = vm.awaitAgent(ctx, s.bootDeadline()); err != nil {
		err = fmt.Errorf("%w: %w", errNoAgent, err)
	} else {
		err = use(ctx, vm)
	}
	killErr := vm.Kill()
	if err != nil {
		return fmt.Errorf("boot a guest with %s: %w%s", s.Accelerator, err, vm.lastWords())
	}
	return killErr
}

func (vm *VM) awaitAgent(ctx context.Context, deadline time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, deadline, fmt.Errorf("no answer within %s", deadline))
	defer cancel()
	session, err := vm.Connect(ctx)
	if err != nil {
		return err
	}
	defer session.Close()
	_, err = session.Hello(ctx)
	return err
}
