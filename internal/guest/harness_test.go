//go:build integration

package guest_test

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/debs"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/image/imagetest"
	"github.com/vmpool/vmpool/internal/qemu"
	"github.com/vmpool/vmpool/internal/qemu/qemutest"
)

const (
	patience = 15 * time.Minute
	// idle keeps a container running, and ends at once on SIGTERM.
	idle = `trap 'exit 0' TERM; sleep 9999 & wait`

	always    = podv1.RestartPolicy_RESTART_POLICY_ALWAYS
	onFailure = podv1.RestartPolicy_RESTART_POLICY_ON_FAILURE
	never     = podv1.RestartPolicy_RESTART_POLICY_NEVER
)

// addBusybox puts Debian's static busybox and its applets in root's /bin.
func addBusybox(t *testing.T, root string) {
	unpacked, err := debs.Unpack(t.Context(), "busybox-static")
	require.NoError(t, err)
	binary := filepath.Join(unpacked, "bin/busybox")
	if _, err := os.Stat(binary); err != nil {
		binary = filepath.Join(unpacked, "usr/bin/busybox")
	}
	copyFile(t, binary, root+"/bin/busybox")
	applets, err := exec.Command(binary, "--list").Output()
	require.NoError(t, err)
	for _, applet := range strings.Fields(string(applets)) {
		if applet != "busybox" {
			require.NoError(t, os.Symlink("busybox", root+"/bin/"+applet))
		}
	}
}

func copyFile(t *testing.T, source, target string) {
	content, err := os.ReadFile(source)
	require.NoError(t, err)
	writeFile(t, target, string(content))
}

func writeFile(t *testing.T, path, content string) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o755))
}

func busyboxDisk(t *testing.T) string {
	root := t.TempDir()
	addBusybox(t, root)
	writeFile(t, root+"/etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n")
	writeFile(t, root+"/etc/group", "root:x:0:\napp:x:1001:\nstaff:x:50:app\n")
	writeFile(t, root+"/data/seed", "from the image\n")
	writeFile(t, root+"/bin/garbage", "not a program")
	require.NoError(t, os.Mkdir(root+"/var", 0o755))
	require.NoError(t, os.Symlink("/run", root+"/var/run"))
	require.NoError(t, os.Mkdir(root+"/tmp", 0o755))
	require.NoError(t, os.Chmod(root+"/tmp", os.ModePerm|os.ModeSticky))
	return imagetest.Disk(t, root)
}

// pod is a VM with the test in hostd's place.
type pod struct {
	*testing.T
	ctx     context.Context
	vm      *qemu.VM
	link    *guestlink.Client
	disk    *guestv1.Disk
	spec    *podv1.Pod
	configs map[string]*guestv1.ImageConfig // by container

	mu      sync.Mutex
	status  *podv1.Status
	events  []*podv1.Event
	changed chan struct{}
}

func newPod(t *testing.T, policy podv1.RestartPolicy, containers ...*podv1.Container) *pod {
	t.Parallel()
	return bootPod(t, qemu.Spec{}, busyboxDisk(t), policy, containers...)
}

func bootPod(t *testing.T, machine qemu.Spec, image string, policy podv1.RestartPolicy, containers ...*podv1.Container) *pod {
	p := &pod{T: t, vm: qemutest.Start(t, machine), configs: map[string]*guestv1.ImageConfig{}, changed: make(chan struct{}, 1)}
	var cancel context.CancelFunc
	p.ctx, cancel = context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	p.spec = &podv1.Pod{
		Uid: "u1", Namespace: "ns", Name: "test", RestartPolicy: policy, Containers: containers, GracePeriod: seconds(200),
		Network: &podv1.Network{
			Address: qemutest.Address, Hostname: "box", HostsFile: "127.0.0.1\tlocalhost\n",
			Resolver: &podv1.Resolver{Nameservers: []string{"127.0.0.53"}, Searches: []string{"a.example"}, Options: []string{"ndots:5"}},
		},
	}
	_, err := p.vm.Connect(p.ctx) // a cold boot on a busy machine outlasts Prepare's deadline
	require.NoError(t, err)
	p.disk, err = p.vm.AttachDisk(p.ctx, image, imagetest.Filesystem)
	require.NoError(t, err)
	p.connect()
	return p
}

