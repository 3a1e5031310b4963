// Package share tells a host which of its peers to ask for a pod's images and template, so that
// the pool pulls each image once and hosts of a kind have the same templates.
package share

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

const (
	// pioneerTime is how long the first host that needed an item is taken to be getting it.
	pioneerTime = 10 * time.Minute
	// rolloutTime is the same for a tag that is checked again. A host that checked it earlier than
	// this says little about what it names now.
	rolloutTime = time.Minute
)

// Hosts is what the leader knows of its hosts.
type Hosts interface {
	Host(name string) ledger.Host
	Hosts() []ledger.Host
}

// Config sets up a Chooser.
type Config struct {
	Hosts Hosts
	// Address returns the address and port of a host's gRPC server.
	Address func(ledger.Host) string
	// Grant lets a host read a subject from its peers.
	Grant  func(grantee string, subject *snapshotv1.Subject) (*snapshotv1.Grant, error)
	Now    func() time.Time
	Logger *slog.Logger
}

// Chooser picks sources for one term of a leader. It is safe for concurrent use.
type Chooser struct {
	config Config

	mu       sync.Mutex
	pioneers map[item]pioneer
	sweptAt  time.Time
}

// pioneer is a host that was left to get an item by itself, and that later ones wait for.
type pioneer struct {
	host  string
	since time.Time
}

// New returns a Chooser that has sent nothing yet.
func New(config Config) *Chooser {
	return &Chooser{config: config, pioneers: map[item]pioneer{}}
}

// Sources returns the peers that a host should ask for what it lacks of a pod.
func (c *Chooser) Sources(host string, pod *podv1.Pod) (sources []*snapshotv1.Source) {
	// Most pods need nothing, and must not pay for a copy of every host.
	everyHost := sync.OnceValue(c.config.Hosts.Hosts)
	for _, need := range needs(pod, c.config.Hosts.Host(host).Info) {
		var peers []ledger.Host
		if need.absent {
			peers = holders(need.item, host, everyHost())
		}
		if len(peers) == 0 || need.newest {
			first, found := c.follow(need, host)
			if found && !slices.ContainsFunc(peers, func(peer ledger.Host) bool { return peer.Name == first.Name }) {
				peers = append(peers, first)
			}
		}
		if len(peers) == 0 {
			continue
		}
		source, err := c.source(host, need.subject(), peers)
		if err != nil {
			c.config.Logger.Warn("cannot grant a host access to its peers, so it does without them", "host", host, "error", err)
			continue
		}
		sources = append(sources, source)
	}
	return sources
}

// follow returns another host that is getting an item. If there is none, the asker becomes that host.
func (c *Chooser) follow(need need, asker string) (ledger.Host, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, lasts := c.config.Now(), pioneerTime
	if need.newest {
		lasts = rolloutTime
	}
	if first, found := c.pioneers[need.item]; found && now.Sub(first.since) < lasts {
		if first.host == asker {
			return ledger.Host{}, false
		}
		if host := c.config.Hosts.Host(first.host); need.suits(host) {
			return host, true
		}
	}
	if now.Sub(c.sweptAt) > pioneerTime {
		maps.DeleteFunc(c.pioneers, func(_ item, old pioneer) bool { return now.Sub(old.since) >= pioneerTime })
		c.sweptAt = now
	}
	c.pioneers[need.item] = pioneer{host: asker, since: now}
	return ledger.Host{}, false
}

func (c *Chooser) source(grantee string, subject *snapshotv1.Subject, peers []ledger.Host) (*snapshotv1.Source, error) {
	grant, err := c.config.Grant(grantee, subject)
	if err != nil {
		return nil, err
	}
	source := &snapshotv1.Source{Subject: subject, Grant: grant}
	for _, peer := range peers {
		source.Peers = append(source.Peers, &snapshotv1.PeerAddress{Host: peer.Name, Address: c.config.Address(peer)})
	}
	return source, nil
}
