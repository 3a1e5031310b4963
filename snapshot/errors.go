package snapshot

import (
	"errors"
	"fmt"
	"syscall"
)

var (
	// ErrNotFound means that the store lacks the manifest, chunk or file that was asked for.
	ErrNotFound = errors.New("not in the snapshot store")
	// ErrDamaged means that a part of a manifest is missing or corrupt. [Lease.Fetch] mends it.
	ErrDamaged = errors.New("damaged")
	// ErrUnavailable means that no remote gave a manifest or chunk. It wraps their errors.
	ErrUnavailable = errors.New("unavailable")
	// ErrFull means that the disk is full. What was committed before is untouched.
	ErrFull = errors.New("the snapshot store's disk is full")
	// ErrInvalid means that a manifest or an argument breaks the format's rules.
	ErrInvalid = errors.New("invalid")
	// ErrNewerVersion means that a later release wrote the manifest or the store.
	ErrNewerVersion = errors.New("written by a newer release")

	errLeaseClosed = errors.New("the snapshot lease is closed")
)

func invalid(what, format string, args ...any) error {
	return fmt.Errorf("%w %s: %s", ErrInvalid, what, fmt.Sprintf(format, args...))
}

// asDamage is for the parts of a manifest, whose absence is damage.
func asDamage(part string, d Digest, err error) error {
	if errors.Is(err, ErrNotFound) {
		return fmt.Errorf("%w: %s %s is missing", ErrDamaged, part, d)
	}
	return err
}

func asFull(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		return fmt.Errorf("%w: %w", ErrFull, err)
	}
	return err
}