// connect starts a new session, as a hostd does that has just started.
func (p *pod) connect() {
	p.watch(qemutest.Prepare(p.T, p.vm, "box"))
}

func (p *pod) watch(link *guestlink.Client) {
	p.link = link
	go func() {
		_ = link.Watch(p.ctx, func(update *guestv1.Update) error {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.status, p.events = update.Status, append(p.events, update.Events...)
			select {
			case p.changed <- struct{}{}:
			default:
			}
			return nil
		})
	}()
}

func (p *pod) desired() *guestv1.Sync {
	desired := &guestv1.Sync{Pod: p.spec, Images: map[string]*guestv1.ContainerImage{}}
	for _, c := range p.spec.Containers {
		desired.Images[c.Name] = &guestv1.ContainerImage{Reference: c.Image.Reference, Outcome: &guestv1.ContainerImage_Disk{
			Disk: &guestv1.ImageDisk{Disk: p.disk, Name: c.Image.Reference, Id: "sha256:1", Config: p.configs[c.Name]},
		}}
	}
	return desired
}

func (p *pod) sync() {
	p.Helper()
	require.NoError(p, p.link.Sync(p.ctx, p.desired()))
}

func (p *pod) await(what string, reached func(*podv1.Status) bool) *podv1.Status {
	p.Helper()
	for {
		p.mu.Lock()
		status, events := p.status, p.events
		p.mu.Unlock()
		if status != nil && reached(status) {
			return status
		}
		if isOver(status) || p.ctx.Err() != nil {
			p.Fatalf("never saw %s\nstatus: %v\nevents: %v", what, status, events)
		}
		select {
		case <-p.changed:
		case <-p.ctx.Done():
		case <-p.vm.Done():
			p.Fatalf("the VM died before %s", what)
		}
	}
}

func isOver(status *podv1.Status) bool {
	return status.GetPhase() == podv1.Phase_PHASE_SUCCEEDED || status.GetPhase() == podv1.Phase_PHASE_FAILED
}

func (p *pod) awaitEnd() *podv1.Status {
	p.Helper()
	return p.await("the pod's end", isOver)
}

func (p *pod) awaitContainer(name, what string, reached func(*podv1.ContainerStatus) bool) *podv1.ContainerStatus {
	p.Helper()
	return statusOf(p.await(name+" "+what, func(status *podv1.Status) bool { return reached(statusOf(status, name)) }), name)
}

func (p *pod) awaitRunning(name string) {
	p.Helper()
	p.awaitContainer(name, "running", func(c *podv1.ContainerStatus) bool { return c.GetRunning() != nil })
}

func (p *pod) awaitExit(name string) *podv1.Terminated {
	p.Helper()
	return p.awaitContainer(name, "terminated", func(c *podv1.ContainerStatus) bool { return c.GetTerminated() != nil }).GetTerminated()
}

func (p *pod) awaitWaiting(name, reason string) *podv1.ContainerStatus {
	p.Helper()
	return p.awaitContainer(name, reason, func(c *podv1.ContainerStatus) bool { return c.GetWaiting().GetReason() == reason })
}

func (p *pod) awaitEvent(reason, message string) {
	p.Helper()
	p.await("the event "+message, func(*podv1.Status) bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return slices.ContainsFunc(p.events, func(e *podv1.Event) bool { return e.Reason == reason && strings.Contains(e.Message, message) })
	})
}

func statusOf(status *podv1.Status, name string) *podv1.ContainerStatus {
	for _, c := range status.GetContainers() {
		if c.Name == name {
			return c
		}
	}
	return nil
}

var errEnough = errors.New("enough")

// logUntil returns a run's output once it holds marker, or has ended if marker is empty.
func (p *pod) logUntil(name string, run uint32, marker string) string {
	p.Helper()
	return p.readLog(&guestv1.ReadLog{Container: name, Run: run}, marker)
}

