package qemu

import (
	"bytes"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

const pageBytes = 4096

var zeroPage [pageBytes]byte

// eachRun visits, in order, the runs of a file's pages that are not all zero. It never reads a hole.
func eachRun(file *os.File, visit func(offset int64, data []byte) error) error {
	buffer := make([]byte, 64*pageBytes)
	for offset := int64(0); ; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err != nil {
			return err
		}
		end, err := file.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		for offset = start &^ (pageBytes - 1); offset < end; {
			// Holes may begin at a smaller block's edge, or at the end of the file.
			want := min(int64(len(buffer)), (end-offset+pageBytes-1)&^(pageBytes-1))
			n, err := file.ReadAt(buffer[:want], offset)
			if offset+int64(n) < end && err != nil {
				return err
			}
			if err := eachRunIn(buffer[:n], offset, visit); err != nil {
				return err
			}
			offset += want
		}
	}
}

func eachRunIn(data []byte, offset int64, visit func(offset int64, data []byte) error) error {
	start := 0
	for at := 0; start < len(data); at += pageBytes {
		page := data[min(at, len(data)):min(at+pageBytes, len(data))]
		if !bytes.Equal(page, zeroPage[:len(page)]) {
			continue
		}
		if at > start {
			if err := visit(offset+int64(start), data[start:min(at, len(data))]); err != nil {
				return err
			}
		}
		start = at + pageBytes
	}
	return nil
}

// writeSparse makes a flushed copy of source that has holes for all its zeros.
func writeSparse(path string, source *os.File, mode fs.FileMode) error {
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if err := unlessMissing(os.Remove(path)); err != nil {
		return err
	}
	target, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	defer target.Close()
	if err := target.Truncate(info.Size()); err != nil {
		return err
	}
	err = eachRun(source, func(offset int64, data []byte) error {
		_, err := target.WriteAt(data, offset)
		return err
	})
	if err != nil {
		return err
	}
	return target.Sync()
}
