// Package programs finds the Kubernetes programs: on PATH, else from conda-forge through
// micromamba, else from their makers' release downloads.
package programs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"
)

// A Finder finds programs, and keeps those that it has to fetch.
type Finder struct {
	// CacheDir is vmpool's cache directory.
	CacheDir string
	Progress io.Writer
}

// Find returns each program's path, by name.
func (f Finder) Find(ctx context.Context, wanted ...Program) (map[string]string, error) {
	paths := map[string]string{}
	var missing []Program
	for _, program := range wanted {
		path, err := exec.LookPath(program.Name)
		if err == nil {
			if err = program.check(ctx, path); err == nil {
				paths[program.Name] = path
				continue
			}
		}
		paths[program.Name] = f.cached(program)
		if !f.has(program) {
			if path != "" {
				fmt.Fprintf(f.Progress, "Not using %s: %v\n", path, err)
			}
			missing = append(missing, program)
		}
	}
	if len(missing) > 0 {
		if err := f.fetch(ctx, missing); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

func (f Finder) dir() string { return filepath.Join(f.CacheDir, "kubernetes-"+KubernetesVersion) }

func (f Finder) cached(program Program) string { return filepath.Join(f.dir(), program.Name) }

func (f Finder) has(program Program) bool {
	_, err := os.Stat(f.cached(program))
	return err == nil
}

func (f Finder) fetch(ctx context.Context, missing []Program) error {
	if err := os.MkdirAll(f.dir(), 0o755); err != nil {
		return err
	}
	lock, err := os.Open(f.dir())
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return err
	}
	if missing = slices.DeleteFunc(missing, f.has); len(missing) == 0 {
		return nil
	}
	staging := filepath.Join(f.dir(), "staging")
	if err := os.RemoveAll(staging); err != nil {
		return err
	}
	defer os.RemoveAll(staging)
	get := f.download
	if _, err := exec.LookPath("micromamba"); err == nil {
		get = f.installFromConda
	}
	if err := get(ctx, staging, missing); err != nil {
		return err
	}
	for _, program := range missing {
		fetched := filepath.Join(staging, "bin", program.Name)
		if err := program.check(ctx, fetched); err != nil {
			return fmt.Errorf("the fetched %s is of no use: %w", program.Name, err)
		}
		if err := os.Rename(fetched, f.cached(program)); err != nil {
			return err
		}
	}
	return nil
}

func (f Finder) installFromConda(ctx context.Context, prefix string, programs []Program) error {
	var packages []string
	for _, program := range programs {
		packages = append(packages, program.condaPackage)
	}
	slices.Sort(packages)
	packages = slices.Compact(packages)
	fmt.Fprintf(f.Progress, "Installing %s from conda-forge\n", strings.Join(packages, ", "))
	args := []string{"create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"}
	if output, err := exec.CommandContext(ctx, "micromamba", append(args, packages...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("micromamba could not install %s: %w\n%s", strings.Join(packages, ", "), err, output)
	}
	return nil
}

var versionPattern = regexp.MustCompile(`\d+\.\d+\.\d+`)

// check says why the file at path won't do as the program.
func (p Program) check(ctx context.Context, path string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	command := func() *exec.Cmd {
		cmd := exec.CommandContext(ctx, path, p.versionArgs...)
		cmd.Env = append(os.Environ(), "KUBECONFIG="+os.DevNull)
		return cmd
	}
	// A wrapper may call a cluster to choose its version, so where we can, it gets no network.
	offline := command()
	offline.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	output, err := offline.Output()
	if errors.Is(err, unix.EPERM) {
		output, err = command().Output()
	}
	if err != nil {
		return fmt.Errorf("it does not tell its version: %w", err)
	}
	if strings.Contains(string(output), "dispatcher") {
		return errors.New("it is a wrapper that picks another version on each run")
	}
	found, err := version.ParseGeneric(string(versionPattern.Find(output)))
	switch {
	case err != nil:
		return fmt.Errorf("it gives its version as %q", strings.TrimSpace(string(output)))
	case found.LessThan(p.oldest):
		return fmt.Errorf("version %s is older than %s", found, p.oldest)
	case p.tooNew != nil && found.AtLeast(p.tooNew):
		return fmt.Errorf("version %s is not older than %s", found, p.tooNew)
	}
	return nil
}
