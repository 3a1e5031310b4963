package share

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"

	"github.com/distribution/reference"
	"google.golang.org/protobuf/proto"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// maxHolders bounds what a host loses to peers that turn out not to have a thing.
const maxHolders = 3

// item is an image or a template, as one kind of host needs it.
type item struct {
	kind kind
	// image is a normalised reference, and empty for a template.
	image       string
	vcpus       uint32
	memoryBytes int64
}

// kind is what hosts must have in common to share an item. Images need only the architecture.
type kind struct{ architecture, accelerator, cpuModel, cpuIdentity, bundle string }

func imageKind(info *hostv1.HostInfo) kind { return kind{architecture: info.GetArchitecture()} }

func templateKind(info *hostv1.HostInfo) kind {
	platform := info.GetPlatform()
	return kind{info.GetArchitecture(), platform.GetAccelerator(), platform.GetCpuModel(), platform.GetCpuIdentity(), info.GetBundle()}
}

func (i item) subject() *snapshotv1.Subject {
	if i.image != "" {
		return &snapshotv1.Subject{Kind: &snapshotv1.Subject_Image{Image: i.image}}
	}
	return &snapshotv1.Subject{Kind: &snapshotv1.Subject_Template{Template: i.shape()}}
}

func (i item) shape() *snapshotv1.TemplateShape {
	return &snapshotv1.TemplateShape{Vcpus: i.vcpus, MemoryBytes: i.memoryBytes}
}

// suits says whether the item is the same thing on this host, and the host can be asked for it.
func (i item) suits(host ledger.Host) bool {
	if host.Link != ledger.Known {
		return false
	}
	if i.image != "" {
		return imageKind(host.Info) == i.kind
	}
	return templateKind(host.Info) == i.kind
}

func (i item) isOn(info *hostv1.HostInfo) bool {
	if i.image != "" {
		return slices.Contains(info.GetCachedImages(), i.image)
	}
	shape := i.shape()
	return slices.ContainsFunc(info.GetTemplates(), func(other *snapshotv1.TemplateShape) bool { return proto.Equal(shape, other) })
}

// need is an item that a host may have to get for a pod.
type need struct {
	item
	// absent says that the host has no version of it.
	absent bool
	// newest says that the pod wants whatever the tag names now, which holders may not have.
	newest bool
}

// needs lists what a host may have to get in order to start a pod, each item once.
func needs(pod *podv1.Pod, host *hostv1.HostInfo) (all []need) {
	if pod.GetStop() != nil {
		return nil
	}
	template := item{kind: templateKind(host), vcpus: pod.GetMachine().GetVcpus(), memoryBytes: pod.GetMachine().GetMemoryBytes()}
	if host.GetBundle() != "" && !template.isOn(host) {
		all = append(all, need{item: template, absent: true})
	}
	for _, container := range pod.GetContainers() {
		policy := container.GetImage().GetPullPolicy()
		name, err := reference.ParseDockerRef(container.GetImage().GetReference())
		// The host reports a reference that is not valid.
		if err != nil || policy == podv1.PullPolicy_PULL_POLICY_NEVER {
			continue
		}
		image := item{kind: imageKind(host), image: name.String()}
		_, byDigest := name.(reference.Digested)
		next := need{item: image, absent: !image.isOn(host), newest: policy == podv1.PullPolicy_PULL_POLICY_ALWAYS && !byDigest}
		if at := slices.IndexFunc(all, func(n need) bool { return n.item == image }); at >= 0 {
			all[at].newest = all[at].newest || next.newest
		} else if next.absent || next.newest {
			all = append(all, next)
		}
	}
	return all
}

// holders returns a few hosts that have an item. Each asker has its own order, which spreads the load.
func holders(of item, asker string, hosts []ledger.Host) (found []ledger.Host) {
	for _, host := range hosts {
		if host.Name != asker && of.suits(host) && of.isOn(host.Info) {
			found = append(found, host)
		}
	}
	rank := func(host ledger.Host) uint64 {
		hash := sha256.Sum256([]byte(host.Name + " " + asker))
		return binary.BigEndian.Uint64(hash[:])
	}
	slices.SortFunc(found, func(a, b ledger.Host) int { return cmp.Compare(rank(a), rank(b)) })
	return found[:min(len(found), maxHolders)]
}
