package system

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
)

const (
	// ModprobePath is where the kernel looks for the program that loads a module it needs.
	ModprobePath = "/sbin/modprobe"
	// AgentPath is the agent's own executable.
	AgentPath = "/init"

	bootModulesDir = "/modules"
	modulesDir     = "/lib/modules"
	// modulesDiskFile holds the modules disk's device and file system.
	modulesDiskFile = "/modules-disk"
)

// loadBootModules loads the initrd's modules in name order, then frees the files' memory.
func loadBootModules() error {
	entries, err := os.ReadDir(bootModulesDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := loadModule(path.Join(bootModulesDir, entry.Name())); err != nil {
			return err
		}
	}
	return os.RemoveAll(bootModulesDir)
}

func loadModule(file string) error {
	module, err := os.Open(file)
	if err != nil {
		return err
	}
	defer module.Close()
	flags := 0
	if path.Ext(file) != ".ko" {
		flags = unix.MODULE_INIT_COMPRESSED_FILE
	}
	// ENODEV comes from a module for a processor feature that this machine lacks.
	err = unix.FinitModule(int(module.Fd()), "", flags)
	if err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("load %s: %w", file, err)
	}
	return nil
}

// OfferModules makes the agent the kernel's modprobe. Few pods need a module, so the disk is
// mounted only when the first is asked for.
func (d Disks) OfferModules(disk *guestv1.Disk) error {
	device, err := d.device(disk)
	if err != nil {
		return fmt.Errorf("the modules disk: %w", err)
	}
	if err := os.WriteFile(modulesDiskFile, []byte(device+" "+disk.Filesystem), 0o600); err != nil {
		return err
	}
	if err := os.MkdirAll(path.Dir(ModprobePath), 0o755); err != nil {
		return err
	}
	if err := os.Symlink(AgentPath, ModprobePath); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func mountModules() error {
	description, err := os.Open(modulesDiskFile)
	if err != nil {
		return err
	}
	defer description.Close()
	// The kernel runs several helpers at once.
	if err := unix.Flock(int(description.Fd()), unix.LOCK_EX); err != nil {
		return os.NewSyscallError("flock", err)
	}
	if _, err := os.Stat(modulesDir + "/modules.dep"); err == nil {
		return nil
	}
	var device, filesystem string
	if _, err := fmt.Fscan(description, &device, &filesystem); err != nil {
		return fmt.Errorf("read %s: %w", modulesDiskFile, err)
	}
	return mountDevice(device, modulesDir, filesystem, unix.MS_RDONLY, "")
}

// Modprobe loads the modules that a name or an alias stands for from the modules disk.
func Modprobe(name string) error {
	if err := mountModules(); err != nil {
		return err
	}
	files, err := resolveModule(os.DirFS(modulesDir), name)
	if err != nil {
		return err
	}
	for _, file := range files {
		if _, err := os.Stat("/sys/module/" + moduleName(file) + "/initstate"); err == nil {
			continue
		}
		if err := loadModule(path.Join(modulesDir, file)); err != nil {
			return err
		}
	}
	return nil
}

// resolveModule returns the files to load for a name or an alias, dependencies first.
func resolveModule(modules fs.FS, name string) ([]string, error) {
	dependencies, err := fs.ReadFile(modules, "modules.dep")
	if err != nil {
		return nil, err
	}
	files := moduleFiles(string(dependencies), underscored(name))
	if files != nil {
		return files, nil
	}
	aliases, err := fs.ReadFile(modules, "modules.alias")
	if err != nil {
		return nil, err
	}
	wanted := underscored(name)
	for line := range strings.Lines(string(aliases)) {
		pattern, module, _ := strings.Cut(strings.TrimPrefix(line, "alias "), " ")
		if pattern == "" || wanted == "" || pattern[0] != wanted[0] {
			continue
		}
		if matches, _ := path.Match(underscored(pattern), wanted); matches {
			files = append(files, moduleFiles(string(dependencies), underscored(strings.TrimSpace(module)))...)
		}
	}
	if files == nil {
		return nil, fmt.Errorf("no module is named %q", name)
	}
	return files, nil
}

func moduleFiles(dependencies, name string) []string {
	for line := range strings.Lines(dependencies) {
		if file, needs, ok := strings.Cut(line, ":"); ok && moduleName(file) == name {
			files := strings.Fields(needs)
			slices.Reverse(files)
			return append(files, file)
		}
	}
	return nil
}

func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return underscored(name)
}

func underscored(name string) string { return strings.ReplaceAll(name, "-", "_") }
