package diskurl

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParse(t *testing.T) {
	sum := "@sha256:" + strings.Repeat("aB", 32)
	disk, err := Parse("https://images.test/a@b.qcow2?signature=x@y" + sum)
	require.NoError(t, err)
	assert.Equal(t, "https://images.test/a@b.qcow2?signature=x@y", disk.URL.String())
	assert.Equal(t, strings.Repeat("\xab", 32), string(disk.Checksum))

	disk, err = Parse("http://images.test/a@SHA512:" + strings.Repeat("0", 128))
	require.NoError(t, err)
	assert.Equal(t, 64, disk.NewHash().Size())

	for image, cause := range map[string]string{
		"https://images.test/a":                 "must end in its checksum",
		"https://images.test/a@md5:00":          "must end in its checksum",
		"https://images.test/a@sha256:00":       "has 64 hexadecimal digits",
		"file:///disk" + sum:                    "must begin with https://",
		"https:///disk" + sum:                   "must begin with https://",
		"https://me:secret@images.test/a" + sum: "must not hold a password",
	} {
		assert.True(t, Is(image), image)
		_, err := Parse(image)
		assert.ErrorContains(t, err, cause, image)
	}
	assert.False(t, Is("registry.test:5000/a"+sum))
}
