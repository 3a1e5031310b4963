package rootfs

import (
	"context"
	"fmt"
	"io"
)

// maxMetadataBytes bounds the names, link targets and extended attributes, which stay in memory.
const maxMetadataBytes = 256 << 20

// budget counts what an image has used of its limits.
type budget struct {
	limits                 Limits
	streamBytes, fileBytes int64
	entries, metadataBytes int
}

func (b *budget) spendEntry(metadataBytes int) error {
	if b.entries++; b.entries > b.limits.Entries {
		return fmt.Errorf("%w: it has more than %d entries", ErrTooLarge, b.limits.Entries)
	}
	if b.metadataBytes += metadataBytes; b.metadataBytes > maxMetadataBytes {
		return fmt.Errorf("%w: its names and attributes take more than %d bytes", ErrTooLarge, maxMetadataBytes)
	}
	return nil
}

// spend adds to one of the byte counts. Files are counted apart from the stream because a
// sparse file is larger than its bytes in the stream.
func (b *budget) spend(count *int64, bytes int64) error {
	if bytes > b.limits.Bytes-*count {
		return fmt.Errorf("%w: it inflates past the limit of %d bytes", ErrTooLarge, b.limits.Bytes)
	}
	*count += bytes
	return nil
}

// meteredReader ends an inflated stream when it passes the budget or its context ends.
type meteredReader struct {
	ctx    context.Context
	source io.Reader
	budget *budget
}

func (r meteredReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := r.source.Read(p)
	if over := r.budget.spend(&r.budget.streamBytes, int64(n)); over != nil {
		return 0, over
	}
	return n, err
}
