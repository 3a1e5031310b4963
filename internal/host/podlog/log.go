package podlog

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

const (
	cursorVersion = 1
	rotatedStamp  = "20060102-150405.000000000"
)

var (
	// ErrEnded says that a log takes no more lines.
	ErrEnded = errors.New("the log has ended")
	// ErrMalformed says that a chunk is not whole CRI lines at a possible offset.
	ErrMalformed = errors.New("malformed log chunk")
)

type logPaths struct{ current, cursor, link string }

// cursor ties the current file to the guest's stream: the byte at Position is the one at Offset,
// and all that follow correspond too. The file's size then tells how much is stored, so the cursor
// changes only at a rotation or a gap, and a kill between two writes can't repeat or lose a line.
type cursor struct {
	Version  int    `json:"version"`
	Position int64  `json:"position"`
	Offset   uint64 `json:"offset"`
	// Rotating is the name that the current file is about to get, or has just got.
	Rotating string `json:"rotating,omitempty"`
}

// Log is the log of one run. It is safe for concurrent use.
type Log struct {
	layout Layout
	paths  logPaths

	mu sync.Mutex
	// rotated are the older files, oldest first. Files are numbered from first, the current last.
	rotated []string
	first   int
	file    *os.File
	size    int64
	// appended counts what this process has stored.
	appended int64
	cursor   cursor
	ended    bool
	// changed is closed and replaced at every change.
	changed chan struct{}
}

func newLog(layout Layout, paths logPaths) *Log {
	l := &Log{layout: layout, paths: paths, changed: make(chan struct{})}
	entries, _ := os.ReadDir(filepath.Dir(paths.current))
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), filepath.Base(paths.current)+".") {
			l.rotated = append(l.rotated, filepath.Join(filepath.Dir(paths.current), entry.Name()))
		}
	}
	return l
}

// Offset returns how much of the guest's stream is stored.
func (l *Log) Offset() (uint64, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.open(); err != nil {
		return 0, err
	}
	return l.offset(), nil
}

func (l *Log) offset() uint64 { return l.cursor.Offset + uint64(l.size-l.cursor.Position) }

// Append stores whole lines that lie at offset in the guest's stream. It returns how many bytes
// are missing between what was stored and them.
func (l *Log) Append(offset uint64, lines []byte) (missing uint64, err error) {
	if offset > math.MaxInt64 || !wellFormed(lines) {
		return 0, ErrMalformed
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.open(); err != nil {
		return 0, err
	}
	if stored := l.offset(); offset < stored {
		repeated := stored - offset
		if repeated >= uint64(len(lines)) {
			return 0, nil
		}
		if lines[repeated-1] != '\n' {
			return 0, ErrMalformed
		}
		lines = lines[repeated:]
	} else if missing = offset - stored; missing > 0 {
		err = l.setCursor(cursor{Position: l.size, Offset: offset})
	}
	if err == nil && l.size > 0 && l.size+int64(len(lines)) > l.layout.MaxFileBytes {
		err = l.rotate()
	}
	if err == nil {
		_, err = l.file.Write(lines)
	}
	if err != nil {
		// Opening again repairs whatever was left half done.
		l.closeFile()
		return 0, err
	}
	l.size += int64(len(lines))
	l.appended += int64(len(lines))
	l.notify()
	return missing, nil
}

// End says that the run's log is complete, which lets its followers finish.
func (l *Log) End() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.ended {
		l.ended = true
		l.closeFile()
		l.notify()
	}
}

func (l *Log) notify() {
	close(l.changed)
	l.changed = make(chan struct{})
}

func (l *Log) closeFile() {
	if l.file != nil {
		_ = l.file.Close()
		l.file = nil
	}
}

