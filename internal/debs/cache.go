package debs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/vmpool/vmpool/internal/atomicfile"
)

// CacheDir returns the directory of downloads and built fixtures, creating it if need be.
func CacheDir() (string, error) {
	dir := os.Getenv("VMPOOL_CACHE_DIR")
	if dir == "" {
		user, err := os.UserCacheDir()
		if err != nil {
			return "", fmt.Errorf("find a cache directory (set VMPOOL_CACHE_DIR): %w", err)
		}
		dir = filepath.Join(user, "vmpool")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	return dir, os.MkdirAll(dir, 0o755)
}

// Cached returns the directory at name, a relative path in the cache. If there is none, fill makes
// its content in an empty directory first. However many processes ask, one fills, and none sees a
// half-filled directory. Callers must not change the result.
func Cached(ctx context.Context, name string, fill func(dir string) error) (string, error) {
	if !filepath.IsLocal(name) {
		return "", fmt.Errorf("cache entry %q is not a path inside the cache", name)
	}
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, name)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	held, err := lock(ctx, dir+".lock")
	if err != nil {
		return "", err
	}
	defer held.Close()
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}

	partial := dir + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o755)); err != nil {
		return "", err
	}
	defer os.RemoveAll(partial)
	if err := fill(partial); err != nil {
		return "", err
	}
	// One call flushes a tree of thousands of files far sooner than a call for each.
	if err := unix.Syncfs(int(held.Fd())); err != nil {
		return "", fmt.Errorf("flush %s: %w", partial, err)
	}
	return dir, atomicfile.Rename(partial, dir)
}

// lock polls, because a blocking flock cannot be cancelled.
func lock(ctx context.Context, path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o644)
	if err != nil {
		return nil, err
	}
	for {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return file, nil
		}
		if errors.Is(err, unix.EWOULDBLOCK) {
			select {
			case <-time.After(100 * time.Millisecond):
				continue
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		file.Close()
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
}
