package snapshot

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/stretchr/testify/require"
)

var errKilled = errors.New("the process was killed")

// testDisk changes real files, and knows which changes a power cut may take back.
type testDisk struct {
	mu sync.Mutex
	// live is what a reader sees, and durable what each directory held when it was last synced.
	live, durable map[string]*inode
	// fault, if set, may fail an operation before it happens.
	fault func(operation, path string) error
	syncs int
}

type inode struct {
	content []byte
	synced  bool
}

func newTestDisk() *testDisk {
	return &testDisk{live: map[string]*inode{}, durable: map[string]*inode{}}
}

func (d *testDisk) setFault(fault func(operation, path string) error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.fault = fault
}

// killAfter lets n operations through.
func killAfter(n int) func(string, string) error {
	return func(string, string) error {
		if n--; n < 0 {
			return errKilled
		}
		return nil
	}
}

// fullAfter lets n writes through.
func fullAfter(n int) func(string, string) error {
	return func(operation, path string) error {
		if operation == "write" {
			if n--; n < 0 {
				return &fs.PathError{Op: operation, Path: path, Err: syscall.ENOSPC}
			}
		}
		return nil
	}
}

func (d *testDisk) failure(operation, path string) error {
	if d.fault == nil {
		return nil
	}
	return d.fault(operation, path)
}

func (d *testDisk) write(path string, content []byte) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	failure := d.failure("write", path)
	if failure != nil {
		content = content[:len(content)/2]
	}
	if d.live[path] == nil {
		d.live[path] = &inode{}
	}
	*d.live[path] = inode{content: bytes.Clone(content)}
	return errors.Join(failure, os.WriteFile(path, content, 0o600))
}

func (d *testDisk) sync(path string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.failure("sync", path); err != nil {
		return err
	}
	d.syncs++
	if file := d.live[path]; file != nil {
		file.synced = true
		return nil
	}
	maps.DeleteFunc(d.durable, func(name string, _ *inode) bool { return filepath.Dir(name) == path })
	for name, file := range d.live {
		if filepath.Dir(name) == path {
			d.durable[name] = file
		}
	}
	_, err := os.Stat(path)
	return err
}

func (d *testDisk) rename(from, to string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.failure("rename", from); err != nil {
		return err
	}
	if err := os.Rename(from, to); err != nil {
		return err
	}
	d.live[to] = d.live[from]
	delete(d.live, from)
	return nil
}

func (d *testDisk) remove(path string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.failure("remove", path); err != nil {
		return err
	}
	delete(d.live, path)
	return osDisk{}.remove(path)
}

// cutPower keeps or undoes each unsynced directory entry by itself, and tears unsynced content.
func (d *testDisk) cutPower(t require.TestingT, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	all := maps.Clone(d.durable)
	maps.Copy(all, d.live)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		file := d.live[path]
		if file == d.durable[path] && file.synced {
			continue
		}
		if random.IntN(2) == 0 {
			file = d.durable[path]
		}
		if file == nil {
			delete(d.live, path)
			require.NoError(t, osDisk{}.remove(path))
			continue
		}
		content := file.content
		if !file.synced && random.IntN(3) > 0 {
			content = content[:random.IntN(len(content)+1)]
		}
		d.live[path] = &inode{content, true}
		require.NoError(t, os.WriteFile(path, content, 0o600))
	}
	d.durable = maps.Clone(d.live)
}

// corrupt changes a byte of a file, as a bad disk would.
func (d *testDisk) corrupt(t require.TestingT, path string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	file := d.live[path]
	require.NotNil(t, file, path)
	// Some bits of a zstd frame mean nothing, but the first byte is its magic number.
	file.content = bytes.Clone(file.content)
	file.content[0]++
	require.NoError(t, os.WriteFile(path, file.content, 0o600))
}
