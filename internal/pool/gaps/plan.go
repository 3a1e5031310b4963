package gaps

import (
	"cmp"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/scheduler"
)

const (
	// maxMoves bounds what one waiting pod may cost the others.
	maxMoves = 16
	// maxHosts is how many hosts are considered for the gap, those that lack least memory first.
	maxHosts = 64
	// The problem is as hard as bin packing, so the search for each host and number of moves, and
	// the whole search, stop after about this many looks at a host.
	effortPerTry, effortInAll = 50_000, 2_000_000
)

// lodger is a running pod that could be moved.
type lodger struct {
	uid     types.UID
	request scheduler.Request
	// kind is the same for pods of one size that fit on the same hosts.
	kind string
}

type move struct {
	uid types.UID
	to  string
}

// plan makes room on one host.
type plan struct {
	host  string
	moves []move
	// memory is what the moves have to copy at most.
	memory int64
}

// site is a host on which the pod would fit if some of its own left.
type site struct {
	slot int
	// lodgers are in order of rising memory, and nil until they are needed.
	lodgers []lodger
	// most has, for each number of pods, no less than any that many free.
	most []scheduler.Resources
}

type search struct {
	// hosts is changed and put back as the search goes.
	hosts   []scheduler.Host
	request scheduler.Request
	// effort is what is left for this try, and cost is that of one look at all hosts.
	effort, cost int
}

// findGap returns the fewest moves after which a request fits on some host, and of those the ones
// with little memory. Each pod moves straight to room that is free now.
func findGap(hosts []scheduler.Host, request scheduler.Request, lodgersOf func(host string) []lodger) (plan, bool) {
	s := &search{hosts: slices.Clone(hosts), request: request}
	for _, host := range hosts {
		s.cost += 1 + len(host.Pods)/8
	}
	sites := s.sites()
	left := effortInAll
	for count := 1; count <= maxMoves; count++ {
		var best plan
		for _, at := range sites {
			if left <= 0 {
				break
			}
			// Never too little for the first choice of pods to be tried in full.
			s.effort = max(effortPerTry, 2*(count+1)*s.cost)
			left -= s.effort
			if at.most == nil {
				left -= s.survey(at, lodgersOf(s.hosts[at.slot].Name))
			}
			if found, ok := s.choose(at, 0, count, nil); ok && (best.host == "" || found.memory < best.memory) {
				best = found
			}
			left += s.effort
		}
		if best.host != "" {
			return best, true
		}
	}
	return plan{}, false
}

func free(host scheduler.Host) scheduler.Resources { return host.Offered.Sub(host.Used) }

// sites is empty if the pod fits already, or the pool lacks the room in total.
func (s *search) sites() (sites []*site) {
	misfits := scheduler.Misfits(s.hosts, s.request)
	var total scheduler.Resources
	for slot, host := range s.hosts {
		if misfits[host.Name] == "" {
			return nil
		}
		if host.Ready && !host.Cordoned {
			total = total.Add(atLeast(free(host), scheduler.Resources{}))
		}
		if misfits[host.Name].LacksRoom() && host.Kept.For == nil && host.Offered.Lacks(s.request.Resources) == "" {
			sites = append(sites, &site{slot: slot})
		}
	}
	if total.Lacks(s.request.Resources) != "" {
		return nil
	}
	slices.SortFunc(sites, func(a, b *site) int {
		x, y := s.hosts[a.slot], s.hosts[b.slot]
		return cmp.Or(cmp.Compare(free(y).MemoryBytes, free(x).MemoryBytes), cmp.Compare(x.Name, y.Name))
	})
	return sites[:min(len(sites), maxHosts)]
}

