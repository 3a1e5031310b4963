package share

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

const (
	app          = "docker.io/library/app:1"
	always       = podv1.PullPolicy_PULL_POLICY_ALWAYS
	ifNotPresent = podv1.PullPolicy_PULL_POLICY_IF_NOT_PRESENT
	never        = podv1.PullPolicy_PULL_POLICY_NEVER
)

type pool map[string]ledger.Host

func (p pool) Host(name string) ledger.Host { return p[name] }
func (p pool) Hosts() []ledger.Host         { return slices.Collect(maps.Values(p)) }

// add puts a host into the pool, described by words.
func (p pool) add(name, traits string) {
	info := &hostv1.HostInfo{Architecture: "amd64", Bundle: "current", Platform: &snapshotv1.Platform{Accelerator: "kvm"}}
	host := ledger.Host{Name: name, Link: ledger.Known, Info: info}
	for trait := range strings.FieldsSeq(traits) {
		map[string]func(){
			"image":    func() { info.CachedImages = []string{app} },
			"template": func() { info.Templates = []*snapshotv1.TemplateShape{{Vcpus: 1, MemoryBytes: 256}} },
			"larger":   func() { info.Templates = []*snapshotv1.TemplateShape{{Vcpus: 1, MemoryBytes: 512}} },
			"arm":      func() { info.Architecture = "arm64" },
			"emulated": func() { info.Platform.Accelerator = "emulation" },
			"upgraded": func() { info.Bundle = "next" },
			"silent":   func() { host.Link = ledger.Unreachable },
		}[trait]()
	}
	p[name] = host
}

func chooser(hosts pool, now *time.Time) *Chooser {
	return New(Config{
		Hosts:   hosts,
		Address: func(host ledger.Host) string { return host.Name + ":1" },
		Grant: func(grantee string, _ *snapshotv1.Subject) (*snapshotv1.Grant, error) {
			return &snapshotv1.Grant{Claims: []byte(grantee)}, nil
		},
		Now:    func() time.Time { return *now },
		Logger: slog.New(slog.DiscardHandler),
	})
}

func pod(policy podv1.PullPolicy, images ...string) *podv1.Pod {
	pod := &podv1.Pod{Machine: &podv1.Machine{Vcpus: 1, MemoryBytes: 256}}
	for _, image := range images {
		pod.Containers = append(pod.Containers, &podv1.Container{Image: &podv1.Image{Reference: image, PullPolicy: policy}})
	}
	return pod
}

func summary(sources []*snapshotv1.Source) string {
	var words []string
	for _, source := range sources {
		words = append(words, map[bool]string{true: "image:", false: "template:"}[source.GetSubject().GetImage() != ""])
		for _, peer := range source.GetPeers() {
			words = append(words, peer.GetHost())
		}
	}
	return strings.Join(words, " ")
}

func TestAHostIsSentToPeersThatHaveWhatItLacks(t *testing.T) {
	for name, test := range map[string]struct {
		asker, peer string
		pod         *podv1.Pod
		want        string
	}{
		"both":                 {"", "image template", pod(ifNotPresent, "app:1"), "template: b image: b"},
		"nothing lacks":        {"image template", "image template", pod(ifNotPresent, "app:1"), ""},
		"an image used twice":  {"template", "image", pod(ifNotPresent, "app:1", app), "image: b"},
		"policy Never":         {"template", "image", pod(never, "app:1"), ""},
		"policy Always":        {"template", "image", pod(always, "app:1"), "image: b"},
		"an invalid reference": {"template", "image", pod(ifNotPresent, "APP"), ""},
		"another size":         {"", "larger", pod(ifNotPresent), ""},
		"another architecture": {"", "image template arm", pod(ifNotPresent, "app:1"), ""},
		"another accelerator":  {"", "image template emulated", pod(ifNotPresent, "app:1"), "image: b"},
		"another bundle":       {"", "image template upgraded", pod(ifNotPresent, "app:1"), "image: b"},
		"an unreachable peer":  {"", "image template silent", pod(ifNotPresent, "app:1"), ""},
	} {
		hosts := pool{}
		hosts.add("a", test.asker)
		hosts.add("b", test.peer)
		sources := chooser(hosts, new(time.Now())).Sources("a", test.pod)
		assert.Equal(t, test.want, summary(sources), name)
		for _, source := range sources {
			assert.Equal(t, "a", string(source.GetGrant().GetClaims()), name)
			assert.Equal(t, "b:1", source.GetPeers()[0].GetAddress(), name)
		}
	}
}

func TestHostsThatStartTogetherWaitForTheFirst(t *testing.T) {
	hosts, now, pod := pool{}, time.Now(), pod(ifNotPresent, app)
	for _, name := range []string{"a", "b", "c"} {
		hosts.add(name, "")
	}
	c := chooser(hosts, &now)
	assert.Empty(t, c.Sources("a", pod))
	assert.Equal(t, "template: a image: a", summary(c.Sources("b", pod)))
	assert.Empty(t, c.Sources("a", pod), "the first never waits for one that waits for it")

	hosts.add("a", "silent")
	assert.Empty(t, c.Sources("c", pod))
	assert.Equal(t, "template: c image: c", summary(c.Sources("b", pod)))

	now = now.Add(pioneerTime)
	assert.Empty(t, c.Sources("b", pod), "one that never got it is not waited for for ever")
}

func TestATagThatMayHaveMovedIsAskedOfTheFirstToCheckIt(t *testing.T) {
	hosts, now, pod := pool{}, time.Now(), pod(always, app)
	hosts.add("a", "image template")
	hosts.add("b", "image template")
	c := chooser(hosts, &now)
	assert.Empty(t, c.Sources("a", pod))
	assert.Equal(t, "image: a", summary(c.Sources("b", pod)))
	now = now.Add(rolloutTime)
	assert.Empty(t, c.Sources("b", pod))
}

func TestAskersSpreadOverAFewHoldersEach(t *testing.T) {
	hosts, asked := pool{}, map[string]bool{}
	for i := range 8 {
		hosts.add(fmt.Sprint("old-", i), "image template")
	}
	c := chooser(hosts, new(time.Now()))
	for i := range 32 {
		hosts.add(fmt.Sprint("new-", i), "template")
		peers := c.Sources(fmt.Sprint("new-", i), pod(ifNotPresent, app))[0].GetPeers()
		require.Len(t, peers, maxHolders)
		asked[peers[0].GetHost()] = true
	}
	assert.Greater(t, len(asked), 4)
}

func TestAPodStartsWithoutPeersIfNoGrantCanBeMade(t *testing.T) {
	hosts := pool{}
	hosts.add("a", "")
	hosts.add("b", "image template")
	c := chooser(hosts, new(time.Now()))
	c.config.Grant = func(string, *snapshotv1.Subject) (*snapshotv1.Grant, error) { return nil, errors.New("no key") }
	assert.Empty(t, c.Sources("a", pod(ifNotPresent, app)))
}
