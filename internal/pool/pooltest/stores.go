package pooltest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// SnapshotBytes is the size of every snapshot that Stores make.
const SnapshotBytes = 1000

// Stores are hosts that take orders about snapshots, and report straight into a ledger. A host gets
// a copy only if a peer or the artifact in its order really has one.
type Stores struct {
	mu       sync.Mutex
	ledger   *ledger.Ledger
	sessions map[string]*ledger.Session
	disks    map[string]map[string]*hostv1.SnapshotReport
	pods     map[string][]*hostv1.PodReport
	registry map[string]*hostv1.SnapshotReport
	orders   []string
	before   func(ctx context.Context, call, host string) error
}

// NewStores returns hosts with empty disks.
func NewStores(hosts ...string) *Stores {
	s := &Stores{disks: map[string]map[string]*hostv1.SnapshotReport{}, pods: map[string][]*hostv1.PodReport{}, registry: map[string]*hostv1.SnapshotReport{}}
	for _, host := range hosts {
		s.disks[host] = map[string]*hostv1.SnapshotReport{}
	}
	return s
}

// Follow enters the hosts in the ledger of a new term. All but the silent ones answer.
func (s *Stores) Follow(books *ledger.Ledger, silent ...string) {
	s.mu.Lock()
	s.ledger, s.sessions = books, map[string]*ledger.Session{}
	hosts := slices.Sorted(maps.Keys(s.disks))
	s.mu.Unlock()
	for _, host := range hosts {
		s.SetDraining(host, false)
	}
	for _, host := range hosts {
		if slices.Contains(silent, host) {
			books.Begin(host).End(errors.New("no answer"))
		} else {
			s.Start(host)
		}
	}
}

// SetDraining begins or ends a host's drain.
func (s *Stores) SetDraining(host string, draining bool) {
	s.ledger.SetHosts(map[string]ledger.HostSpec{host: {Address: netip.MustParseAddr("192.0.2.1"), Cordoned: draining, Draining: draining}})
}

// Start has a host answer with its inventory.
func (s *Stores) Start(host string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[host] = s.ledger.Begin(host)
	s.sessions[host].Observe(&hostv1.WatchResponse{Snapshots: slices.Collect(maps.Values(s.disks[host])), Pods: s.pods[host], InventoryComplete: true})
}

// Stop has a host fall silent. Its disk stays.
func (s *Stores) Stop(host string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[host].End(errors.New("no answer"))
	delete(s.sessions, host)
}

// Wipe empties the disk of a host that is stopped.
func (s *Stores) Wipe(host string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.disks[host])
}

// Run has a host report a pod.
func (s *Stores) Run(host string, pod *hostv1.PodReport) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pods[host] = append(s.pods[host], pod)
	s.sessions[host].Observe(&hostv1.WatchResponse{Pods: []*hostv1.PodReport{pod}})
}

// Save makes a snapshot appear on a host, and returns its manifest.
func (s *Stores) Save(host string, name *hostv1.SnapshotName) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.save(host, name, "").GetManifest()
}

func (s *Stores) save(host string, name *hostv1.SnapshotName, podUID string) *hostv1.SnapshotReport {
	return s.put(host, name, &hostv1.SnapshotReport{
		Manifest: fmt.Sprintf("sha256:%064x", name.GetId()), StoredBytes: SnapshotBytes,
		Origin: &snapshotv1.Origin{Namespace: name.GetNamespace(), PodName: "origin", PodUid: podUID, Taken: timestamppb.Now()},
	})
}

func (s *Stores) put(host string, name *hostv1.SnapshotName, content *hostv1.SnapshotReport) *hostv1.SnapshotReport {
	report := proto.CloneOf(content)
	report.Name, s.disks[host][name.GetId()] = name, report
	if session := s.sessions[host]; session != nil {
		session.Observe(&hostv1.WatchResponse{Snapshots: []*hostv1.SnapshotReport{report}})
	}
	return report
}

// Damage spoils a host's copy.
func (s *Stores) Damage(host, id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	report := proto.CloneOf(s.disks[host][id])
	report.Damage = "a bit has flipped"
	s.put(host, report.GetName(), report)
}

// CorruptRecord has a silent host forget all about a copy but its ID and manifest.
func (s *Stores) CorruptRecord(host, id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.disks[host][id] = &hostv1.SnapshotReport{Name: &hostv1.SnapshotName{Id: id}, Manifest: s.disks[host][id].GetManifest(), Damage: "corrupt record"}
}

