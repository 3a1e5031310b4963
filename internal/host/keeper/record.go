package keeper

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	formatVersion = 1
	headerFormat  = "vmpool-keeper %d %08x"
	// recordBytes holds the largest record. Each copy has this size from the start and is overwritten
	// in place, so that a full disk refuses no change.
	recordBytes = 320 << 10
)

var (
	errNewer   = errors.New("a newer hostd wrote it")
	errCorrupt = errors.New("it is corrupt")
)

// layout is the keeper's part of a state directory.
type layout string

func layoutOf(stateDir string) layout { return layout(filepath.Join(stateDir, "keeper")) }

func (l layout) file(name string) string { return filepath.Join(string(l), name) }
func (l layout) record(copy int) string  { return l.file(fmt.Sprint("record.", copy)) }
func (l layout) deadline() string        { return l.file("deadline") }
func (l layout) lock() string            { return l.file("lock") }
func (l layout) log() string             { return l.file("log") }
func (l layout) programs() string        { return l.file("bin") }

// record is what outlasts a keeper.
type record struct {
	// Sequence tells the newer copy.
	Sequence uint64   `json:"sequence"`
	Terms    terms    `json:"terms"`
	Deadline deadline `json:"deadline"`
	Epoch    uint64   `json:"epoch"`
	// Lost says that terms were held, and are no longer known.
	Lost bool `json:"lost,omitempty"`
	// Informed says that Denials are all that this witness was ever told.
	Informed bool `json:"informed"`
	// Denials has the one that was last told last.
	Denials []denial `json:"denials,omitempty"`
}

// deadline is when a lease runs out. It means nothing under other terms, or in another boot.
type deadline struct {
	Serial    uint64        `json:"serial"`
	BootID    string        `json:"bootID"`
	SinceBoot time.Duration `json:"sinceBoot"`
}

// fenced reports whether the lease can run out.
func (r *record) fenced() bool { return r.Lost || len(r.Terms.Witnesses) > 0 }

func (r *record) out(now time.Duration) bool { return r.fenced() && now >= r.Deadline.SinceBoot }

// store keeps a record in two copies, which are both written before a change is relied on. So
// either one is enough. It is not safe for concurrent use.
type store struct {
	dir      layout
	sequence uint64
	// worse is the copy that may be torn or old. It is written first.
	worse int
	// damage is what load found wrong.
	damage error
}

// load changes no file. It fails only for a newer format: a record that is unreadable is Lost.
func load(dir layout, bootID string) (*store, record, error) {
	s := &store{dir: dir}
	var best record
	var renewed deadline
	deadlineErr := readFile(dir.deadline(), &renewed)
	if errors.Is(deadlineErr, errNewer) {
		return nil, best, deadlineErr
	}
	found, everWritten := false, !errors.Is(deadlineErr, fs.ErrNotExist)
	for i := range 2 {
		var r record
		err := readFile(dir.record(i), &r)
		if errors.Is(err, errNewer) {
			return nil, record{}, err
		}
		if err == nil && (!found || r.Sequence > best.Sequence) {
			best, found, s.sequence, s.worse = r, true, r.Sequence, 1-i
		}
		everWritten = everWritten || !errors.Is(err, fs.ErrNotExist)
		s.damage = errors.Join(s.damage, err)
	}
	if !everWritten {
		s.damage = nil
	}
	best.Lost = best.Lost || everWritten && !found
	latest := deadline{Serial: best.Terms.Serial, BootID: bootID}
	for _, d := range []deadline{best.Deadline, renewed} {
		if d.Serial == latest.Serial && d.BootID == bootID && !best.Lost {
			latest.SinceBoot = max(latest.SinceBoot, d.SinceBoot)
		}
	}
	best.Deadline = latest
	return s, best, nil
}

func (s *store) put(r record) error {
	s.sequence++
	r.Sequence = s.sequence
	for range 2 {
		if err := overwrite(s.dir.record(s.worse), r, true); err != nil {
			return err
		}
		s.worse = 1 - s.worse
	}
	return nil
}

// putDeadline flushes nothing, since a deadline does not outlast the boot.
func (s *store) putDeadline(d deadline) error { return overwrite(s.dir.deadline(), d, false) }

// overwrite writes a line with the format's version and a checksum, and a line of JSON.
func overwrite[T any](path string, value T, durable bool) (err error) {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	content := fmt.Appendf(nil, headerFormat+"\n%s\n", formatVersion, crc32.ChecksumIEEE(body), body)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	fresh := durable && info.Size() < recordBytes
	if fresh {
		content = append(content, make([]byte, max(recordBytes-len(content), 0))...)
	}
	if _, err = file.Write(content); err != nil || !durable {
		return err
	}
	if err = file.Sync(); err != nil || !fresh {
		return err
	}
	return atomicfile.Sync(filepath.Dir(path))
}

func readFile[T any](path string, into *T) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	header, rest, _ := bytes.Cut(content, []byte("\n"))
	body, _, _ := bytes.Cut(rest, []byte("\n"))
	var version, sum uint32
	_, err = fmt.Sscanf(string(header), headerFormat, &version, &sum)
	switch {
	case version > formatVersion:
		return fmt.Errorf("%s: %w: it has version %d, and this one reads %d; upgrade hostd", path, errNewer, version, formatVersion)
	case err != nil || version != formatVersion || sum != crc32.ChecksumIEEE(body) || json.Unmarshal(body, into) != nil:
		return fmt.Errorf("%s: %w", path, errCorrupt)
	}
	return nil
}
