package clip

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTextIsValidAndWithinItsLimit(t *testing.T) {
	assert.Equal(t, "aé", Text("aé", 3))
	assert.Equal(t, "a", Text("aé", 2))
	assert.Equal(t, "ab", Text("a\xffb", 9))
}
