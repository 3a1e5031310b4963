package work

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLanesTakeTurnsAndKeepTheirOrder(t *testing.T) {
	queue := NewLanedQueue(func(key int) Lane {
		return map[int]Lane{-1: FirstLane, 1: SecondLane, 0: ExpressLane}[cmp.Compare(key, 0)]
	})
	defer queue.ShutDown()
	for _, key := range []int{1, 2, 3, 4, -1, 2, -2, 0} {
		queue.Add(key)
	}
	var order []int
	for queue.Len() > 0 {
		key, _ := queue.Get()
		order = append(order, key)
	}
	assert.Equal(t, []int{0, -1, 1, -2, 2, 3, 4}, order)
}
