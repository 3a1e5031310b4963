package work

import "k8s.io/client-go/util/workqueue"

// Lane is where a key waits.
type Lane int

const (
	// FirstLane and SecondLane take turns, so that no backlog in one holds up the other.
	FirstLane Lane = iota
	SecondLane
	// ExpressLane comes before both, and so must never be busy for long.
	ExpressLane
	laneCount
)

// NewLanedQueue returns a queue with lanes. laneOf is called with the queue locked.
func NewLanedQueue[Key comparable](laneOf func(Key) Lane) Queue[Key] {
	order := &lanes[Key]{laneOf: laneOf}
	for lane := range laneCount {
		order.lanes[lane] = workqueue.DefaultQueue[Key]()
	}
	return newQueue(order)
}

type lanes[Key comparable] struct {
	laneOf func(Key) Lane
	lanes  [laneCount]workqueue.Queue[Key]
	// turn is FirstLane or SecondLane.
	turn Lane
}

func (l *lanes[Key]) Touch(Key) {}

func (l *lanes[Key]) Len() int {
	return l.lanes[FirstLane].Len() + l.lanes[SecondLane].Len() + l.lanes[ExpressLane].Len()
}

func (l *lanes[Key]) Push(key Key) { l.lanes[l.laneOf(key)].Push(key) }

func (l *lanes[Key]) Pop() Key {
	if express := l.lanes[ExpressLane]; express.Len() > 0 {
		return express.Pop()
	}
	lane := l.turn
	if l.lanes[lane].Len() == 0 {
		lane = SecondLane - lane
	}
	l.turn = SecondLane - lane
	return l.lanes[lane].Pop()
}
