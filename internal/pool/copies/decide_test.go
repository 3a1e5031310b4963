package copies

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/ledger"
)

// situationOf takes one description for each host, which are named a, b, c and so on.
func situationOf(hosts ...string) *situation {
	s := &situation{
		Settings: Settings{Copies: 2, ReplaceAfter: patience}, manifest: "m", committed: true, now: time.Unix(1000, 0),
		holding: map[string]bool{}, dropping: map[string]bool{}, setbacks: map[string]setback{},
		Holdings: ledger.Holdings{Copies: map[string]*hostv1.SnapshotReport{}, Twins: map[string]*hostv1.SnapshotReport{}},
	}
	for i, words := range hosts {
		store := ledger.Store{Name: string(rune('a' + i)), Known: true, Heard: true, Open: true}
		for word := range strings.FieldsSeq(words) {
			switch word {
			case "whole":
				s.Holdings.Copies[store.Name] = &hostv1.SnapshotReport{Manifest: "m"}
			case "damaged":
				s.Holdings.Copies[store.Name] = &hostv1.SnapshotReport{Manifest: "m", Damage: "bad"}
			case "foreign":
				s.Holdings.Copies[store.Name] = &hostv1.SnapshotReport{Manifest: "other"}
			case "twin":
				s.Twins[store.Name] = &hostv1.SnapshotReport{Manifest: "m"}
			case "silent":
				store.Known, store.SilentSince = false, s.now
			case "unheard":
				store.Known, store.Heard, store.SilentSince = false, false, s.now
			case "dead":
				store.Known, store.SilentSince = false, s.now.Add(-patience)
			case "draining":
				store.Draining, store.Open = true, false
			case "cordoned":
				store.Open = false
			case "fetching":
				s.holding[store.Name] = true
			case "dropping":
				s.dropping[store.Name] = true
			case "failed":
				s.setbacks[store.Name] = setback{failures: 1, until: s.now.Add(time.Second)}
			default:
				panic(word)
			}
		}
		s.Stores = append(s.Stores, store)
	}
	return s
}

func TestDecide(t *testing.T) {
	for hosts, want := range map[string]string{
		"whole,whole,":                      "",
		"whole,,":                           "hold b",
		"whole,cordoned,":                   "hold c",
		"whole,cordoned":                    "hold b",
		"whole,,twin":                       "hold c",
		"whole,,fetching":                   "",
		"whole,failed,":                     "hold c",
		"whole,failed":                      "",
		"whole,,damaged":                    "hold c",
		"whole,foreign":                     "drop b",
		"whole,whole silent,":               "",
		"whole,whole dead,":                 "hold c",
		"whole,silent,":                     "hold c",
		"whole,unheard,":                    "",
		"whole,whole,whole":                 "drop c",
		"whole,whole,whole silent":          "",
		"whole dropping,whole,whole":        "",
		"whole,whole,fetching":              "cancel c",
		"whole draining,whole,":             "hold c",
		"whole draining,whole,whole":        "drop a",
		"whole draining,whole":              "",
		"whole draining,whole draining,,":   "hold c hold d",
		"whole,fetching draining,":          "hold c cancel b",
		"whole draining,draining":           "hold b",
		"whole dead,,":                      "",
		"damaged,damaged,":                  "hold a hold b",
		"damaged failed,damaged failed,,":   "hold c hold d",
		"whole,whole,damaged,foreign,whole": "drop c drop d drop e",
	} {
		p := decide(situationOf(strings.Split(hosts, ",")...))
		var got []string
		for i, hosts := range [][]string{p.hold, p.drop, p.cancel} {
			for _, host := range hosts {
				got = append(got, []string{"hold", "drop", "cancel"}[i], host)
			}
		}
		assert.Equal(t, want, strings.Join(got, " "), hosts)
	}
}

func TestASilentHostIsStillOneOfThePool(t *testing.T) {
	s := situationOf("whole", "dead")
	c := s.count()
	assert.False(t, c.durable())
	assert.Empty(t, s.shortfall(&c))
	assert.True(t, s.failing(&c))
}

func TestANewSnapshotWaitsForNoSilentHost(t *testing.T) {
	s := situationOf("whole", "unheard", "")
	s.committed = false
	assert.Equal(t, []string{"c"}, decide(s).hold)
}

func TestNoPlanDropsACopyThatIsNeeded(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(words ...string) string { return words[random.IntN(len(words))] }
	for range 5000 {
		hosts := make([]string, 1+random.IntN(6))
		for i := range hosts {
			hosts[i] = fmt.Sprintln(pick("", "whole", "whole", "damaged"), pick("", "", "silent", "dead"), pick("", "", "draining"), pick("", "", "", "fetching", "dropping", "failed"))
		}
		s := situationOf(hosts...)
		s.Settings.Copies = 1 + random.IntN(3)
		p := decide(s)
		for _, host := range p.drop {
			s.dropping[host] = true
		}
		if len(p.drop) > 0 {
			require.GreaterOrEqual(t, len(s.count().safe), s.Settings.Copies, hosts)
		}
		for _, store := range s.Stores {
			require.True(t, store.Known || !slices.Contains(slices.Concat(p.hold, p.drop), store.Name), hosts)
		}
	}
}
