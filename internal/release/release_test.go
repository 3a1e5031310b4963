package release

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/bundle"
)

// program returns an ELF file with one segment of the given type.
func program(t *testing.T, segment elf.ProgType) []byte {
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64), Version: 1, Phoff: 64, Ehsize: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	var content bytes.Buffer
	require.NoError(t, errors.Join(binary.Write(&content, binary.LittleEndian, header), binary.Write(&content, binary.LittleEndian, elf.Prog64{Type: uint32(segment)})))
	return content.Bytes()
}

func testInputs(t *testing.T) Inputs {
	dir := t.TempDir()
	static := file{text: program(t, elf.PT_LOAD), mode: modeProgram}
	require.NoError(t, tree{
		"pool": static, "hostd": static, "plugin": static, "bundle/" + bundle.QEMU: static,
		"bundle/" + bundle.Kernel: {text: []byte("kernel"), mode: 0o400},
		"LICENSE":                 {text: []byte("licence"), mode: modeData},
	}.writeDir(dir))
	in := Inputs{Pool: dir + "/pool", Hostd: dir + "/hostd", Plugin: dir + "/plugin", Bundle: dir + "/bundle", Licence: dir + "/LICENSE", Version: "1.2.3-rc.1"}
	var manifest bundle.Manifest
	for _, name := range []string{bundle.QEMU, bundle.Kernel} {
		described, err := bundle.Describe(in.Bundle, name)
		require.NoError(t, err)
		manifest.Files = append(manifest.Files, described)
	}
	require.NoError(t, bundle.WriteManifest(in.Bundle, manifest))
	return in
}

func run(t *testing.T, dir string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(content)
}

func requireWholeBundle(t *testing.T, prefix string) {
	t.Helper()
	installed, err := bundle.Open(filepath.Join(prefix, bundlePath))
	require.NoError(t, err)
	require.True(t, installed.Whole())
}

func TestImagesArePushedToARegistryWithAPrivateCA(t *testing.T) {
	server := httptest.NewUnstartedServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	target := Registry{Prefix: server.Listener.Addr().String() + "/vmpool/", Tag: "1", CAFile: filepath.Join(t.TempDir(), "ca.crt")}
	require.NoError(t, os.WriteFile(target.CAFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), modeData))

	images, err := testInputs(t).images([]byte("roots"))
	require.NoError(t, err)
	users, modes := map[string]string{}, map[string]int64{}
	for _, image := range images {
		pushed, err := target.Push(t.Context(), image)
		require.NoError(t, err)
		reference, err := name.NewDigest(pushed)
		require.NoError(t, err)
		pulled, err := remote.Image(reference, remote.WithTransport(server.Client().Transport))
		require.NoError(t, err)
		require.NoError(t, validate.Image(pulled))
		config, err := pulled.ConfigFile()
		require.NoError(t, err)
		users[config.Config.Entrypoint[0]] = config.Config.User
		for archive := tar.NewReader(mutate.Extract(pulled)); ; {
			header, err := archive.Next()
			if errors.Is(err, io.EOF) {
				break
			}
			require.NoError(t, err)
			modes[image.Name+":"+header.Name] = header.Mode
		}
	}
	assert.Equal(t, map[string]string{"/usr/bin/pool": "65532:65532", "/usr/bin/hostd": "0:0"}, users)
	assert.Subset(t, modes, map[string]int64{
		"pool:usr/bin/pool":                          modeProgram,
		"hostd:usr/bin/hostd":                        modeProgram,
		"hostd:usr/lib/vmpool/bundle/" + bundle.QEMU: modeProgram,
		"hostd:usr/lib/vmpool/bundle/vmlinux":        modeData,
		"hostd:etc/ssl/certs/ca-certificates.crt":    modeData,
	})
	assert.NotContains(t, modes, "pool:usr/lib/vmpool/bundle/vmlinux")
	assert.Contains(t, modes, "gateway:usr/bin/hostd")
	assert.NotContains(t, modes, "gateway:usr/lib/vmpool/bundle/vmlinux")
}

func TestRegistryMustBeNamedInFull(t *testing.T) {
	for _, prefix := range []string{"", "vmpool", "https://registry.test", "registry.test/Upper"} {
		_, err := Registry{Prefix: prefix, Tag: "1"}.Reference("pool")
		assert.ErrorContains(t, err, "registry.example.com/vmpool", prefix)
	}
}

