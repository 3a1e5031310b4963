package config

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"math/big"
	"net"
	"net/netip"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// value is a flag whose parser says how to fix what it turns down.
type value[T any] struct {
	target *T
	kind   string
	parse  func(string) (T, error)
	text   string
}

func (v *value[T]) Type() string   { return v.kind }
func (v *value[T]) String() string { return v.text }

func (v *value[T]) Set(text string) error {
	parsed, err := v.parse(strings.TrimSpace(text))
	if err == nil {
		*v.target, v.text = parsed, text
	}
	return err
}

// list is a flag that may be repeated, and takes values separated by commas. The first use
// replaces the default.
type list[T any] struct {
	target *[]T
	kind   string
	parse  func(string) (T, error)
	used   bool
}

func (l *list[T]) Type() string { return l.kind + listSuffix }

const listSuffix = ",..."

func (l *list[T]) String() string {
	var items []string
	for _, item := range *l.target {
		items = append(items, fmt.Sprint(item))
	}
	return strings.Join(items, ",")
}

func (l *list[T]) Set(text string) error {
	if !l.used {
		*l.target, l.used = nil, true
	}
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		parsed, err := l.parse(item)
		if err != nil {
			return err
		}
		*l.target = append(*l.target, parsed)
	}
	return nil
}

var (
	quantityPattern = regexp.MustCompile(`^([0-9]+(?:\.[0-9]+)?)(\s*)([A-Za-z]*)$`)
	multipliers     = map[string]int64{
		"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15,
		"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40, "Pi": 1 << 50,
	}
)

func scale(number string, multiplier int64) (int64, error) {
	exact, _ := new(big.Rat).SetString(number)
	exact.Mul(exact, big.NewRat(multiplier, 1))
	whole := new(big.Int).Quo(exact.Num(), exact.Denom())
	if !whole.IsInt64() || whole.Int64() > math.MaxInt64/maxOvercommit {
		return 0, errors.New("that is too large")
	}
	if whole.Sign() == 0 && exact.Sign() != 0 {
		return 0, errors.New("that is too small")
	}
	return whole.Int64(), nil
}

// parseQuantity reads a number with one of Kubernetes' suffixes.
func parseQuantity(text string) (int64, error) {
	parts := quantityPattern.FindStringSubmatch(text)
	if parts == nil {
		return 0, errors.New("write a number and a unit, such as 512Mi or 1.5Gi")
	}
	number, space, unit := parts[1], parts[2], parts[3]
	if multiplier, known := multipliers[unit]; known && space == "" {
		return scale(number, multiplier)
	}
	binary := strings.ToUpper(unit[:1]) + "i"
	if multipliers[binary] == 0 {
		return 0, errors.New("the units are Ki, Mi, Gi and Ti, or k, M, G and T")
	}
	decimal := strings.Replace(binary[:1], "K", "k", 1)
	return 0, fmt.Errorf("write %s%s (powers of 1024) or %s%s (powers of 1000)", number, binary, number, decimal)
}

// sizeOf parses a size of at least least, or zero if that may stand for "unset".
func sizeOf(least string, zeroAllowed bool) func(string) (int64, error) {
	return func(text string) (int64, error) {
		size, err := parseQuantity(text)
		if floor, _ := parseQuantity(least); err == nil && size < floor && (size != 0 || !zeroAllowed) {
			return 0, fmt.Errorf("write at least %s, with its unit", least)
		}
		return size, err
	}
}

// parseCPU returns thousandths of a core.
func parseCPU(text string) (int64, error) {
	parts := quantityPattern.FindStringSubmatch(text)
	switch {
	case parts != nil && parts[3] == "":
		return scale(parts[1], 1000)
	case parts != nil && parts[2] == "" && parts[3] == "m":
		return scale(parts[1], 1)
	default:
		return 0, errors.New("write cores, such as 4 or 1.5, or thousandths of a core, such as 500m")
	}
}

const maxOvercommit = 100

