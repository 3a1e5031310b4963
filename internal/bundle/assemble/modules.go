package assemble

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/erofs/go-erofs"
)

// bootModules are what the guest needs before it can read the modules disk, and what every
// fork needs to reset its sockets.
var bootModules = []string{"virtio_mmio", "virtio_console", "virtio_blk", "virtio_net", "overlay", "erofs", "inet_diag", "tcp_diag", "udp_diag"}

// diskModules are the beginnings of the paths, under kernel/, of what a pod may load on demand:
// enough for container engines, firewalls, VPNs and FUSE.
var diskModules = []string{
	"arch/x86/crypto/", "crypto/", "lib/",
	"drivers/block/loop.", "drivers/block/nbd.",
	"drivers/net/dummy.", "drivers/net/geneve.", "drivers/net/ifb.", "drivers/net/ipvlan/", "drivers/net/macvlan.",
	"drivers/net/tun.", "drivers/net/veth.", "drivers/net/vxlan", "drivers/net/wireguard/",
	"fs/binfmt_misc.", "fs/fat/", "fs/fuse/", "fs/isofs/", "fs/nls/nls_ascii.", "fs/nls/nls_cp437.", "fs/nls/nls_utf8.", "fs/squashfs/",
	"net/8021q/", "net/bridge/", "net/ipv4/", "net/ipv6/", "net/key/", "net/netfilter/", "net/netlink/", "net/packet/",
	"net/sched/", "net/sctp/", "net/tls/", "net/unix/", "net/xfrm/",
}

// moduleSet is a kernel's modules. It does depmod's job, which a build machine may lack.
type moduleSet struct {
	dir     fs.FS
	paths   map[string]string // By name.
	builtIn map[string]bool
	parsed  map[string]*module
}

type module struct {
	name string
	// path has no suffix of a compression.
	path             string
	content          []byte
	depends, aliases []string
}

func readModules(dir fs.FS) (*moduleSet, error) {
	set := &moduleSet{dir: dir, paths: map[string]string{}, builtIn: map[string]bool{}, parsed: map[string]*module{}}
	builtIn, err := fs.ReadFile(dir, "modules.builtin")
	if err != nil {
		return nil, err
	}
	for file := range strings.FieldsSeq(string(builtIn)) {
		set.builtIn[moduleName(file)] = true
	}
	return set, fs.WalkDir(dir, "kernel", func(file string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && strings.Contains(entry.Name(), ".ko") {
			set.paths[moduleName(file)] = file
		}
		return err
	})
}

func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

func (s *moduleSet) parse(name string) (*module, error) {
	if m, ok := s.parsed[name]; ok {
		return m, nil
	}
	file, ok := s.paths[name]
	if !ok {
		return nil, fmt.Errorf("%s is neither a module nor built in: %w", name, fs.ErrNotExist)
	}
	m := &module{name: name, path: file[:strings.LastIndex(file, ".ko")] + ".ko"}
	stored, err := fs.ReadFile(s.dir, file)
	if err != nil {
		return nil, err
	}
	if m.content, err = decompress(stored); err != nil {
		return nil, fmt.Errorf("unpack %s: %w", file, err)
	}
	info, err := moduleInfo(m.content)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", file, err)
	}
	for field := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "alias":
			m.aliases = append(m.aliases, value)
		case key == "depends" && value != "":
			m.depends = strings.Split(strings.ReplaceAll(value, "-", "_"), ",")
		}
	}
	s.parsed[name] = m
	return m, nil
}

func moduleInfo(content []byte) ([]byte, error) {
	object, err := elf.NewFile(bytes.NewReader(content))
	if err != nil {
		return nil, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return nil, errors.New("it has no .modinfo section")
	}
	return section.Data()
}

// loadOrder returns the named modules and all they need, each after its dependencies.
func (s *moduleSet) loadOrder(names ...string) ([]*module, error) {
	var order []*module
	seen := maps.Clone(s.builtIn)
	var visit func(names []string) error
	visit = func(names []string) error {
		for _, name := range names {
			if seen[name] {
				continue
			}
			seen[name] = true
			m, err := s.parse(name)
			if err != nil {
				return err
			}
			if err := visit(m.depends); err != nil {
				return err
			}
			order = append(order, m)
		}
		return nil
	}
	err := visit(names)
	return order, err
}

// bootArchive returns the part of the initrd that has the modules, named in load order.
func (s *moduleSet) bootArchive() ([]byte, error) {
	order, err := s.loadOrder(bootModules...)
	if err != nil {
		return nil, err
	}
	var archive cpio
	archive.add("modules", cpioDirectory|0o755, nil)
	for i, m := range order {
		archive.add(fmt.Sprintf("modules/%02d-%s.ko", i, m.name), cpioFile|0o644, m.content)
	}
	return archive.finish(), nil
}

// diskFiles returns the content of the modules disk by path.
func (s *moduleSet) diskFiles() (map[string][]byte, error) {
	files := map[string][]byte{}
	chosen := map[string]*module{}
	for name, file := range s.paths {
		if !slices.ContainsFunc(diskModules, func(prefix string) bool { return strings.HasPrefix(file, "kernel/"+prefix) }) {
			continue
		}
		order, err := s.loadOrder(name)
		if errors.Is(err, fs.ErrNotExist) {
			continue // Ubuntu keeps what a few modules need in a package of extras.
		}
		if err != nil {
			return nil, err
		}
		for _, m := range order {
			chosen[m.name] = m
		}
	}
	var dependencies, aliases bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(chosen)) {
		m := chosen[name]
		files[m.path] = m.content
		order, err := s.loadOrder(m.depends...)
		if err != nil {
			return nil, err
		}
		// A line of modules.dep is loaded from right to left.
		dependencies.WriteString(m.path + ":")
		for _, needed := range slices.Backward(order) {
			dependencies.WriteString(" " + needed.path)
		}
		dependencies.WriteString("\n")
		for _, alias := range m.aliases {
			fmt.Fprintf(&aliases, "alias %s %s\n", alias, name)
		}
	}
	files["modules.dep"], files["modules.alias"] = dependencies.Bytes(), aliases.Bytes()
	var err error
	files["modules.builtin"], err = fs.ReadFile(s.dir, "modules.builtin")
	return files, err
}

func (s *moduleSet) writeDisk(target string) error {
	files, err := s.diskFiles()
	if err != nil {
		return err
	}
	disk, err := os.Create(target)
	if err != nil {
		return err
	}
	defer disk.Close()
	writer := erofs.Create(disk, erofs.WithBuildTime(0, 0))
	for _, name := range slices.Sorted(maps.Keys(files)) {
		file, err := writer.Create("/" + name)
		if err != nil {
			return fmt.Errorf("write %s: %w", target, err)
		}
		_, err = file.Write(files[name])
		if err := errors.Join(err, file.Close()); err != nil {
			return fmt.Errorf("write %s: %w", target, err)
		}
	}
	if err := addStandIn(writer); err != nil {
		return fmt.Errorf("write %s: %w", target, err)
	}
	return writer.Close()
}
