//go:build integration

package guest_test

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
	"github.com/vmpool/vmpool/internal/network"
)

func (p *pod) freeze() *guestv1.Frozen {
	p.Helper()
	frozen, err := p.link.Freeze(p.ctx)
	require.NoError(p, err)
	return frozen
}

// thawing describes the pod as it is to go on.
func (p *pod) thawing(now time.Time) *guestv1.Thaw {
	return &guestv1.Thaw{Sync: p.desired(), Prepare: &guestv1.Prepare{
		Now: timestamppb.New(now), RandomSeed: []byte(rand.Text() + rand.Text()), Hostname: p.spec.Network.Hostname,
		Address: p.spec.Network.Address, Gateway: network.Gateway, GatewayMac: network.GatewayMAC, Mtu: 1400,
	}}
}

// frozenLog returns a container's output up to the end that Frozen names.
func (p *pod) frozenLog(frozen *guestv1.Frozen, name string) string {
	p.Helper()
	var text strings.Builder
	for _, end := range frozen.Logs {
		if end.Container != name {
			continue
		}
		err := p.link.ReadLog(p.ctx, &guestv1.ReadLog{Container: name, Run: end.Run}, func(chunk *guestv1.LogChunk) error {
			text.WriteString(logText(chunk.Lines))
			if reached := chunk.Offset + uint64(len(chunk.Lines)); reached >= end.Offset {
				assert.Equal(p, end.Offset, reached, "the log has grown")
				return errEnough
			}
			return nil
		})
		require.ErrorIs(p, err, errEnough)
	}
	return text.String()
}

func filesVolume(name string, pathsAndContents ...string) *podv1.Volume {
	files := &podv1.Files{}
	for i := 0; i < len(pathsAndContents); i += 2 {
		files.Files = append(files.Files, &podv1.File{Path: pathsAndContents[i], Content: []byte(pathsAndContents[i+1] + "\n"), Mode: 0o644})
	}
	return &podv1.Volume{Name: name, Source: &podv1.Volume_Files{Files: files}}
}

func (p *pod) say(stream *guestlink.Stream, text string) {
	p.Helper()
	require.NoError(p, stream.Send(&podv1.StreamInput{Kind: &podv1.StreamInput_Stdin{Stdin: []byte(text)}}))
}

func (p *pod) hear(stream *guestlink.Stream) string {
	p.Helper()
	output, err := stream.Recv()
	require.NoError(p, err)
	return string(output.GetStdout())
}

func TestFreezeAndThaw(t *testing.T) {
	p := newPod(t, always,
		shell("main", `while read token </secret/token; do echo $token; [ $token = old ] || break; done; `+idle,
			&podv1.Container{Mounts: []*podv1.Mount{{Volume: "secret", Path: "/secret"}, {Volume: "secret", Path: "/pinned", SubPath: "token"}}}),
		shell("prompt", `printf 'no newline'; touch /printed; `+idle, &podv1.Container{Tty: true}),
	)
	_, err := p.link.Freeze(p.ctx)
	require.ErrorContains(t, err, "runs no pod")
	p.spec.Volumes = []*podv1.Volume{filesVolume("secret", "token", "old")}
	p.sync()
	p.awaitRunning("prompt")
	p.logUntil("main", 0, "old")
	p.sh("prompt", `until [ -e /printed ]; do sleep 0.1; done`)
	echo := p.open(execTarget("main", true, false, "cat"))
	p.say(echo, "before")
	assert.Equal(t, "before", p.hear(echo))

	frozen := p.freeze()
	before, err := p.link.ReadUsage(p.ctx)
	require.NoError(t, err)
	p.say(echo, "meanwhile")
	held := p.open(execTarget("main", false, false, "sh", "-c", `cat /secret/token /pinned /sys/class/net/eth0/mtu; date +%Y`))
	assert.Equal(t, "no newline", p.frozenLog(frozen, "prompt"))
	assert.True(t, strings.HasSuffix(p.frozenLog(frozen, "main"), "old\n"))
	hello, err := p.link.Hello(p.ctx)
	require.NoError(t, err)
	assert.True(t, hello.Frozen)
	assert.ErrorContains(t, p.link.Sync(p.ctx, p.desired()), "frozen")
	assert.ErrorContains(t, p.link.Thaw(p.ctx, &guestv1.Thaw{}), "takes the time and a random seed")
	assert.Len(t, p.freeze().Logs, 2)
	after, err := p.link.ReadUsage(p.ctx)
	require.NoError(t, err)
	assert.Equal(t, before.Total.CpuNanoseconds, after.Total.CpuNanoseconds)

	later := time.Date(time.Now().Year()+1, time.June, 1, 0, 0, 0, 0, time.UTC)
	p.spec.Volumes = []*podv1.Volume{filesVolume("secret", "token", "new")}
	require.NoError(t, p.link.Thaw(p.ctx, p.thawing(later)))
	require.NoError(t, p.link.Thaw(p.ctx, p.thawing(time.Now())), "is ignored")
	assert.Equal(t, "meanwhile", p.hear(echo))
	assert.Equal(t, lines("new", "old", "1400", fmt.Sprint(later.Year())), p.collect(held).stdout)
	rest := p.readLog(&guestv1.ReadLog{Container: "main", Offset: frozen.Logs[0].Offset}, "new")
	assert.Contains(t, []string{"new\n", "old\nnew\n"}, rest, "at most one read of the token was under way")

	p.spec.Deadline = timestamppb.New(later.Add(24 * time.Hour))
	p.sync()
	p.freeze()
	require.NoError(t, p.link.Thaw(p.ctx, p.thawing(later.Add(72*time.Hour))))
	assert.Equal(t, "DeadlineExceeded", p.awaitEnd().Reason)
	_, err = p.link.Freeze(p.ctx)
	assert.ErrorContains(t, err, "runs no pod")
}

func TestPodThatCannotBeFrozenRunsOn(t *testing.T) {
	p := newPod(t, never, shell("main", idle, privileged, withWork))
	p.spec.Volumes = []*podv1.Volume{workVolume}
	p.sync()
	p.awaitRunning("main")
	p.sh("main", `fsfreeze --freeze /work; touch /work/stuck >&- 2>&- & until grep -q '^State:.D' /proc/$!/status; do sleep 0.1; done`)
	_, err := p.link.Freeze(p.ctx)
	require.ErrorContains(t, err, "stuck in the kernel, and has not stopped within 10s (cgroup main-1)")
	p.sync()
	p.sh("main", `fsfreeze --unfreeze /work`)
	p.freeze()
}