// open makes the log ready for appending, whatever step a kill or an error interrupted.
func (l *Log) open() error {
	if l.ended {
		return ErrEnded
	}
	if l.file != nil {
		return nil
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(l.paths.current), 0o755), l.readCursor()); err != nil {
		return err
	}
	if err := l.finishRotation(); err != nil {
		return err
	}
	file, err := os.OpenFile(l.paths.current, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o640)
	if err != nil {
		return err
	}
	if l.size, err = dropTornLine(file); err == nil && l.size < l.cursor.Position {
		// Someone truncated or deleted the file.
		err = l.setCursor(cursor{Position: l.size, Offset: l.cursor.Offset})
	}
	if err != nil {
		_ = file.Close()
		return err
	}
	l.file = file
	// The link is a courtesy to log shippers, and no reason to lose the log.
	if os.MkdirAll(l.layout.LinkDir, 0o755) == nil {
		_ = os.Symlink(l.paths.current, l.paths.link)
	}
	return nil
}

func dropTornLine(file *os.File) (size int64, err error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	end := make([]byte, min(info.Size(), MaxChunkBytes))
	start := info.Size() - int64(len(end))
	if _, err := file.ReadAt(end, start); err != nil {
		return 0, err
	}
	if size = start + int64(bytes.LastIndexByte(end, '\n')) + 1; size == info.Size() {
		return size, nil
	}
	return size, file.Truncate(size)
}

func (l *Log) readCursor() error {
	l.cursor = cursor{}
	content, err := os.ReadFile(l.paths.cursor)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = json.Unmarshal(content, &l.cursor)
	}
	if l.cursor.Version > cursorVersion || err == nil && l.cursor.Version != cursorVersion {
		err = fmt.Errorf("it has version %d, and this hostd reads %d", l.cursor.Version, cursorVersion)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", l.paths.cursor, err)
	}
	return nil
}

func (l *Log) setCursor(next cursor) error {
	next.Version = cursorVersion
	content, err := json.Marshal(next)
	if err == nil {
		err = os.MkdirAll(filepath.Dir(l.paths.cursor), 0o700)
	}
	if err == nil {
		err = atomicfile.Write(l.paths.cursor, content, 0o600)
	}
	if err == nil {
		l.cursor = next
	}
	return err
}

func (l *Log) rotate() error {
	if err := l.beginRotation(l.offset()); err != nil {
		return err
	}
	return l.open()
}

// beginRotation takes where the current file ends in the guest's stream.
func (l *Log) beginRotation(end uint64) error {
	at := time.Now().UTC()
	// Names give the files' order, so they must rise even if the clock is set back.
	if len(l.rotated) > 0 {
		last, err := time.Parse(rotatedStamp, strings.TrimPrefix(l.rotated[len(l.rotated)-1], l.paths.current+"."))
		if err == nil && !at.After(last) {
			at = last.Add(time.Nanosecond)
		}
	}
	if err := l.setCursor(cursor{Offset: end, Rotating: at.Format(rotatedStamp)}); err != nil {
		return err
	}
	l.closeFile()
	return nil
}

func (l *Log) finishRotation() error {
	if l.cursor.Rotating == "" {
		return nil
	}
	target := l.paths.current + "." + l.cursor.Rotating
	if _, err := os.Lstat(target); errors.Is(err, fs.ErrNotExist) {
		if err := os.Rename(l.paths.current, target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		l.rotated = append(l.rotated, target)
	}
	for len(l.rotated) >= l.layout.MaxFiles {
		if err := removeIfPresent(l.rotated[0]); err != nil {
			return err
		}
		l.rotated, l.first = l.rotated[1:], l.first+1
	}
	return l.setCursor(cursor{Offset: l.cursor.Offset})
}

func (l *Log) remove() error {
	l.End()
	l.mu.Lock()
	defer l.mu.Unlock()
	// The link goes first, since it is found only through the files.
	_ = os.Remove(l.paths.link)
	err := removeIfPresent(l.paths.cursor)
	for _, path := range l.rotated {
		err = errors.Join(err, removeIfPresent(path))
	}
	return errors.Join(err, removeIfPresent(l.paths.current))
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
