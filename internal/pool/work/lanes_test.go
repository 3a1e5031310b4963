package work

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLanesTakeTurnsAndKeepTheirOrder(t *testing.T) {
	queue := NewLanedQueue(func(key int) bool { return key < 0 })
	defer queue.ShutDown()
	for _, key := range []int{1, 2, 3, 4, -1, 2, -2} {
		queue.Add(key)
	}
	var order []int
	for queue.Len() > 0 {
		key, _ := queue.Get()
		order = append(order, key)
	}
	assert.Equal(t, []int{-1, 1, -2, 2, 3, 4}, order)
}
