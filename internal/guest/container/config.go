package container

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/security"
	"github.com/vmpool/vmpool/internal/guest/system"
)

const (
	defaultPath     = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	maxAccountsFile = 4 << 20
)

// config is what all processes of a container have in common.
type config struct {
	env []string
	// image and home are what env is made from, with the pod's description.
	image           *guestv1.ImageConfig
	home            string
	dir             string
	user            *podv1.User
	capabilities    security.Capabilities
	noNewPrivileges bool
	seccomp         []unix.SockFilter
}

func newConfig(spec Spec, imageRoot string) (*config, error) {
	context, image := spec.Container.Security, spec.Image.Config
	var accounts security.Accounts
	var err error
	if accounts.Passwd, err = readFromImage(imageRoot, "/etc/passwd"); err != nil {
		return nil, err
	}
	if accounts.Group, err = readFromImage(imageRoot, "/etc/group"); err != nil {
		return nil, err
	}
	user, home, err := security.ResolveUser(context, spec.Pod.FsGroup, image.GetUser(), accounts)
	if err != nil {
		return nil, err
	}
	c := &config{
		env:             environment(spec.Container, image, spec.Pod.GetNetwork().GetHostname(), home),
		image:           image,
		home:            home,
		dir:             path.Join("/", cmp.Or(spec.Container.WorkingDir, image.GetWorkingDir())),
		user:            user,
		noNewPrivileges: context.GetNoNewPrivileges(),
	}
	c.capabilities, _ = security.CapabilitiesOf(context)
	if context.GetDefaultSeccomp() && !context.GetPrivileged() {
		c.seccomp, err = security.DefaultSeccomp(c.capabilities)
	}
	return c, err
}

// readFromImage returns nothing for a file that the image lacks.
func readFromImage(root, name string) ([]byte, error) {
	file, err := system.OpenAt(root, name, unix.O_RDONLY|unix.O_NONBLOCK, unix.RESOLVE_IN_ROOT)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxAccountsFile {
		return nil, fmt.Errorf("the image's %s is not a regular file of at most %d bytes", name, maxAccountsFile)
	}
	return io.ReadAll(file)
}

// commandLine merges as Kubernetes does: a command also discards the image's arguments.
func commandLine(container *podv1.Container, image *guestv1.ImageConfig) ([]string, error) {
	command, args := container.Command, container.Args
	if len(command) == 0 {
		if len(args) == 0 {
			args = image.GetCommand()
		}
		// An entrypoint of one empty string is how a Dockerfile clears an inherited one.
		if command = image.GetEntrypoint(); slices.Equal(command, []string{""}) {
			command = nil
		}
	}
	if len(command)+len(args) == 0 {
		return nil, errors.New("no command specified")
	}
	return slices.Concat(command, args), nil
}

func environment(container *podv1.Container, image *guestv1.ImageConfig, hostname, home string) []string {
	var env []string
	positions := map[string]int{}
	set := func(name, value string) {
		if i, ok := positions[name]; ok {
			env[i] = name + "=" + value
		} else {
			positions[name], env = len(env), append(env, name+"="+value)
		}
	}
	set("PATH", defaultPath)
	set("HOSTNAME", hostname)
	if container.Tty {
		set("TERM", "xterm")
	}
	for _, entry := range image.GetEnv() {
		if name, value, ok := strings.Cut(entry, "="); ok {
			set(name, value)
		}
	}
	for _, variable := range container.Env {
		set(variable.Name, string(variable.Value))
	}
	if value, _ := lookupEnv(env, "HOME"); value == "" {
		set("HOME", home)
	}
	return env
}

func lookupEnv(env []string, name string) (string, bool) {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value, true
		}
	}
	return "", false
}

// The table of names is built at its first use, which is then the template's and not each clone's.
var _ = unix.SignalNum("SIGTERM")

// parseSignal takes "SIGTERM", "term", "15" or "SIGRTMIN+3".
func parseSignal(text string) (unix.Signal, error) {
	const realTimeMin, realTimeMax = 34, 64
	name := strings.TrimPrefix(strings.ToUpper(text), "SIG")
	if alias, ok := map[string]string{"CLD": "CHLD", "IOT": "ABRT", "POLL": "IO"}[name]; ok {
		name = alias
	}
	if signal := unix.SignalNum("SIG" + name); signal != 0 {
		return signal, nil
	}
	base := 0
	if offset, ok := strings.CutPrefix(name, "RTMIN"); ok {
		base, name = realTimeMin, cmp.Or(offset, "0")
	} else if offset, ok := strings.CutPrefix(name, "RTMAX"); ok {
		base, name = realTimeMax, cmp.Or(offset, "0")
	}
	offset, err := strconv.Atoi(name)
	if number := base + offset; err == nil && number > 0 && number <= realTimeMax {
		return unix.Signal(number), nil
	}
	return 0, fmt.Errorf("%q is not a stop signal", text)
}
