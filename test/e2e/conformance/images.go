package conformance

import (
	"archive/tar"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/devcluster/images"
	"github.com/vmpool/vmpool/internal/image/imagetest"
)

// PushImages stores the images that the cases use in the registry at address.
func PushImages(t testing.TB, address string) {
	busybox, err := images.Busybox(t.Context())
	require.NoError(t, err)
	extend := func(configure func(*v1.Config), files ...images.File) v1.Image {
		image, err := images.Extend(busybox, configure, files...)
		require.NoError(t, err)
		return image
	}
	configured := extend(func(config *v1.Config) {
		config.Entrypoint = []string{"sh", "-c", `echo entrypoint: "$@"; id; echo $PWD $HOME $ORIGIN $OTHER`, "sh"}
		config.Cmd = []string{"image", "arguments"}
		config.Env = append(config.Env, "ORIGIN=image", "OTHER=kept")
		config.User, config.WorkingDir, config.StopSignal = "app", "/srv", "SIGUSR1"
		config.Volumes = map[string]struct{}{"/data": {}}
	},
		images.File{Path: "etc/passwd", Content: []byte("root:x:0:0::/root:/bin/sh\napp:x:1234:2345::/home/app:/bin/sh\n")},
		images.File{Path: "etc/group", Content: []byte("root:x:0:\napp:x:2345:\nstaff:x:3456:other,app\n")},
		images.File{Path: "data/seed", Content: []byte("seeded\n"), Mode: 0o666},
	)
	for reference, image := range map[string]remote.Taggable{
		"configured:1":  configured,
		"version:1":     extend(nil, images.File{Path: "version", Content: []byte("1\n")}),
		"version:2":     extend(nil, images.File{Path: "version", Content: []byte("2\n")}),
		"private:1":     extend(nil, images.File{Path: "version", Content: []byte("private\n")}),
		"layers:latest": layeredIndex(t, busybox),
		"server:1": extend(func(config *v1.Config) { config.Cmd = []string{"/server"} },
			images.File{Path: "server", Content: buildServer(t)}),
	} {
		target, err := name.ParseReference(address+"/conformance/"+reference, name.Insecure)
		require.NoError(t, err)
		require.NoError(t, remote.Push(target, image, remote.WithContext(t.Context())))
	}
}

func buildServer(t testing.TB) []byte {
	path := filepath.Join(t.TempDir(), "server")
	build := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s", "-o", path, "github.com/vmpool/vmpool/test/e2e/conformance/server")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
	program, err := os.ReadFile(path)
	require.NoError(t, err)
	return program
}

func layeredIndex(t testing.TB, busybox v1.Image) v1.ImageIndex {
	base, err := io.ReadAll(mutate.Extract(busybox))
	require.NoError(t, err)
	file, dir := imagetest.File, imagetest.Dir
	lower := imagetest.Tar(t,
		dir("layers"), file("layers/hidden", ""), file("layers/replaced/old", ""), file("layers/opaque/old", ""),
		file("layers/original", "text"), imagetest.Link("layers/linked", "layers/original"),
		file("layers/setuid", "text").Owned(70_000, 8, 0o4750),
		imagetest.Entry{Header: tar.Header{Typeflag: tar.TypeFifo, Name: "layers/pipe", Mode: 0o600}},
	)
	upper := imagetest.Tar(t,
		dir("layers"), file("layers/.wh.hidden", ""), imagetest.Symlink("layers/replaced", "original"),
		dir("layers/opaque"), file("layers/opaque/.wh..wh..opq", ""), file("layers/opaque/new", "text"),
	)
	forPlatform := func(architecture string, image v1.Image) mutate.IndexAddendum {
		return mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: architecture}}}
	}
	return mutate.AppendManifests(empty.Index,
		forPlatform("s390x", imagetest.Image(t, v1.Config{}, lower)),
		forPlatform(runtime.GOARCH, imagetest.Image(t, v1.Config{}, base, imagetest.Zstd(t, lower), upper)),
	)
}
