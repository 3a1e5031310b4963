package debs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestASuiteComesFromTheMirrorOfTheMachinesRelease(t *testing.T) {
	const targets = "bookworm Other https://other.test/\nbookworm-security Debian http://mirror.test/security/\nbookworm Debian http://mirror.test/debian/\n"
	line, err := sourceLine(targets, "bookworm", "trixie")
	require.NoError(t, err)
	assert.Equal(t, "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://mirror.test/debian/ trixie main\n", line)
	_, err = sourceLine(targets, "noble", "jammy")
	assert.ErrorContains(t, err, `no mirror of Debian or Ubuntu "noble"`)
	_, err = Suite(t.Context(), "main\ndeb elsewhere")
	assert.ErrorContains(t, err, "not the name of a suite")
}

func TestOnlyLibrariesThatTheSourceHasAreFollowed(t *testing.T) {
	const listing = `qemu
  Depends: libglib
  Depends: <libabsent>
  Depends: adduser
libglib
  Depends: zlib1g
  PreDepends: libc6
adduser
  Depends: libpam
libc6
  Depends: libglib
zlib1g
libpam
<libabsent>
`
	assert.Equal(t, []string{"qemu", "libglib", "zlib1g", "libc6"}, withLibraries(listing, []string{"qemu", "seabios"}))
}
