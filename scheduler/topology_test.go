package scheduler

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/labels"
	"pgregory.net/rapid"
)

// zoned returns host-1 and host-2 in zone a, host-3 in zone b, and host-4 in none.
func zoned() []Host {
	hosts := emptyHosts(4)
	hosts[2].Labels, hosts[3].Labels = map[string]string{"zone": "b"}, map[string]string{}
	return hosts
}

func of(app, key string) Term {
	return Term{Key: key, Pods: labels.Set{"app": app}.AsSelector(), Namespaces: []string{"ns"}}
}

func podOf(uid, app string, rules Rules) *Pod {
	return &Pod{UID: uid, Namespace: "ns", Labels: map[string]string{"app": app}, Rules: rules}
}

func put(host *Host, apps ...string) {
	for _, app := range apps {
		host.Pods = append(host.Pods, podOf(fmt.Sprint(host.Name, len(host.Pods)), app, Rules{}))
	}
}

func spreadOver(key string, edits ...func(*SpreadRule)) Rules {
	rule := SpreadRule{Term: of("web", key), MaxSkew: 1, Required: true}
	for _, edit := range edits {
		edit(&rule)
	}
	return Rules{Spreads: []SpreadRule{rule}}
}

func TestRequiredRules(t *testing.T) {
	const anti, unmet, skew, bare = AntiAffinity, AffinityUnmet, Skewed, NoTopologyLabel
	avoid := func(terms ...Term) Rules { return Rules{AntiAffinity: terms} }
	join := func(terms ...Term) Rules { return Rules{Affinity: terms} }
	self := func(host *Host) { host.Pods = append(host.Pods, podOf("new", "web", Rules{})) }
	for name, test := range map[string]struct {
		rules   Rules
		arrange func(h []Host, r *Request)
		want    [4]Reason
	}{
		"anti-affinity by host":     {avoid(of("web", hostnameKey)), func(h []Host, _ *Request) { put(&h[0], "web"); put(&h[1], "db") }, [4]Reason{anti}},
		"anti-affinity by zone":     {avoid(of("web", "zone")), func(h []Host, _ *Request) { put(&h[0], "web"); put(&h[3], "web") }, [4]Reason{anti, anti}},
		"a pod does not bar itself": {avoid(of("web", "zone")), func(h []Host, _ *Request) { self(&h[0]) }, [4]Reason{}},
		"another's anti-affinity": {Rules{}, func(h []Host, _ *Request) {
			h[1].Pods = []*Pod{podOf("old", "db", avoid(of("web", "zone")))}
		}, [4]Reason{anti, anti}},
		"another namespace": {avoid(of("web", hostnameKey)), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[0].Pods[0].Namespace = "other"
		}, [4]Reason{}},
		"a namespace selector": {avoid(Term{Key: hostnameKey, Pods: labels.Everything(), NamespaceSelector: labels.Set{"team": "x"}.AsSelector()}),
			func(h []Host, _ *Request) {
				put(&h[0], "web")
				put(&h[1], "web")
				h[1].Pods[0].NamespaceLabels = map[string]string{"team": "x"}
			}, [4]Reason{1: anti}},
		"a pod in a zone that is not known yet": {avoid(of("web", "zone")), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[0].Ready, h[0].Labels = false, nil
		}, [4]Reason{NotReady, anti, anti}},

		"affinity by zone":             {join(of("db", "zone")), func(h []Host, _ *Request) { put(&h[0], "db") }, [4]Reason{2: unmet, 3: bare}},
		"affinity for nobody":          {join(of("db", hostnameKey)), func([]Host, *Request) {}, [4]Reason{unmet, unmet, unmet, unmet}},
		"the first of a group":         {join(of("web", "zone")), func([]Host, *Request) {}, [4]Reason{3: bare}},
		"one pod must meet every term": {join(of("db", "zone"), of("cache", "zone")), func(h []Host, _ *Request) { put(&h[0], "db", "cache") }, [4]Reason{unmet, unmet, unmet, bare}},
		"a group stays on a closed host": {join(of("web", hostnameKey)), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[0].Cordoned = true
		}, [4]Reason{Cordoned, unmet, unmet, unmet}},
		"a group can be drained": {join(of("web", hostnameKey)), func(h []Host, _ *Request) {
			put(&h[0], "web")
			self(&h[0])
			h[0].Cordoned = true
		}, [4]Reason{Cordoned}},
		"and follows its first": {join(of("web", hostnameKey)), func(h []Host, _ *Request) {
			put(&h[2], "web")
			self(&h[0])
			h[0].Cordoned = true
		}, [4]Reason{Cordoned, unmet, "", unmet}},

		"spread by zone": {spreadOver("zone"), func(h []Host, _ *Request) { put(&h[0], "web") }, [4]Reason{skew, skew, "", bare}},
		"a wider skew":   {spreadOver("zone", func(r *SpreadRule) { r.MaxSkew = 2 }), func(h []Host, _ *Request) { put(&h[0], "web") }, [4]Reason{3: bare}},
		"too few zones": {spreadOver("zone", func(r *SpreadRule) { r.MinDomains = 3 }), func(h []Host, _ *Request) {
			put(&h[0], "web")
			put(&h[2], "web")
		}, [4]Reason{skew, skew, skew, bare}},
		"a terminating pod does not count": {spreadOver("zone"), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[0].Pods[0].Terminating = true
		}, [4]Reason{3: bare}},
		"a cordoned zone does not count": {spreadOver("zone"), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[2].Cordoned = true
		}, [4]Reason{2: Cordoned, 3: bare}},
		"but a cordoned host's pods count in an open zone": {spreadOver("zone"), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[0].Cordoned = true
		}, [4]Reason{Cordoned, skew, "", bare}},
		"a zone that is down counts": {spreadOver("zone"), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[2].Ready = false
		}, [4]Reason{skew, skew, NotReady, bare}},
		"unless taints are honoured": {spreadOver("zone", func(r *SpreadRule) { r.ReadyOnly = true }), func(h []Host, _ *Request) {
			put(&h[0], "web")
			h[2].Ready = false
		}, [4]Reason{2: NotReady, 3: bare}},
		"a zone that is not selected does not count": {spreadOver("zone"), func(h []Host, r *Request) {
			put(&h[0], "web")
			r.Selector = labels.Set{"zone": "a"}.AsSelector()
		}, [4]Reason{2: SelectorMismatch, 3: SelectorMismatch}},
		"unless the selector is ignored": {spreadOver("zone", func(r *SpreadRule) { r.AnyHost = true }), func(h []Host, r *Request) {
			put(&h[0], "web")
			r.Selector = labels.Set{"zone": "a"}.AsSelector()
		}, [4]Reason{skew, skew, SelectorMismatch, SelectorMismatch}},
	} {
		hosts, request := zoned(), Request{Resources: small, Pod: podOf("new", "web", test.rules)}
		test.arrange(hosts, &request)
		var got [4]Reason
		for i, host := range hosts {
			got[i] = Misfits(hosts, request)[host.Name]
		}
		assert.Equal(t, test.want, got, name)
	}
}