func parseRatio(text string) (float64, error) {
	if ratio, err := strconv.ParseFloat(text, 64); err == nil && ratio >= 0.01 && ratio <= maxOvercommit {
		return ratio, nil
	}
	return 0, fmt.Errorf("write a factor from 0.01 to %d, such as 1.5", maxOvercommit)
}

func between[T int | int64 | uint16](least, most T) func(string) (T, error) {
	return func(text string) (T, error) {
		if number, err := strconv.ParseInt(text, 10, 64); err == nil && number >= int64(least) && number <= int64(most) {
			return T(number), nil
		}
		return 0, fmt.Errorf("write a whole number from %d to %d", least, most)
	}
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on", "1":
		return true, nil
	case "false", "no", "off", "0":
		return false, nil
	default:
		return false, errors.New("write true or false")
	}
}

func parseDuration(text string) (time.Duration, error) {
	if duration, err := time.ParseDuration(text); err == nil && duration > 0 {
		return duration, nil
	}
	return 0, errors.New("write a time with its unit, such as 90s or 2m")
}

func parseLevel(text string) (level slog.Level, err error) {
	if level.UnmarshalText([]byte(text)) != nil {
		return 0, errors.New("write debug, info, warn or error")
	}
	return level, nil
}

func parseText(text string) (string, error) { return text, nil }

func parsePath(text string) (string, error) {
	switch {
	case text == "":
		return "", nil
	case strings.HasPrefix(text, "~"):
		return "", errors.New("write the whole path, since ~ is not expanded")
	default:
		return filepath.Abs(text)
	}
}

var namePattern = regexp.MustCompile(`^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$`)

func parseName(text string) (string, error) {
	if text != "" && (len(text) > 253 || !namePattern.MatchString(text)) {
		return "", errors.New("write a DNS name: lower-case letters, digits, hyphens and dots")
	}
	return text, nil
}

func parseAddress(text string) (netip.Addr, error) {
	if address, err := netip.ParseAddr(text); text == "" || err == nil && address.Is4() && !address.IsUnspecified() && !address.IsMulticast() {
		return address, nil
	}
	return netip.Addr{}, errors.New("write one of this machine's IPv4 addresses, such as 192.0.2.10")
}

func parsePrefix(text string) (netip.Prefix, error) {
	if prefix, err := netip.ParsePrefix(text); err == nil && prefix.Addr().Is4() {
		return prefix.Masked(), nil
	}
	return netip.Prefix{}, errors.New("write IPv4 ranges, such as 192.0.2.0/24")
}

func parseHostPort(text string) (string, error) {
	host, port, err := net.SplitHostPort(text)
	if err == nil {
		_, err = between[uint16](1, math.MaxUint16)(port)
	}
	if err != nil || host == "" || strings.ContainsAny(host, " /") {
		return "", errors.New("write host:port, such as 192.0.2.1:7444, with commas between several")
	}
	return text, nil
}

var (
	labelKeyPattern   = regexp.MustCompile(`^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$`)
	labelValuePattern = regexp.MustCompile(`^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$`)
)

// labels is a flag of key=value pairs.
type labels map[string]string

const labelsType = "key=value" + listSuffix

func (l labels) Type() string { return labelsType }

func (l labels) String() string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(l)) {
		pairs = append(pairs, key+"="+l[key])
	}
	return strings.Join(pairs, ",")
}

func (l labels) Set(text string) error {
	for pair := range strings.SplitSeq(text, ",") {
		key, value, paired := strings.Cut(pair, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		if key == "" && !paired {
			continue
		}
		if !paired || !labelKeyPattern.MatchString(key) || !labelValuePattern.MatchString(value) {
			return errors.New("write Kubernetes labels as key=value, of letters, digits, hyphens, underscores and dots, such as zone=a")
		}
		if earlier, repeated := l[key]; repeated && earlier != value {
			return fmt.Errorf("the label %s has two values; keep one", key)
		}
		l[key] = value
	}
	return nil
}