// Holders lists the hosts, silent ones too, with a whole copy on their disk.
func (s *Stores) Holders(id string) (hosts []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, host := range slices.Sorted(maps.Keys(s.disks)) {
		if report := s.disks[host][id]; report != nil && report.GetDamage() == "" {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// Orders returns the orders since the last call, each such as "hold b".
func (s *Stores) Orders() (orders []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	orders, s.orders = s.orders, nil
	return orders
}

// Before sets a function that comes first in each order, and can delay or fail it.
func (s *Stores) Before(before func(ctx context.Context, call, host string) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.before = before
}

func (s *Stores) order(ctx context.Context, call, host string, do func() error) error {
	s.mu.Lock()
	s.orders = append(s.orders, call+" "+host)
	before := s.before
	s.mu.Unlock()
	if before != nil {
		if err := before(ctx, call, host); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if host != "registry" && s.sessions[host] == nil {
		return fmt.Errorf("host %s is not answering", host)
	}
	return do()
}

// CapturePod saves whatever pod it is asked to.
func (s *Stores) CapturePod(ctx context.Context, host string, request *hostv1.CapturePodRequest) (reply *hostv1.CapturePodResponse, err error) {
	err = s.order(ctx, "capture", host, func() error {
		reply = &hostv1.CapturePodResponse{Snapshot: s.save(host, request.GetSave().GetName(), request.GetUid())}
		return nil
	})
	return reply, err
}

// HoldSnapshot looks on the host's own disk, then at the peers, then in the registry.
func (s *Stores) HoldSnapshot(ctx context.Context, host string, request *hostv1.HoldSnapshotRequest) (reply *hostv1.HoldSnapshotResponse, err error) {
	err = s.order(ctx, "hold", host, func() error {
		source := request.GetSource()
		within := slices.Collect(maps.Values(s.disks[host]))
		for _, peer := range source.GetPeers() {
			if s.sessions[peer.GetHost()] != nil && string(source.GetGrant().GetClaims()) == host {
				within = slices.AppendSeq(within, maps.Values(s.disks[peer.GetHost()]))
			}
		}
		found := s.registry[source.GetArtifact().GetReference()]
		for _, report := range within {
			if report.GetManifest() == source.GetSubject().GetManifest() && report.GetDamage() == "" {
				found = report
			}
		}
		if found == nil {
			return errors.New("no source has the snapshot")
		}
		reply = &hostv1.HoldSnapshotResponse{Snapshot: s.put(host, request.GetName(), found)}
		return nil
	})
	return reply, err
}

// DropSnapshot takes a copy off the host's disk.
func (s *Stores) DropSnapshot(ctx context.Context, host, id string) error {
	return s.order(ctx, "drop", host, func() error {
		delete(s.disks[host], id)
		s.sessions[host].Observe(&hostv1.WatchResponse{RemovedSnapshotIds: []string{id}})
		return nil
	})
}

// PushSnapshot copies to the registry, in which a tag serves as the digest too.
func (s *Stores) PushSnapshot(ctx context.Context, host string, request *hostv1.PushSnapshotRequest) (*hostv1.PushSnapshotResponse, error) {
	reference := request.GetArtifact().GetReference()
	return &hostv1.PushSnapshotResponse{Reference: reference}, s.order(ctx, "push", host, func() error {
		if s.disks[host][request.GetId()] == nil {
			return errors.New("the host has no such snapshot")
		}
		s.registry[reference] = s.disks[host][request.GetId()]
		return nil
	})
}

// Grant lets the grantee, and no other host, read from its peers.
func (*Stores) Grant(_ *snapshotv1.Subject, grantee string) (*snapshotv1.Grant, error) {
	return &snapshotv1.Grant{Claims: []byte(grantee)}, nil
}

// Reference is where a snapshot is pushed.
func (*Stores) Reference(id string) string { return "registry.invalid/snapshots:" + id }

// Artifact needs no credentials.
func (*Stores) Artifact(_ context.Context, _, reference string) (*snapshotv1.Artifact, error) {
	return &snapshotv1.Artifact{Reference: reference}, nil
}

// Delete is the order "erase registry".
func (s *Stores) Delete(ctx context.Context, _, reference string) error {
	return s.order(ctx, "erase", "registry", func() error {
		delete(s.registry, reference)
		return nil
	})
}

// Artifacts lists the references in the registry.
func (s *Stores) Artifacts() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(maps.Keys(s.registry))
}
