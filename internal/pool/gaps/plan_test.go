package gaps

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vmpool/vmpool/scheduler"
)

// layout has hosts named a, b, c and so on. Their pods are named a0, a1 and so on.
type layout struct {
	hosts []scheduler.Host
	pods  map[string][]lodger
}

func sized(uid string, memory int64) scheduler.Request {
	return scheduler.Request{Resources: scheduler.Resources{MemoryBytes: memory, Pods: 1}, Pod: &scheduler.Pod{UID: uid, Namespace: "team"}}
}

func layoutOf(room int64, hosts ...[]int64) *layout {
	l := &layout{pods: map[string][]lodger{}}
	for i, sizes := range hosts {
		name := string(rune('a' + i))
		host := scheduler.Host{Name: name, Ready: true, Labels: map[string]string{"name": name}, Offered: scheduler.Resources{MemoryBytes: room, Pods: 1000}}
		for j, size := range sizes {
			uid := fmt.Sprint(name, j)
			pod := lodger{uid: types.UID(uid), request: sized(uid, size)}
			host, l.pods[name] = host.With(pod.request), append(l.pods[name], pod)
		}
		l.hosts = append(l.hosts, host)
	}
	return l
}

func (l *layout) plan(memory int64) plan {
	found, _ := findGap(l.hosts, sized("waiter", memory), func(host string) []lodger { return l.pods[host] })
	return found
}

func TestTheFewestMovesThenTheLeastMemory(t *testing.T) {
	for name, c := range map[string]struct {
		hosts [][]int64
		need  int64
		want  string
	}{
		"it fits already":            {[][]int64{{6}, {2}}, 8, "[]"},
		"no room in total":           {[][]int64{{7}, {7}}, 7, "[]"},
		"larger than any host":       {[][]int64{{1}, {1}}, 11, "[]"},
		"no pod fits elsewhere":      {[][]int64{{6}, {6}}, 7, "[]"},
		"the smaller pod moves":      {[][]int64{{4}, {3}}, 8, "[{b0 a}]"},
		"one large before two small": {[][]int64{{1, 1, 1, 1}, {4}}, 8, "[{b0 a}]"},
		"the smallest that will do":  {[][]int64{{1, 2, 3}, {7}}, 6, "[{a1 b}]"},
		"to different hosts":         {[][]int64{{3, 3}, {7}, {7}}, 10, "[{a1 b} {a0 c}]"},
	} {
		assert.Equal(t, c.want, fmt.Sprint(layoutOf(10, c.hosts...).plan(c.need).moves), name)
	}
}

func TestAPlanRespectsSelectorsCordonsPlatformsAndKeptRoom(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(*layout)
		want string
	}{
		"nothing":     {func(*layout) {}, "[{b0 c}]"},
		"a selector":  {func(l *layout) { l.pods["b"][0].request.Selector = labels.SelectorFromSet(labels.Set{"name": "b"}) }, "[{a0 c}]"},
		"a cordon":    {func(l *layout) { l.hosts[2].Cordoned = true }, "[{b0 a}]"},
		"a processor": {func(l *layout) { l.pods["b"][0].request.Platform = scheduler.Platform{Architecture: "arm64"} }, "[{a0 c}]"},
		"another's keep": {func(l *layout) {
			l.hosts[1].Kept = scheduler.Keep{For: &scheduler.Pod{UID: "other"}, Resources: scheduler.Resources{MemoryBytes: 1}}
		}, "[{a0 c}]"},
	} {
		l := layoutOf(10, []int64{4}, []int64{3}, []int64{5})
		c.edit(l)
		assert.Equal(t, c.want, fmt.Sprint(l.plan(8).moves), name)
	}
}

// fewest tries every set of pods on every host, and every way to lodge them.
func fewest(room int64, hosts [][]int64, need int64) (best int) {
	free := make([]int64, len(hosts))
	for i, sizes := range hosts {
		free[i] = room
		for _, size := range sizes {
			free[i] -= size
		}
	}
	if slices.Max(free) >= need {
		return 0
	}
	var lodge func(site, set, from int) bool
	lodge = func(site, set, from int) (fits bool) {
		if from == len(hosts[site]) {
			return free[site] >= need
		} else if set&(1<<from) == 0 {
			return lodge(site, set, from+1)
		}
		for to := range free {
			if size := hosts[site][from]; to != site && free[to] >= size && !fits {
				free[to], free[site] = free[to]-size, free[site]+size
				fits = lodge(site, set, from+1)
				free[to], free[site] = free[to]+size, free[site]-size
			}
		}
		return fits
	}
	for site := range hosts {
		for set := range 1 << len(hosts[site]) {
			if count := bits.OnesCount(uint(set)); (best == 0 || count < best) && lodge(site, set, 0) {
				best = count
			}
		}
	}
	return best
}

func TestNoExhaustiveSearchDoesBetter(t *testing.T) {
	const room = 16
	random, gaps := rand.New(rand.NewPCG(3, 4)), 0
	for range 500 {
		hosts := make([][]int64, 2+random.IntN(3))
		for i := range hosts {
			for left := int64(8 + random.IntN(8)); left > 0 && len(hosts[i]) < 6; {
				size := 1 + random.Int64N(min(left, 6))
				hosts[i], left = append(hosts[i], size), left-size
			}
		}
		need := 4 + random.Int64N(room-4)
		found := layoutOf(room, hosts...).plan(need)
		require.Len(t, found.moves, fewest(room, hosts, need), "%v need %d", hosts, need)
		gaps += min(1, len(found.moves))
	}
	assert.Greater(t, gaps, 100)
}

func TestAHopelessSearchEnds(t *testing.T) {
	// The room is there in total, in pieces that are each too small for a second pod.
	crowded := make([]int64, 200)
	for i := range crowded {
		crowded[i] = 1000 + int64(i)
	}
	hosts := [][]int64{crowded}
	for range 12 {
		hosts = append(hosts, []int64{218_100})
	}
	assert.Empty(t, layoutOf(220_000, hosts...).plan(16_000).moves)
}
