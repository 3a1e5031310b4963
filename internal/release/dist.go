package release

import (
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/vmpool/vmpool/deploy"
)

// tarballPrefix is where the tarball's unit expects it to be unpacked.
const tarballPrefix = "/usr/local"

// Dist writes the tarball, the Debian package, the chart and their checksums into dir, and
// returns their paths.
func (in Inputs) Dist(dir string) ([]string, error) {
	if err := in.checkVersion(); err != nil {
		return nil, err
	}
	arch, err := architecture(in.Hostd)
	if err != nil {
		return nil, err
	}
	host, err := in.hostTree(tarballPrefix)
	if err != nil {
		return nil, err
	}
	chart, err := in.chartTree()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, modeProgram); err != nil {
		return nil, err
	}
	stem := fmt.Sprintf("vmpool-hostd-%s-linux-%s", in.Version, arch)
	var written []string
	var sums strings.Builder
	for _, artifact := range []struct {
		name  string
		write func(io.Writer) error
	}{
		{stem + ".tar.gz", host.under(stem).writeTarGz},
		{fmt.Sprintf("vmpool-hostd_%s_%s.deb", in.Version, arch), in.WriteDeb},
		{"vmpool-" + in.Version + ".tgz", chart.writeTarGz},
		{"SHA256SUMS", func(out io.Writer) error { _, err := io.WriteString(out, sums.String()); return err }},
	} {
		target, sum := filepath.Join(dir, artifact.name), sha256.New()
		if err := writeFile(target, modeData, func(out io.Writer) error { return artifact.write(io.MultiWriter(out, sum)) }); err != nil {
			return nil, err
		}
		fmt.Fprintf(&sums, "%x  %s\n", sum.Sum(nil), artifact.name)
		written = append(written, target)
	}
	return written, nil
}

var chartVersions = regexp.MustCompile(`(?m)^(version|appVersion): .*$`)

func (in Inputs) chartTree() (tree, error) {
	files := tree{}
	err := fs.WalkDir(deploy.Files, "helm", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[strings.TrimPrefix(name, "helm/")] = embedded(name, modeData)
		}
		return err
	})
	metadata := files["vmpool/Chart.yaml"]
	metadata.text = chartVersions.ReplaceAll(metadata.text, []byte("$1: "+in.Version))
	files["vmpool/Chart.yaml"] = metadata
	return files, err
}

var plainPath = regexp.MustCompile(`^/[\w./+-]*$`)

// Install copies the programs, the bundle and the unit to destDir+prefix, to be run from prefix.
func (in Inputs) Install(destDir, prefix string) error {
	// The prefix goes into the unit's command line, where spaces, quotes, % and $ have meanings.
	if !plainPath.MatchString(prefix) {
		return fmt.Errorf("prefix %q must be an absolute path of letters, digits and . _ + - only", prefix)
	}
	for _, program := range []string{in.Pool, in.Hostd, in.Plugin} {
		if _, err := architecture(program); err != nil {
			return err
		}
	}
	files, err := in.hostTree(prefix)
	if err != nil {
		return err
	}
	files["bin/pool"] = file{source: in.Pool, mode: modeProgram}
	files["bin/kubectl-vmpool"] = file{source: in.Plugin, mode: modeProgram}
	files["bin/kubectl_complete-vmpool"] = embedded("kubectl/kubectl_complete-vmpool", modeProgram)
	root := filepath.Join(destDir, prefix)
	if err := files.writeDir(root); err != nil {
		return err
	}
	// Nothing else would ever remove the files of an earlier bundle.
	return fs.WalkDir(os.DirFS(root), bundlePath, func(name string, entry fs.DirEntry, err error) error {
		if _, current := files[name]; err != nil || current || entry.IsDir() {
			return err
		}
		return os.Remove(filepath.Join(root, name))
	})
}
