package debs

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// withoutHooks keeps an update of private lists from refreshing the machine's catalogues.
const withoutHooks = "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"

// Suite returns one suite of the machine's mirror, such as bookworm-backports, whether or not the
// machine's sources name it. Its lists are in the cache, and are fetched anew after the machine's are.
func Suite(ctx context.Context, suite string) (Source, error) {
	line, err := SourceLine(ctx, suite)
	if err != nil {
		return Source{}, err
	}
	dir, err := Cached(ctx, fmt.Sprintf("apt/%s-%x", suite, listsIdentity(line)), func(dir string) error {
		for name, content := range map[string]string{"sources.list": line, "apt.conf": withoutHooks, "status": ""} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
				return err
			}
		}
		if err := os.MkdirAll(filepath.Join(dir, "lists", "partial"), 0o755); err != nil {
			return err
		}
		_, err := sourceIn(dir).run(ctx, dir, "apt-get", "update", "--option=APT::Update::Error-Mode=any")
		return err
	})
	if err != nil {
		return Source{}, fmt.Errorf("fetch the package lists of %s: %w", suite, err)
	}
	return sourceIn(dir), nil
}

// SourceLine returns the line of a sources.list for one suite of the machine's mirror.
func SourceLine(ctx context.Context, suite string) (string, error) {
	if !packageName.MatchString(suite) {
		return "", fmt.Errorf("%q is not the name of a suite", suite)
	}
	targets, err := Source{}.ask(ctx, "apt-get", "indextargets", "--format", "$(RELEASE) $(ORIGIN) $(REPO_URI)", "Created-By: Packages")
	if err != nil {
		return "", err
	}
	return sourceLine(targets, Codename(), suite)
}

// sourceIn has apt read nothing of the machine's sources, pins or installed packages.
func sourceIn(dir string) Source {
	options := []string{"--config-file=" + filepath.Join(dir, "apt.conf")}
	for _, option := range []string{
		"Dir::Etc::SourceList=" + filepath.Join(dir, "sources.list"), "Dir::Etc::SourceParts=-", "Dir::Etc::Preferences=-", "Dir::Etc::PreferencesParts=-",
		"Dir::State::Lists=" + filepath.Join(dir, "lists"), "Dir::State::Status=" + filepath.Join(dir, "status"),
		"Dir::Cache::PkgCache=", "Dir::Cache::SrcPkgCache=", "Acquire::Languages=none", "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false",
	} {
		options = append(options, "--option="+option)
	}
	return Source{options}
}

// sourceLine names a suite on the mirror that the machine's own release comes from.
func sourceLine(targets, codename, suite string) (string, error) {
	for target := range strings.Lines(targets) {
		if fields := strings.Fields(target); len(fields) == 3 && fields[0] == codename && (fields[1] == "Debian" || fields[1] == "Ubuntu") {
			return fmt.Sprintf("deb [arch=amd64 signed-by=/usr/share/keyrings/%s-archive-keyring.gpg] %s %s main\n", strings.ToLower(fields[1]), fields[2], suite), nil
		}
	}
	return "", fmt.Errorf("apt's lists have no mirror of Debian or Ubuntu %q (are they current? run apt-get update)", codename)
}

// Codename returns the machine's release, such as "bookworm", or nothing.
func Codename() string {
	release, _ := os.ReadFile("/etc/os-release")
	for line := range strings.Lines(string(release)) {
		if name, ok := strings.CutPrefix(line, "VERSION_CODENAME="); ok {
			return strings.Trim(name, "\"\n")
		}
	}
	return ""
}

// UnpackWithLibraries is Unpack for those of the packages, and of the libraries that they need, that
// the source has. A suite of backports leaves most libraries to the machine.
func (s Source) UnpackWithLibraries(ctx context.Context, packages ...string) (string, error) {
	if err := checkNames(packages); err != nil {
		return "", err
	}
	listing, err := s.ask(ctx, "apt-cache", append([]string{"depends", "--important", "--recurse"}, packages...)...)
	if err != nil {
		return "", err
	}
	return s.Unpack(ctx, withLibraries(listing, packages)...)
}

func withLibraries(listing string, packages []string) (found []string) {
	// A package's name begins a line, and what it depends on is indented below.
	sections, name := map[string]string{}, ""
	for line := range strings.Lines(listing) {
		if !strings.HasPrefix(line, " ") {
			name = strings.TrimSpace(line)
		}
		sections[name] += line
	}
	for queue := slices.Clone(packages); len(queue) > 0; queue = queue[1:] {
		if section := sections[queue[0]]; section != "" && !slices.Contains(found, queue[0]) {
			found = append(found, queue[0])
			queue = append(queue, slices.DeleteFunc(parseDependencies(section), func(name string) bool {
				return !strings.HasPrefix(name, "lib") && !strings.HasPrefix(name, "zlib")
			})...)
		}
	}
	return found
}
