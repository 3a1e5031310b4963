// Package debs unpacks Debian and Ubuntu packages into a cache. Installing them instead would need
// root, start services and touch the boot loader.
package debs

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

const aptLists = "/var/lib/apt/lists"

var packageName = regexp.MustCompile(`^[a-z0-9][a-z0-9+.-]+$`)

// A Source is a set of package lists. The zero value is the machine's.
type Source struct{ options []string }

// Unpack is that of the machine's lists.
func Unpack(ctx context.Context, packages ...string) (string, error) {
	return Source{}.Unpack(ctx, packages...)
}

// Unpack returns a directory with the files of the named packages, in the versions that apt would
// install, without their dependencies. Its name changes when a version does. Callers must not
// change its content.
func (s Source) Unpack(ctx context.Context, packages ...string) (string, error) {
	if err := checkNames(packages); err != nil {
		return "", err
	}
	packages = slices.Compact(slices.Sorted(slices.Values(packages)))
	listing, err := s.ask(ctx, "apt-get", append([]string{"download", "--print-uris"}, packages...)...)
	if err != nil {
		return "", err
	}
	identity := sha256.New()
	for line := range strings.Lines(listing) {
		// What follows the mirror's address is the file's name, size and checksum.
		if _, file, ok := strings.Cut(line, "' "); ok {
			identity.Write([]byte(file))
		}
	}
	name := fmt.Sprintf("debs/%s-%x", packages[0], identity.Sum(nil)[:8])
	return Cached(ctx, name, func(root string) error { return s.download(ctx, root, packages) })
}

func (s Source) download(ctx context.Context, root string, packages []string) error {
	downloads, err := os.MkdirTemp(root, "downloads")
	if err != nil {
		return err
	}
	if _, err := s.run(ctx, downloads, "apt-get", append([]string{"download"}, packages...)...); err != nil {
		return err
	}
	archives, err := os.ReadDir(downloads)
	if err != nil {
		return err
	}
	for _, archive := range archives {
		if _, err := run(ctx, "", "dpkg-deb", "-x", filepath.Join(downloads, archive.Name()), root); err != nil {
			return err
		}
	}
	return os.RemoveAll(downloads)
}

// Dependencies returns the packages that a package directly depends on. Of alternatives, it
// returns the first.
func (s Source) Dependencies(ctx context.Context, name string) ([]string, error) {
	if err := checkNames([]string{name}); err != nil {
		return nil, err
	}
	listing, err := s.ask(ctx, "apt-cache", "depends", "--important", name)
	if err != nil {
		return nil, err
	}
	return parseDependencies(listing), nil
}

func parseDependencies(listing string) []string {
	var names []string
	alternative := false
	for line := range strings.Lines(listing) {
		relation, name, ok := strings.Cut(strings.TrimSpace(line), ": ")
		if !ok || !strings.HasSuffix(relation, "Depends") {
			continue
		}
		if !alternative && packageName.MatchString(name) {
			names = append(names, name)
		}
		alternative = strings.HasPrefix(relation, "|")
	}
	return names
}

func checkNames(packages []string) error {
	if len(packages) == 0 {
		return errors.New("no package named")
	}
	for _, name := range packages {
		if !packageName.MatchString(name) {
			return fmt.Errorf("%q is not a Debian package name", name)
		}
	}
	return nil
}

// listsIdentity is a digest of some words and of the machine's lists.
func listsIdentity(words ...string) []byte {
	identity := sha256.New()
	fmt.Fprintln(identity, words)
	lists, _ := os.ReadDir(aptLists) // Without lists, apt itself gives the better error.
	for _, list := range lists {
		if info, err := list.Info(); err == nil && strings.Contains(list.Name(), "_Packages") {
			fmt.Fprintln(identity, list.Name(), info.Size(), info.ModTime().UnixNano())
		}
	}
	return identity.Sum(nil)[:8]
}

// ask remembers the answer to a query until apt's lists change, since each takes a second or two.
func (s Source) ask(ctx context.Context, program string, args ...string) (string, error) {
	identity := listsIdentity(slices.Concat([]string{program}, s.options, args)...)
	dir, err := Cached(ctx, fmt.Sprintf("apt/%x", identity), func(dir string) error {
		answer, err := s.run(ctx, dir, program, args...)
		if err != nil {
			return fmt.Errorf("%w (are the package lists current? run apt-get update)", err)
		}
		return os.WriteFile(filepath.Join(dir, "answer"), answer, 0o644)
	})
	if err != nil {
		return "", err
	}
	answer, err := os.ReadFile(filepath.Join(dir, "answer"))
	return string(answer), err
}

func (s Source) run(ctx context.Context, dir, program string, args ...string) ([]byte, error) {
	return run(ctx, dir, program, slices.Concat(s.options, args)...)
}

func run(ctx context.Context, dir, program string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	out, err := cmd.Output()
	if errors.Is(err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%s is missing: this step needs Debian or Ubuntu", program)
	}
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}