func TestPreferencesOutrankThePolicyAndGiveWayToRoom(t *testing.T) {
	prefer := func(weight int64, term Term) Rules { return Rules{Preferred: []Preference{{term, weight}}} }
	for want, rules := range map[string]Rules{
		"host-1": {},
		"host-2": prefer(1, of("db", hostnameKey)),
		"host-3": spreadOver("zone", func(r *SpreadRule) { r.Required = false }),
		"host-4": prefer(-1, of("db", "zone")),
	} {
		hosts, request := zoned(), Request{Resources: small, Pod: podOf("new", "web", rules)}
		put(&hosts[1], "db", "db", "web")
		put(&hosts[2], "db")
		for i := range hosts {
			hosts[i].Used.MilliCPU = int64(i) * 100
		}
		got, err := Place(hosts, request, Spread)
		require.NoError(t, err)
		assert.Equal(t, want, got)

		hosts[slices.IndexFunc(hosts, func(h Host) bool { return h.Name == want })].Used.Pods = 110
		_, err = Place(hosts, request, Spread)
		assert.NoError(t, err)
	}
}

func TestKeptRoom(t *testing.T) {
	large := Request{Resources: Resources{MemoryBytes: 3 * gib, Pods: 1}, Pod: &Pod{UID: "large"}}
	hosts := emptyHosts(3)
	hosts[0].Used.MemoryBytes, hosts[1].Used.MemoryBytes, hosts[2].Offered.MemoryBytes = 3*gib, 2*gib, 3*gib-1
	nearest, _ := Nearest(hosts, large)
	require.Equal(t, "host-2", nearest, "host-3 is nearer, but could never hold it")

	hosts[1].Kept = Keep{large.Pod, large.Resources}
	assert.Equal(t, KeptForAnother, Misfits(hosts, Request{Resources: small, Pod: &Pod{UID: "small"}})["host-2"])
	assert.Empty(t, Misfits(hosts, Request{Resources: small, Pod: &Pod{UID: "urgent", Priority: 1}})["host-2"])
	assert.Zero(t, hosts[1].Free())
	other, _ := Nearest(hosts, Request{Resources: large.Resources, Pod: &Pod{UID: "other"}})
	assert.Equal(t, "host-1", other)

	for used, want := range map[int64]string{2*gib - 1: "host-2", gib + 1: "host-1"} {
		hosts[0].Used.MemoryBytes = used
		nearest, _ = Nearest(hosts, large)
		assert.Equal(t, want, nearest)
	}

	hosts[1].Used.MemoryBytes = gib / 2
	assert.Empty(t, Misfits(hosts, Request{Resources: small})["host-2"], "what the pod does not need is free")
	assert.Empty(t, Misfits(hosts, large)["host-2"])
	_, found := Nearest(hosts, Request{Resources: Resources{MemoryBytes: 5 * gib}})
	assert.False(t, found)
}

