package snapshot

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

// halfNoise compresses to about a half.
func halfNoise(size int) []byte {
	content := noise(size)
	for at := 0; at < size; at += 64 {
		copy(content[at+32:at+64], content[rand.IntN(8)*32:])
	}
	return content
}

// BenchmarkPod moves a VM of 256 MiB that has changed 8 MiB, in scattered pages, of a template of 64 MiB.
func BenchmarkPod(b *testing.B) {
	template := resized(halfNoise(64<<20), 256<<20)
	content, changes := resized(template, len(template)), halfNoise(9<<20)
	var extents []Extent
	for n := range int64(8 << 20 / PageSize) {
		copy(page(content, n*32), changes[n*PageSize+1:])
		extents = append(extents, Extent{n * 32 * PageSize, PageSize})
	}
	withTemplate := func(b *testing.B) (*rig, Input) {
		r := &rig{Store: openForTest(b, b.TempDir()), t: b}
		in := over(r.save("template", kindTemplate, input(template)), content)
		in.Sparse, in.Extents, in.BaseData = true, extents, input(template).Data
		return r, in
	}
	source, in := withTemplate(b)
	d := source.save("pod", kindPod, in)
	r, _ := withTemplate(b)
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"save", func() error {
			_, err := r.trySave("pod", kindPod, in)
			return err
		}},
		{"fetch", func() error {
			_, err := r.fetch("pod", d, FetchOptions{}, source.AsRemote())
			return err
		}},
		{"extract over base", func() error {
			return source.Extract(b.Context(), d, memory, sliceWriter(content), ExtractOptions{OverBase: true})
		}},
		{"extract", func() error { return source.Extract(b.Context(), d, memory, sliceWriter(content), ExtractOptions{}) }},
	} {
		b.Run(step.name, func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, step.run())
				b.StopTimer()
				require.NoError(b, r.Unpin("pod"))
				r.collect()
				b.StartTimer()
			}
		})
	}
}