func TestDistIsReproducibleAndUnpacks(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	for _, dir := range []string{first, second} {
		_, err := testInputs(t).Dist(dir)
		require.NoError(t, err)
	}
	assert.Equal(t, read(t, first, "SHA256SUMS"), read(t, second, "SHA256SUMS"))
	assert.Equal(t, 3, strings.Count(run(t, first, "sha256sum", "--check", "SHA256SUMS"), ": OK"))

	run(t, first, "tar", "-xf", "vmpool-hostd-1.2.3-rc.1-linux-amd64.tar.gz", "--strip-components=1")
	requireWholeBundle(t, first)
	assert.Contains(t, read(t, first, "lib/systemd/system/vmpool-hostd.service"), "\nExecStart=/usr/local/bin/hostd --contained\n")

	run(t, first, "tar", "-xf", "vmpool-1.2.3-rc.1.tgz")
	assert.Contains(t, read(t, first, "vmpool/Chart.yaml"), "\nversion: 1.2.3-rc.1\nappVersion: 1.2.3-rc.1\n")
	assert.FileExists(t, filepath.Join(first, "vmpool/templates/_helpers.tpl"))
}

func TestDpkgInstallsUpgradesAndPurges(t *testing.T) {
	dir, root := t.TempDir(), t.TempDir()
	require.NoError(t, tree{"var/lib/dpkg/status": {mode: modeData}, "var/lib/vmpool/key": {mode: modeData}}.writeDir(root))
	dpkg := func(arguments ...string) string {
		return run(t, dir, append([]string{"dpkg", "--root=" + root, "--log=dpkg.log", "--force-not-root", "--force-script-chrootless", "--force-architecture"}, arguments...)...)
	}
	install := func(version string) string {
		in := testInputs(t)
		in.Version = version
		require.NoError(t, writeFile(filepath.Join(dir, "hostd.deb"), modeData, in.WriteDeb))
		return dpkg("--install", "hostd.deb")
	}

	install("1.2.3-rc.1")
	requireWholeBundle(t, filepath.Join(root, "usr"))
	assert.Contains(t, read(t, root, "usr/lib/systemd/system/vmpool-hostd.service"), "\nKillMode=process\n")
	assert.Contains(t, read(t, root, "etc/vmpool/hostd.yaml"), "\nallow-emulation: false\n")

	require.NoError(t, os.WriteFile(filepath.Join(root, "etc/vmpool/hostd.yaml"), []byte("cpu: 2\n"), modeData))
	assert.NotContains(t, install("1.2.3"), "downgrading")
	assert.Equal(t, "cpu: 2\n", read(t, root, "etc/vmpool/hostd.yaml"))

	dpkg("--purge", "vmpool-hostd:amd64")
	assert.NoDirExists(t, filepath.Join(root, "usr/lib/vmpool"))
	assert.FileExists(t, filepath.Join(root, "var/lib/vmpool/key"))
}

func TestInstallReplacesAnEarlierBundle(t *testing.T) {
	dest := t.TempDir()
	prefix := filepath.Join(dest, "opt/vmpool")
	require.NoError(t, tree{bundlePath + "/lib/old.so": {mode: modeData}, "bin/other": {mode: modeProgram}}.writeDir(prefix))
	require.NoError(t, testInputs(t).Install(dest, "/opt/vmpool/"))

	requireWholeBundle(t, prefix)
	assert.NoFileExists(t, filepath.Join(prefix, bundlePath, "lib/old.so"))
	assert.FileExists(t, filepath.Join(prefix, "bin/other"))
	for _, program := range []string{"pool", "kubectl-vmpool", "kubectl_complete-vmpool"} {
		assert.FileExists(t, filepath.Join(prefix, "bin", program))
	}
	assert.Contains(t, read(t, prefix, "lib/systemd/system/vmpool-hostd.service"), "\nExecStart=/opt/vmpool/bin/hostd ")
}

func TestBadInputsWriteNothing(t *testing.T) {
	for want, spoil := range map[string]func(*Inputs) error{
		"is not like 1.2.3":     func(in *Inputs) error { in.Version = "v1"; return nil },
		"`make build` makes it": func(in *Inputs) error { return os.Remove(in.Hostd) },
		"CGO_ENABLED=0":         func(in *Inputs) error { return os.WriteFile(in.Hostd, program(t, elf.PT_INTERP), modeProgram) },
		"does not match":        func(in *Inputs) error { return os.WriteFile(filepath.Join(in.Bundle, bundle.QEMU), nil, modeProgram) },
	} {
		in, out := testInputs(t), filepath.Join(t.TempDir(), "dist")
		require.NoError(t, spoil(&in))
		_, err := in.Dist(out)
		assert.ErrorContains(t, err, want)
		assert.NoDirExists(t, out)
	}
	assert.ErrorContains(t, testInputs(t).Install(t.TempDir(), "relative"), "absolute path")
}
