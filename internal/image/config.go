package image

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/vmpool/vmpool/snapshot"
)

// Defaults for the zero fields of Config.
const (
	DefaultMaxImageBytes = 64 << 30
	DefaultStallTimeout  = time.Minute
	DefaultMinAge        = 2 * time.Minute
	DefaultHighPercent   = 85
	DefaultLowPercent    = 80
)

// Config configures a Store.
type Config struct {
	// Dir belongs to the store.
	Dir string
	// Snapshots is where disks are exported to and imported from. Without it there are only registries.
	Snapshots *snapshot.Store
	// Mirrors have the form REGISTRY=URL, and are tried in order before the registry itself.
	Mirrors []string
	// CAFiles hold PEM certificates that are trusted besides the machine's.
	CAFiles []string
	// InsecureRegistries may use plain HTTP or a certificate that can't be verified.
	InsecureRegistries []string
	// DiskURLHosts are those that a disk's URL may name. Empty means any.
	DiskURLHosts []string
	// BlockedRanges are those that no disk is downloaded from.
	BlockedRanges []netip.Prefix
	// StallTimeout ends a pull whose registry sends nothing for this long.
	StallTimeout time.Duration
	// MaxImageBytes bounds the inflated layers of one image.
	MaxImageBytes int64

	// CacheBytes is the size above which unused images are removed. Zero sets no such size.
	CacheBytes int64
	// When the file system is HighPercent full, unused images go until it is LowPercent full.
	HighPercent, LowPercent int
	// MinAge keeps an image for this long after its last use, unless a pull has run out of space.
	MinAge time.Duration

	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

func (c Config) withDefaults() (Config, error) {
	c.StallTimeout = cmp.Or(c.StallTimeout, DefaultStallTimeout)
	c.MaxImageBytes = cmp.Or(c.MaxImageBytes, DefaultMaxImageBytes)
	c.MinAge = cmp.Or(c.MinAge, DefaultMinAge)
	c.HighPercent = cmp.Or(c.HighPercent, DefaultHighPercent)
	c.LowPercent = cmp.Or(c.LowPercent, min(DefaultLowPercent, c.HighPercent))
	c.Logger = cmp.Or(c.Logger, slog.Default())
	switch {
	case c.Dir == "":
		return c, errors.New("the image store needs a directory")
	case c.StallTimeout < 0 || c.MinAge < 0:
		return c, fmt.Errorf("the image stall timeout (%s) and minimum age (%s) must not be negative", c.StallTimeout, c.MinAge)
	case c.MaxImageBytes < 0 || c.CacheBytes < 0:
		return c, fmt.Errorf("the maximum image size (%d) and image cache size (%d) must not be negative", c.MaxImageBytes, c.CacheBytes)
	case c.LowPercent < 0 || c.LowPercent > c.HighPercent || c.HighPercent > 100:
		return c, fmt.Errorf("image collection thresholds are low %d%% and high %d%%: want 0 < low <= high <= 100", c.LowPercent, c.HighPercent)
	}
	return c, nil
}
