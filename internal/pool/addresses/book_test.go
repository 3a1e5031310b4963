package addresses

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

var start = time.Unix(1000, 0)

func anyHost(string) bool { return true }

func newBook(t require.TestingT, cidr string, blockBits int, seed uint32) *Book {
	span, err := NewRange(netip.MustParsePrefix(cidr), blockBits)
	require.NoError(t, err)
	return NewBook(span, seed)
}

func take(t *testing.T, b *Book, pod, host string) netip.Addr {
	t.Helper()
	address, ok := b.Pick(host, anyHost, start)
	require.True(t, ok)
	b.Hold(address, Holder{pod, host})
	return address
}

func TestBadRangesAreRefused(t *testing.T) {
	for _, c := range []struct {
		cidr      string
		blockBits int
		want      string
	}{
		{"fd00::/64", 24, "not IPv4"},
		{"10.1.2.3/16", 24, "did you mean 10.1.0.0/16"},
		{"10.0.0.0/31", 24, "between a /8 and a /30"},
		{"10.0.0.0/16", 32, "between a /16 and a /30"},
		{"10.0.0.0/8", 28, "larger blocks"},
	} {
		_, err := NewRange(netip.MustParsePrefix(c.cidr), c.blockBits)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestAFullBlockOverflowsIntoSingleRoutes(t *testing.T) {
	b := newBook(t, "10.0.0.0/29", 30, 0)
	require.True(t, b.AssignBlock("a"))
	take(t, b, "1", "a")
	take(t, b, "2", "a")
	assert.Len(t, b.Prefixes()["a"], 1, "addresses in the block need no route")

	third := take(t, b, "3", "a")
	assert.Equal(t, []netip.Prefix{netip.MustParsePrefix("10.0.0.0/30"), netip.MustParsePrefix("10.0.0.5/32")}, b.Prefixes()["a"])
	b.Release(third, Holder{"3", "a"}, start)
	assert.Len(t, b.Prefixes()["a"], 1)
}

func TestAHostWithoutABlockBorrowsOnlyWhereAllowed(t *testing.T) {
	b := newBook(t, "10.0.0.0/28", 24, 0)
	require.True(t, b.AssignBlock("a"))
	require.False(t, b.AssignBlock("b"))
	_, ok := b.Pick("b", func(string) bool { return false }, start)
	assert.False(t, ok)
	address := take(t, b, "1", "b")
	assert.Equal(t, []netip.Prefix{netip.PrefixFrom(address, 32)}, b.Prefixes()["b"])
}

func TestARecordedBlockIsAdoptedOnlyIfItIsFreeAndOfThisRange(t *testing.T) {
	b := newBook(t, "10.0.0.0/16", 24, 0)
	block := netip.MustParsePrefix("10.0.7.0/24")
	b.AdoptBlock("a", block)
	b.AdoptBlock("b", block)
	b.AdoptBlock("c", netip.MustParsePrefix("10.0.8.0/25"))
	b.AdoptBlock("d", netip.MustParsePrefix("10.1.0.0/24"))
	b.AdoptBlock("e", netip.Prefix{})
	assert.Equal(t, map[string][]netip.Prefix{"a": {block}}, b.Prefixes())
}

func TestAnAddressIsHeldUntilItsLastRelease(t *testing.T) {
	b := newBook(t, "10.0.0.0/30", 30, 0)
	address := take(t, b, "1", "a")
	take(t, b, "2", "a")
	b.Hold(address, Holder{"1", "a"})
	assert.False(t, b.Contested(address, "1"))
	assert.True(t, b.Contested(address, "2"))

	b.Release(address, Holder{"1", "a"}, start)
	_, ok := b.Pick("a", anyHost, start.Add(time.Hour))
	require.False(t, ok)
	b.Release(address, Holder{"1", "a"}, start.Add(time.Hour))
	again, _ := b.Pick("a", anyHost, start.Add(time.Hour+Rest))
	assert.Equal(t, address, again)
}

// Whatever happens to hosts and pods, no address is given twice or before it has rested, none is
// withheld, and the longest prefix leads every held address to its host.
func TestBookAgainstAModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := newBook(t, "10.0.0.0/28", 30, rapid.Uint32().Draw(t, "seed"))
		hosts := rapid.SampledFrom([]string{"a", "b", "c", "d", "e"})
		held, freedAt, now, pods := map[netip.Addr]Holder{}, map[netip.Addr]time.Time{}, start, 0
		t.Repeat(map[string]func(*rapid.T){
			"join":  func(t *rapid.T) { b.AssignBlock(hosts.Draw(t, "host")) },
			"leave": func(t *rapid.T) { b.ReleaseBlock(hosts.Draw(t, "host")) },
			"wait": func(*rapid.T) {
				now = now.Add(Rest / 2)
				maps.DeleteFunc(freedAt, func(_ netip.Addr, at time.Time) bool { return now.Sub(at) >= Rest })
			},
			"take": func(t *rapid.T) {
				pods++
				holder := Holder{strconv.Itoa(pods), hosts.Draw(t, "host")}
				address, ok := b.Pick(holder.Host, anyHost, now)
				_, _, total := b.Count()
				require.Equal(t, len(held)+len(freedAt) < total, ok)
				if ok {
					require.NotContains(t, held, address)
					require.NotContains(t, freedAt, address)
					b.Hold(address, holder)
					held[address] = holder
				}
			},
			"free": func(t *rapid.T) {
				if len(held) > 0 {
					address := rapid.SampledFrom(slices.SortedFunc(maps.Keys(held), netip.Addr.Compare)).Draw(t, "address")
					b.Release(address, held[address], now)
					delete(held, address)
					freedAt[address] = now
				}
			},
			"": func(t *rapid.T) {
				routes := b.Prefixes()
				for address, holder := range held {
					reached, longest := "", -1
					for host, prefixes := range routes {
						for _, prefix := range prefixes {
							if prefix.Contains(address) && prefix.Bits() > longest {
								reached, longest = host, prefix.Bits()
							}
						}
					}
					require.Equal(t, holder.Host, reached, "the route to %s", address)
				}
			},
		})
	})
}
