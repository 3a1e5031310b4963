package volumes

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/types"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

// model is one volume in a pool of three, under the real decisions. Data is a count of writes.
type model struct {
	t      *testing.T
	random *rand.Rand
	story  []string
	seen   map[string]int

	record Record
	accept string
	hosts  []*modelHost
	pods   map[types.UID]*ownerView
	// pod is the newest, and the only one that may not be gone.
	pod    types.UID
	vms    []*modelVM
	copies map[string]*modelCopy
	// written is what the last VM wrote, and so what the next must find.
	written, ids int
	now          time.Time
}

type modelHost struct {
	name, store    string
	cut, givenUp   bool
	serial, closed uint64
	data           int
}

type modelVM struct {
	pod  types.UID
	host *modelHost
	use  Use
	// A VM is handed the pod before it begins, if it moves here.
	handed, begun, runs, handedOver bool
	data                            int
	pausedFor                       string
}

type modelCopy struct {
	data    int
	holders []*modelHost
}

func pick[T any](m *model, from []T) T { return from[m.random.IntN(len(from))] }

func (m *model) note(what string, details ...any) {
	m.seen[what]++
	m.story = append(m.story, fmt.Sprintln(what, details))
}

func (m *model) host(name string) *modelHost {
	return m.hosts[slices.IndexFunc(m.hosts, func(h *modelHost) bool { return h.name == name })]
}

// vm returns the newest pod's VM of a generation, or nil.
func (m *model) vm(generation uint64) *modelVM {
	if i := slices.IndexFunc(m.vms, func(vm *modelVM) bool { return vm.pod == m.pod && vm.use.Generation == generation }); i >= 0 {
		return m.vms[i]
	}
	return nil
}

func (m *model) status(copied *Copy) (status copies.Status) {
	if copied == nil || m.copies[copied.ID] == nil {
		return status
	}
	for _, h := range m.copies[copied.ID].holders {
		if !h.cut {
			status.Holders, status.Manifest = append(status.Holders, h.name), "manifest"
		}
	}
	status.Durable, status.Lost = len(status.Holders) >= 2, len(m.copies[copied.ID].holders) == 0
	return status
}

func (m *model) situation() *situation {
	m.ids++
	s := &situation{
		Record: m.record, name: "pvc-1", hosts: map[string]hostView{}, owner: ownerView{gone: true}, accept: m.accept,
		copy: m.status(m.record.Copy), next: m.status(m.record.Next), interval: time.Minute, freshID: fmt.Sprint("s-", m.ids), now: m.now,
	}
	s.nextFailed = m.record.Next != nil && m.copies[m.record.Next.ID] != nil && len(m.copies[m.record.Next.ID].holders) == 0
	for _, h := range m.hosts {
		view := hostView{link: ledger.Known, givenUp: h.givenUp, store: h.store}
		if h.cut {
			view.link = ledger.Unreachable
		} else if h.serial > 0 {
			view.disk = &hostv1.VolumeDisk{Serial: h.serial}
		}
		s.hosts[h.name] = view
	}
	if m.record.Pod != nil {
		s.owner = *m.pods[m.record.Pod.UID]
	}
	for _, vm := range m.vms {
		if m.record.Disk != nil && vm.use.Serial == m.record.Disk.Serial && !vm.host.cut && !vm.handedOver {
			s.owner.report = &hostv1.PodReport{Generation: vm.use.Generation, VmState: hostv1.VMState_VM_STATE_RUNNING}
		}
	}
	return s
}

// control takes one step of the controller.
func (m *model) control() {
	s := m.situation()
	if next, due := decide(s); due {
		if m.record = next.Record; next.answered {
			m.accept = ""
		}
		if m.note("change", m.record); next.reason == "OlderDiskAccepted" {
			m.note("accepted")
			m.written = booted(m.leftOver())
		}
		return
	}
	if due := orders(s); len(due) > 0 {
		m.obey(pick(m, due))
	}
}

// booted undoes the mark on a disk that a restored kernel has written. Only that kernel's memory no longer fits it.
func booted(data int) int { return max(data, ^data) }

// leftOver is the data that the record names.
func (m *model) leftOver() int {
	switch {
	case m.record.Disk == nil:
		return 0
	case m.record.current():
		return m.copies[m.record.Copy.ID].data
	}
	return m.host(m.record.Disk.Host).data
}