func (p *pod) readLog(request *guestv1.ReadLog, marker string) string {
	p.Helper()
	var text strings.Builder
	err := p.link.ReadLog(p.ctx, request, func(chunk *guestv1.LogChunk) error {
		if text.WriteString(logText(chunk.Lines)); marker != "" && strings.Contains(text.String(), marker) {
			return errEnough
		}
		return nil
	})
	if marker != "" {
		require.ErrorIs(p, err, errEnough, text.String())
	} else {
		require.NoError(p, err, text.String())
	}
	return text.String()
}

func (p *pod) log(name string) string {
	p.Helper()
	return p.logUntil(name, 0, "")
}

func logText(lines []byte) string {
	var text strings.Builder
	for line := range strings.Lines(string(lines)) {
		fields := strings.SplitN(line, " ", 4)
		if fields[2] == "P" {
			fields[3] = strings.TrimSuffix(fields[3], "\n")
		}
		text.WriteString(fields[3])
	}
	return text.String()
}

type result struct {
	stdout, stderr string
	code           int32
}

func (p *pod) open(target *podv1.StreamTarget) *guestlink.Stream {
	p.Helper()
	stream, err := p.link.Stream(p.ctx, target)
	require.NoError(p, err)
	p.Cleanup(func() { stream.Close() })
	return stream
}

func collect(stream *guestlink.Stream) (result, error) {
	var stdout, stderr strings.Builder
	var code int32
	for {
		output, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return result{stdout.String(), stderr.String(), code}, nil
		}
		if err != nil {
			return result{stdout: stdout.String()}, err
		}
		stdout.Write(output.GetStdout())
		stderr.Write(output.GetStderr())
		code = output.GetExitCode()
	}
}

func (p *pod) collect(stream *guestlink.Stream) result {
	p.Helper()
	got, err := collect(stream)
	require.NoError(p, err, got.stdout)
	return got
}

func execTarget(container string, stdin, tty bool, command ...string) *podv1.StreamTarget {
	return &podv1.StreamTarget{Kind: &podv1.StreamTarget_Exec_{Exec: &podv1.StreamTarget_Exec{
		Container: container, Command: command, Stdin: stdin, Tty: tty,
	}}}
}

// sh runs a script that must succeed in a container, and returns its output.
func (p *pod) sh(container, script string) string {
	p.Helper()
	got := p.collect(p.open(execTarget(container, false, false, "sh", "-ec", script)))
	require.Zero(p, got.code, "%s\n%s%s", script, got.stdout, got.stderr)
	return got.stdout
}

// shell describes a regular container. Its other fields come from more.
func shell(name, script string, more ...*podv1.Container) *podv1.Container {
	container := &podv1.Container{
		Name: name, Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR, Image: &podv1.Image{Reference: "busybox:1"},
		TerminationMessagePath: "/dev/termination-log",
	}
	if script != "" {
		container.Command = []string{"sh", "-c", "exec 2>&1\n" + script}
	}
	for _, fields := range more {
		proto.Merge(container, fields)
	}
	return container
}

var (
	asInit      = &podv1.Container{Kind: podv1.ContainerKind_CONTAINER_KIND_INIT}
	asSidecar   = &podv1.Container{Kind: podv1.ContainerKind_CONTAINER_KIND_SIDECAR}
	asEphemeral = &podv1.Container{Kind: podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL}
	privileged  = &podv1.Container{Security: &podv1.Security{Privileged: true}}
	// withWork mounts workVolume on /work.
	withWork   = &podv1.Container{Mounts: []*podv1.Mount{{Volume: "work", Path: "/work"}}}
	workVolume = emptyDir("work", &podv1.EmptyDir{})
)

func emptyDir(name string, dir *podv1.EmptyDir) *podv1.Volume {
	return &podv1.Volume{Name: name, Source: &podv1.Volume_EmptyDir{EmptyDir: dir}}
}

func command(script string) *podv1.Action {
	return &podv1.Action{Kind: &podv1.Action_Exec_{Exec: &podv1.Action_Exec{Command: []string{"sh", "-c", script}}}}
}

func seconds(n int) *durationpb.Duration { return durationpb.New(time.Duration(n) * time.Second) }

func lines(each ...string) string { return strings.Join(each, "\n") + "\n" }