func TestWithAndWithoutLeaveTheOriginalAlone(t *testing.T) {
	a, b := Request{Resources: small, Pod: &Pod{UID: "a"}}, Request{Resources: small, Pod: &Pod{UID: "b"}}
	both := emptyHosts(1)[0].With(a).With(b)
	assert.Equal(t, emptyHosts(1)[0].With(b), both.Without(a))
	assert.Equal(t, []*Pod{a.Pod, b.Pod}, both.Pods)
}

func TestAPodWithoutRulesMeetsOnlyTheHostsThatHaveSome(t *testing.T) {
	hosts := emptyHosts(2)
	hosts[0].SetPods([]*Pod{podOf("db", "db", Rules{AntiAffinity: []Term{of("noisy", hostnameKey)}})})
	// A nil pod would panic if it were looked at.
	hosts[1].Pods, hosts[1].Ruleless = []*Pod{nil}, true
	misfits := Misfits(hosts, Request{Resources: small, Pod: podOf("noisy", "noisy", Rules{})})
	require.Equal(t, map[string]Reason{"host-1": AntiAffinity}, misfits)
}

func TestPlacementsAndMovesKeepTheRules(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		hosts := emptyHosts(rapid.IntRange(1, 6).Draw(t, "hosts"))
		for i := range hosts {
			hosts[i].Labels = map[string]string{"zone": rapid.SampledFrom([]string{"a", "b", "c"}).Draw(t, "zone")}
		}
		policy := rapid.SampledFrom([]Policy{Spread, Pack}).Draw(t, "policy")
		rules := map[string]Rules{"web": spreadOver("zone"), "db": {AntiAffinity: []Term{of("db", hostnameKey), of("noisy", hostnameKey)}}, "noisy": {}}
		at := map[string]int{}
		for range rapid.IntRange(1, 20).Draw(t, "steps") {
			app := rapid.SampledFrom([]string{"web", "db", "noisy"}).Draw(t, "app")
			uid := fmt.Sprint(app, rapid.IntRange(0, 5).Draw(t, "replica"))
			request := Request{Resources: Resources{MilliCPU: 10, Pods: 1}, Pod: podOf(uid, app, rules[app])}
			from, moving := at[uid]
			if moving {
				request.Exclude = []string{hosts[from].Name}
			}
			name, err := Place(hosts, request, policy)
			if err != nil {
				require.True(t, moving || app != "web", "the emptiest zone always takes a new replica: %v", err)
				continue
			}
			if moving {
				hosts[from] = hosts[from].Without(request)
			}
			at[uid] = slices.IndexFunc(hosts, func(h Host) bool { return h.Name == name })
			hosts[at[uid]] = hosts[at[uid]].With(request)

			perZone := map[string]int{}
			for _, host := range hosts {
				apps := map[string]int{}
				for _, pod := range host.Pods {
					apps[pod.Labels["app"]]++
				}
				require.True(t, apps["db"] == 0 || apps["db"]+apps["noisy"] == 1, "%s has %v", host.Name, apps)
				perZone[host.Labels["zone"]] += apps["web"]
			}
			counts := slices.Collect(maps.Values(perZone))
			require.LessOrEqual(t, slices.Max(counts)-slices.Min(counts), 1, perZone)
		}
	})
}
