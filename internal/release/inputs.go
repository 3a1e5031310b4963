// Package release turns the built programs into what operators install: OCI images, a tarball, a
// Debian package and the packaged chart. The same inputs always give the same bytes.
package release

import (
	"bytes"
	"debug/elf"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"regexp"
	"slices"

	"github.com/vmpool/vmpool/deploy"
	"github.com/vmpool/vmpool/internal/bundle"
)

// bundlePath is where hostd looks for its bundle, from the parent of its own directory.
const bundlePath = "lib/vmpool/bundle"

var semanticVersion = regexp.MustCompile(`^\d+\.\d+\.\d+(-[0-9A-Za-z.-]+)?$`)

// Inputs are what `make build` has made.
type Inputs struct {
	// Pool, Hostd and Plugin are the paths of the static programs.
	Pool, Hostd, Plugin string
	// Bundle is the directory that VMs run from.
	Bundle string
	// Licence is the path of the project's licence.
	Licence string
	Version string
}

func (in Inputs) checkVersion() error {
	if !semanticVersion.MatchString(in.Version) {
		return fmt.Errorf("version %q is not like 1.2.3 or 1.2.3-rc.1, which charts, packages and image tags all accept", in.Version)
	}
	return nil
}

// architecture returns a program's, as Go, OCI and Debian all spell it. The program must be
// static, since nothing that is shipped holds a C library for it.
func architecture(program string) (string, error) {
	binary, err := elf.Open(program)
	if err != nil {
		return "", fmt.Errorf("read the program %s (`make build` makes it): %w", program, err)
	}
	defer binary.Close()
	if slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return "", fmt.Errorf("%s is linked dynamically: build it with CGO_ENABLED=0", program)
	}
	name, known := map[elf.Machine]string{elf.EM_X86_64: "amd64", elf.EM_AARCH64: "arm64"}[binary.Machine]
	if !known {
		return "", fmt.Errorf("%s is for %s, which vmpool does not run on", program, binary.Machine)
	}
	return name, nil
}

func (in Inputs) bundleTree() (tree, error) {
	built, err := bundle.Open(in.Bundle)
	if err != nil {
		return nil, err
	}
	files := tree{bundle.ManifestFile: {source: built.Path(bundle.ManifestFile), mode: modeData}}
	for _, listed := range built.Files {
		if found, err := bundle.Describe(built.Dir, listed.Path); err != nil || found != listed {
			return nil, fmt.Errorf("%s does not match the bundle's manifest: build the bundle again", built.Path(listed.Path))
		}
		mode := fs.FileMode(modeData)
		if listed.Executable {
			mode = modeProgram
		}
		files[listed.Path] = file{source: built.Path(listed.Path), mode: mode}
	}
	return files.under(bundlePath), nil
}

// hostTree is all that a bare host needs, to be placed under the given prefix.
func (in Inputs) hostTree(prefix string) (tree, error) {
	files, err := in.bundleTree()
	if err != nil {
		return nil, err
	}
	unit := embedded("systemd/vmpool-hostd.service", modeData)
	unit.text = bytes.Replace(unit.text, []byte("=/usr/bin/"), []byte("="+path.Join(prefix, "bin")+"/"), 1)
	maps.Copy(files, tree{
		"bin/hostd":       {source: in.Hostd, mode: modeProgram},
		"bin/vmpool-join": embedded("systemd/vmpool-join", modeProgram),
		"lib/systemd/system/vmpool-hostd.service": unit,
		"share/doc/vmpool-hostd/hostd.yaml":       embedded("systemd/hostd.yaml", modeData),
		"share/doc/vmpool-hostd/copyright":        {source: in.Licence, mode: modeData},
	})
	return files, nil
}

func embedded(name string, mode fs.FileMode) file {
	text, err := deploy.Files.ReadFile(name)
	if err != nil {
		panic(err) // The names are constants of this package.
	}
	return file{text: text, mode: mode}
}
