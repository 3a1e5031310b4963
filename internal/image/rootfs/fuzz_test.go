package rootfs_test

import (
	"archive/tar"
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/rootfs"
)

// FuzzEntries makes a layer of each paragraph, with a line "KIND NAME TARGET" for each entry. Its
// archives are well formed, so unlike FuzzLayers it spends its time on names, links and whiteouts.
func FuzzEntries(f *testing.F) {
	f.Add("0 usr/lib/a\n2 lib usr/lib\n1 b lib/a\n\n0 lib/.wh.a\n0 usr/.wh..wh..opq\n5 b")
	f.Add("2 a /b/../..\n2 b a\n\n0 a/x\n1 c ../d\n6 ./e/")
	f.Add("5 d\n0 d/f\n1 l d/f\n\n0 d\n1 m l\n0 .wh.l")
	f.Fuzz(func(t *testing.T, script string) {
		tree := newTree(t, rootfs.Limits{Bytes: 1 << 20, Entries: 1000})
		for paragraph := range strings.SplitSeq(script, "\n\n") {
			var archive bytes.Buffer
			writer := tar.NewWriter(&archive)
			for line := range strings.SplitSeq(paragraph, "\n") {
				fields := append(strings.SplitN(line, " ", 3), "", "")
				if len(fields[0]) != 1 || writer.WriteHeader(&tar.Header{Typeflag: fields[0][0], Name: fields[1], Linkname: fields[2]}) != nil {
					return
				}
			}
			require.NoError(t, writer.Close())
			if tree.Apply(t.Context(), &archive) != nil {
				return
			}
			list(t, tree)
		}
	})
}
