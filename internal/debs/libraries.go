package debs

import (
	"bytes"
	"debug/elf"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Library is a shared object that a program needs.
type Library struct {
	// Path is where the loader looks for it, such as /lib/x86_64-linux-gnu/libc.so.6.
	Path string
	// Source is where its content is on this machine. It may be a symbolic link.
	Source string
}

var multiarch = map[elf.Machine]string{elf.EM_X86_64: "x86_64-linux-gnu", elf.EM_AARCH64: "aarch64-linux-gnu"}

// Libraries returns the loader and every library that an ELF file needs, directly or not, sorted by
// path. It looks under each of roots, such as a result of Unpack, and then on this machine. Unlike
// ldd it runs nothing. A static program needs none.
func Libraries(binary string, roots ...string) ([]Library, error) {
	roots = append(slices.Clone(roots), "/")
	var found []Library
	seen := map[string]bool{}
	for queue := []string{binary}; len(queue) > 0; queue = queue[1:] {
		needs, err := readNeeds(queue[0])
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", queue[0], err)
		}
		for _, name := range needs.names {
			if seen[filepath.Base(name)] {
				continue
			}
			seen[filepath.Base(name)] = true
			library, ok := locate(name, needs.dirs, roots)
			if !ok {
				return nil, fmt.Errorf("%s needs %s, which is not under %s", queue[0], name, strings.Join(roots, " or "))
			}
			found = append(found, library)
			queue = append(queue, library.Source)
		}
	}
	slices.SortFunc(found, func(a, b Library) int { return strings.Compare(a.Path, b.Path) })
	return found, nil
}

type needs struct {
	names []string // The loader's absolute path, if any, then the libraries' names.
	dirs  []string
}

func readNeeds(path string) (needs, error) {
	file, err := elf.Open(path)
	if err != nil {
		return needs{}, err
	}
	defer file.Close()
	var n needs
	for _, segment := range file.Progs {
		if segment.Type == elf.PT_INTERP {
			loader, err := io.ReadAll(segment.Open())
			if err != nil {
				return needs{}, err
			}
			n.names = append(n.names, string(bytes.TrimRight(loader, "\x00")))
		}
	}
	libraries, err := file.ImportedLibraries()
	if err != nil {
		return needs{}, err
	}
	n.names = append(n.names, libraries...)
	runPaths, err := file.DynString(elf.DT_RUNPATH)
	if err != nil {
		return needs{}, err
	}
	n.dirs = slices.DeleteFunc(filepath.SplitList(strings.Join(runPaths, ":")), func(dir string) bool { return !filepath.IsAbs(dir) })
	arch := multiarch[file.Machine]
	n.dirs = append(n.dirs, "/lib/"+arch, "/usr/lib/"+arch, "/lib", "/usr/lib")
	return n, nil
}

func locate(name string, dirs, roots []string) (Library, bool) {
	for _, root := range roots {
		for _, dir := range dirs {
			path := filepath.Join(dir, filepath.Base(name))
			source := filepath.Join(root, path)
			if _, err := os.Stat(source); err != nil {
				continue
			}
			if filepath.IsAbs(name) {
				path = name
			}
			return Library{Path: path, Source: source}, true
		}
	}
	return Library{}, false
}