func (m *model) obey(o order) {
	h := m.host(o.host)
	user := slices.IndexFunc(m.vms, func(vm *modelVM) bool { return vm.host == h && vm.begun && vm.use.Serial == h.serial })
	m.note(string(o.kind), o)
	switch next := m.record.Next; {
	case o.kind == closeOrder && (user < 0 || h.serial > o.serial):
		h.closed = max(h.closed, o.serial)
		// The answer may be lost.
		if m.random.IntN(4) > 0 {
			m.record = m.record.closed(o.serial, h.store, h.serial, m.now)
		}
	case o.kind == dropOrder && user < 0 && h.serial == o.serial:
		h.serial, h.closed, h.data = 0, max(h.closed, o.serial), 0
	case o.kind == copyOrder:
		m.copies[o.copy] = &modelCopy{data: h.data}
		if next.Whole && h.closed >= o.serial || !next.Whole && user >= 0 && m.vms[user].pausedFor == next.Sleeps {
			m.copies[o.copy].holders = []*modelHost{h}
		}
	}
}

func (m *model) replicate() {
	for _, named := range m.record.copies() {
		if h := pick(m, m.hosts); len(m.status(named).Holders) > 0 && !h.cut && !slices.Contains(m.copies[named.ID].holders, h) {
			m.copies[named.ID].holders = append(m.copies[named.ID].holders, h)
		}
	}
}

// place gives the pod a host, makes a new pod if it is gone, and asks for the volume.
func (m *model) place() {
	if m.pod == "" || m.pods[m.pod].gone {
		m.pod = types.UID(fmt.Sprint("pod-", len(m.pods)))
		m.pods[m.pod] = &ownerView{}
	}
	pod := m.pods[m.pod]
	if !pod.placed.Placed() {
		pod.placed = placement.Placement{Host: pick(m, m.hosts).name, Generation: max(pod.placed.Generation, pod.move.Generation) + 1}
	}
	to := Target{Host: pod.placed.Host, Generation: pod.placed.Generation}
	if pod.move.UnderWay() {
		to = Target{Host: pod.move.To, Generation: pod.move.Generation, Moved: true}
	} else if pod.sleep.Stage.Saved() {
		to.Wakes = pod.sleep.SnapshotID
	}
	h := m.host(to.Host)
	if _, done := m.record.granted(m.pod, to.Host, to.Generation); done || h.cut || m.vm(to.Generation) != nil {
		return
	}
	if record, blocked := grant(m.situation(), Pod{UID: m.pod}, to, h.store); blocked == nil {
		m.record, m.vms = record, append(m.vms, &modelVM{pod: m.pod, host: h, use: record.Pending[len(record.Pending)-1]})
		m.note("grant", m.record)
	} else if blocked.Reason == ReasonLost && to.Wakes != "" {
		pod.gone = true
	}
}

// run lets one VM take a step by itself, whether or not the leader reaches its host.
func (m *model) run() {
	if len(m.vms) == 0 {
		return
	}
	vm := pick(m, m.vms)
	h, pod, use := vm.host, m.pods[vm.pod], vm.use
	switch {
	case h.givenUp:
	case vm.runs:
		m.written++
		h.data = m.written
	case vm.begun || use.Serial <= h.closed || use.Serial < h.serial || use.Moved && !vm.handed:
	case use.Wakes != "" && pod.sleep.Released != use.Generation:
		if !h.cut && !pod.over(use) {
			pod.sleep.Released = use.Generation
		}
	default:
		m.begin(vm)
	}
}

func (m *model) begin(vm *modelVM) {
	h, use, kind := vm.host, vm.use, "blank"
	switch {
	case use.Moved:
		kind = "moved"
	case use.FromDisk != 0:
		require.Equal(m.t, use.FromDisk, h.serial, m.story)
		kind, vm.data = "from disk", h.data
	case use.FromCopy != "":
		kind, vm.data = "from copy", m.copies[use.FromCopy].data
	}
	if use.Wakes == "" {
		vm.data = booted(vm.data)
	}
	h.serial, h.data, vm.begun = use.Serial, vm.data, true
	if m.note(kind, use); use.Wakes != "" && !h.cut && !m.pods[vm.pod].gone && m.random.IntN(4) == 0 {
		// The restored kernel has written, and the thaw has failed.
		h.data = ^h.data
		m.pods[vm.pod].sleep.Released, m.pods[vm.pod].placed.Host = 0, ""
		m.vms = slices.DeleteFunc(m.vms, func(other *modelVM) bool { return other == vm })
		m.note("not woken")
		return
	}
	require.Equal(m.t, m.written, vm.data, "a VM begins on other data than the last one left\n%v", m.story)
	require.False(m.t, slices.ContainsFunc(m.vms, func(other *modelVM) bool { return other.runs }), "two VMs have the volume\n%v", m.story)
	vm.runs = true
}