// survey keeps the pods that have somewhere to go, and returns the effort that it took.
func (s *search) survey(at *site, lodgers []lodger) int {
	source := s.hosts[at.slot]
	for _, pod := range lodgers {
		pod.request.Exclude = []string{source.Name}
		misfits := scheduler.Misfits(s.hosts, pod.request)
		var targets []int
		for slot, host := range s.hosts {
			if misfits[host.Name] == "" {
				targets = append(targets, slot)
			}
		}
		if pod.kind = fmt.Sprint(pod.request.Resources, targets); len(targets) > 0 {
			at.lodgers = append(at.lodgers, pod)
		}
	}
	slices.SortFunc(at.lodgers, func(a, b lodger) int {
		return cmp.Or(cmp.Compare(a.request.Resources.MemoryBytes, b.request.Resources.MemoryBytes), cmp.Compare(a.kind, b.kind), cmp.Compare(a.uid, b.uid))
	})

	at.most = make([]scheduler.Resources, len(at.lodgers)+1)
	for _, field := range []func(*scheduler.Resources) *int64{
		func(r *scheduler.Resources) *int64 { return &r.MilliCPU }, func(r *scheduler.Resources) *int64 { return &r.MemoryBytes },
		func(r *scheduler.Resources) *int64 { return &r.DiskBytes }, func(r *scheduler.Resources) *int64 { return &r.Pods },
	} {
		var sizes []int64
		for _, pod := range at.lodgers {
			sizes = append(sizes, *field(&pod.request.Resources))
		}
		slices.Sort(sizes)
		for i := range sizes {
			*field(&at.most[i+1]) = *field(&at.most[i]) + sizes[len(sizes)-1-i]
		}
	}
	return len(lodgers) * s.cost
}

// choose takes count more pods, from the one at index from on, off the site.
func (s *search) choose(at *site, from, count int, chosen []lodger) (plan, bool) {
	source := s.hosts[at.slot]
	if s.effort--; count > len(at.lodgers)-from || free(source).Add(at.most[count]).Lacks(s.request.Resources) != "" {
		return plan{}, false
	}
	if count == 0 {
		found := plan{host: source.Name}
		for _, pod := range chosen {
			found.memory += pod.request.Resources.MemoryBytes
		}
		var ok bool
		found.moves, ok = s.lodge(source.Name, chosen)
		return found, ok
	}
	defer func() { s.hosts[at.slot] = source }()
	for i := from; i < len(at.lodgers) && s.effort > 0; i++ {
		pod := at.lodgers[i]
		if i > from && pod.kind == at.lodgers[i-1].kind {
			continue
		}
		s.hosts[at.slot] = source.Without(pod.request)
		if found, ok := s.choose(at, i+1, count-1, append(chosen, pod)); ok {
			return found, true
		}
	}
	return plan{}, false
}

// lodge finds hosts for the pods, the last and largest first, such that the request fits in the end.
// It fills the fullest, which leaves the large gaps for others.
func (s *search) lodge(site string, pods []lodger) ([]move, bool) {
	if len(pods) == 0 {
		s.effort -= s.cost
		return nil, scheduler.Misfits(s.hosts, s.request)[site] == ""
	}
	pod := pods[len(pods)-1]
	for request := pod.request; s.effort > 0; {
		s.effort -= s.cost
		to, err := scheduler.Place(s.hosts, request, scheduler.Pack)
		if err != nil {
			break
		}
		slot := slices.IndexFunc(s.hosts, func(host scheduler.Host) bool { return host.Name == to })
		target := s.hosts[slot]
		s.hosts[slot] = target.With(pod.request)
		rest, ok := s.lodge(site, pods[:len(pods)-1])
		if s.hosts[slot] = target; ok {
			return append([]move{{pod.uid, to}}, rest...), true
		}
		request.Exclude = append(slices.Clone(request.Exclude), to)
	}
	return nil, false
}

func atLeast(a, b scheduler.Resources) scheduler.Resources {
	return scheduler.Resources{MilliCPU: max(a.MilliCPU, b.MilliCPU), MemoryBytes: max(a.MemoryBytes, b.MemoryBytes), DiskBytes: max(a.DiskBytes, b.DiskBytes), Pods: max(a.Pods, b.Pods)}
}
