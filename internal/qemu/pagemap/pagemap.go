// Package pagemap finds the pages that a process has written in a private mapping.
package pagemap

import (
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

const pageBytes = 4096

// Run is a row of pages, in bytes from the start of the range that was asked about.
type Run struct{ Offset, Length int64 }

// Written returns, in order, the pages of a range that are the process's own, in memory or in swap.
// The others read as the mapped file does, or as zeros. file is its /proc/PID/pagemap.
func Written(file *os.File, address uint64, size int64) ([]Run, error) {
	runs, err := scan(file, address, size)
	if errors.Is(err, unix.ENOTTY) {
		return readEntries(file, address, size)
	}
	return runs, err
}

func add(runs []Run, offset, length int64) []Run {
	if n := len(runs); n > 0 && runs[n-1].Offset+runs[n-1].Length == offset {
		runs[n-1].Length += length
		return runs
	}
	return append(runs, Run{offset, length})
}

// scan needs Linux 6.7, and spends no time on memory that was never touched.
func scan(file *os.File, address uint64, size int64) ([]Run, error) {
	// From linux/fs.h.
	const (
		pagemapScan                  = 0xc0606610
		isFile, isPresent, isSwapped = 1 << 2, 1 << 3, 1 << 4
	)
	type region struct{ start, end, _ uint64 }
	regions := make([]region, 4096)
	request := struct {
		size, _, start, end, walkEnd         uint64
		regions                              *region
		regionCount, _                       uint64
		inverted, required, anyOf, returning uint64
	}{
		start: address, end: address + uint64(size), regions: &regions[0], regionCount: uint64(len(regions)),
		inverted: isFile, required: isFile, anyOf: isPresent | isSwapped, returning: isFile,
	}
	request.size = uint64(unsafe.Sizeof(request))
	defer runtime.KeepAlive(file)
	var runs []Run
	for request.start < request.end {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), pagemapScan, uintptr(unsafe.Pointer(&request)))
		if errno != 0 {
			return nil, os.NewSyscallError("PAGEMAP_SCAN", errno)
		}
		for _, r := range regions[:n] {
			runs = add(runs, int64(r.start-address), int64(r.end-r.start))
		}
		// Some kernels report the end of an earlier batch when the last one reached the end of the range.
		if request.start = request.walkEnd; n > 0 {
			request.start = max(request.start, regions[n-1].end)
		}
	}
	return runs, nil
}

func readEntries(file *os.File, address uint64, size int64) ([]Run, error) {
	const (
		entryBytes                   = 8
		isFile, isSwapped, isPresent = 1 << 61, 1 << 62, 1 << 63
	)
	buffer := make([]byte, 32<<10*entryBytes)
	var runs []Run
	for offset := int64(0); offset < size; {
		entries := buffer[:min(int64(len(buffer)), (size-offset)/pageBytes*entryBytes)]
		if _, err := file.ReadAt(entries, int64((address+uint64(offset))/pageBytes*entryBytes)); err != nil {
			return nil, err
		}
		for ; len(entries) > 0; entries, offset = entries[entryBytes:], offset+pageBytes {
			if entry := binary.NativeEndian.Uint64(entries); entry&(isPresent|isSwapped) != 0 && entry&isFile == 0 {
				runs = add(runs, offset, pageBytes)
			}
		}
	}
	return runs, nil
}