// advance takes one of the leader's steps for the pod.
func (m *model) advance() {
	pod := m.pods[m.pod]
	if pod == nil || pod.gone || !pod.placed.Placed() {
		return
	}
	source, target := m.vm(pod.placed.Generation), m.vm(pod.move.Generation)
	switch chance := m.random.IntN(6); {
	case source == nil || !source.begun:
		if chance == 0 && pod.sleep.Stage.Saved() && pod.sleep.Released != pod.placed.Generation {
			pod.placed.Host = ""
		}
	case pod.move.UnderWay() && source.handedOver:
		pod.placed, pod.move = placement.Placement{Host: pod.move.To, Generation: pod.move.Generation}, placement.Move{Generation: pod.move.Generation}
	case pod.move.UnderWay() && chance == 0 && !source.host.cut:
		pod.move = placement.Move{Generation: pod.move.Generation}
		m.note("move dropped")
	case pod.move.UnderWay():
		if target != nil && source.runs {
			source.runs, source.handedOver, target.handed, target.data = false, true, true, source.host.data
		}
	case pod.sleep.Stage == placement.Saving && (m.record.savedFor(pod.sleep.SnapshotID) || chance == 1):
		pod.sleep.Stage, pod.placed.Host = placement.Asleep, ""
		m.note("asleep", pod.sleep)
	case source.host.cut:
	case pod.sleep.Stage.Saved(), pod.sleep.Stage == placement.Saving && chance == 0:
		pod.sleep, source.pausedFor, source.runs = placement.Hibernation{}, "", true
	case pod.sleep.Stage == placement.Awake && chance == 0:
		source.runs, source.pausedFor = false, fmt.Sprint("sleep-", m.ids)
		pod.sleep = placement.Hibernation{Stage: placement.Saving, SnapshotID: source.pausedFor, Manifest: "manifest"}
	case pod.sleep.Stage == placement.Awake && chance == 1:
		if to := pick(m, m.hosts); to != source.host {
			pod.move = placement.Move{From: source.host.name, To: to.name, Generation: max(pod.placed.Generation, pod.move.Generation) + 1}
		}
	}
}

// clear removes the VMs that the pods' records have left behind from a host that answers.
func (m *model) clear() {
	h := pick(m, m.hosts)
	m.vms = slices.DeleteFunc(m.vms, func(vm *modelVM) bool { return vm.host == h && !h.cut && m.pods[vm.pod].over(vm.use) })
}

// lose ends a host's VMs and fails their pods.
func (m *model) lose(h *modelHost) {
	m.vms = slices.DeleteFunc(m.vms, func(vm *modelVM) bool { return vm.host == h })
	if pod := m.pods[m.pod]; pod != nil && (pod.placed.Host == h.name || pod.move.To == h.name) {
		pod.gone = true
	}
}

func (m *model) disturb() {
	switch h, chance := pick(m, m.hosts), m.random.IntN(20); {
	case chance < 6 && m.pod != "":
		m.pods[m.pod].gone = true
		m.note("pod deleted by force")
	case h.cut && !h.givenUp && chance < 14:
		h.givenUp = true
		m.lose(h)
		m.note("given up", h.name)
	case h.cut:
		h.cut, h.givenUp = false, false
	case chance < 12:
		h.cut = true
		m.note("cut", h.name)
	case chance == 12:
		m.lose(h)
		*h = modelHost{name: h.name, store: h.store + "+"}
		for _, copied := range m.copies {
			copied.holders = slices.DeleteFunc(copied.holders, func(holder *modelHost) bool { return holder == h })
		}
		m.note("wiped", h.name)
	case chance < 16:
		m.accept = m.situation().fallback().token
	}
}

func (m *model) step() {
	m.now = m.now.Add(time.Second)
	pick(m, []func(){m.control, m.control, m.control, m.replicate, m.place, m.run, m.run, m.advance, m.clear})()
}

func TestEveryVMFindsWhatTheLastOneWroteAndHasTheVolumeAlone(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(400) {
		m := &model{
			t: t, random: rand.New(rand.NewPCG(seed, 0)), seen: seen, story: []string{fmt.Sprintln("seed", seed)}, now: time.Unix(1e9, 0),
			hosts: []*modelHost{{name: "a", store: "a"}, {name: "b", store: "b"}, {name: "c", store: "c"}},
			pods:  map[types.UID]*ownerView{}, copies: map[string]*modelCopy{},
		}
		for range 600 {
			if m.step(); m.random.IntN(15) == 0 {
				m.disturb()
			}
		}

		// In peace, and with an operator at hand, a new pod gets the volume.
		for _, h := range m.hosts {
			h.cut, h.givenUp = false, false
		}
		m.pods[m.pod].gone = true
		last := m.pod
		for steps := 0; m.pod == last || !slices.ContainsFunc(m.vms, func(vm *modelVM) bool { return vm.pod == m.pod && vm.runs }); steps++ {
			require.Less(t, steps, 2000, "the volume is stuck as %v\n%v", m.record, m.story)
			if s := m.situation(); s.trouble().lost {
				m.accept = s.fallback().token
			}
			m.step()
		}
	}
	for _, what := range []string{"blank", "from disk", "from copy", "moved", "move dropped", "asleep", "not woken", "accepted", "drop", "wiped"} {
		assert.Greater(t, seen[what], 20, "the stories that had: %s", what)
	}
}
