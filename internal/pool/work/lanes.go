package work

import "k8s.io/client-go/util/workqueue"

// NewLanedQueue returns a queue with two lanes that take turns, so that no backlog in one holds up the
// other. inFirst is called with the queue locked.
func NewLanedQueue[Key comparable](inFirst func(Key) bool) Queue[Key] {
	return newQueue(&lanes[Key]{inFirst: inFirst, lanes: [2]workqueue.Queue[Key]{workqueue.DefaultQueue[Key](), workqueue.DefaultQueue[Key]()}})
}

type lanes[Key comparable] struct {
	inFirst func(Key) bool
	lanes   [2]workqueue.Queue[Key]
	// next is the lane whose turn it is.
	next int
}

func (l *lanes[Key]) Touch(Key) {}

func (l *lanes[Key]) Len() int { return l.lanes[0].Len() + l.lanes[1].Len() }

func (l *lanes[Key]) Push(key Key) {
	if l.inFirst(key) {
		l.lanes[0].Push(key)
	} else {
		l.lanes[1].Push(key)
	}
}

func (l *lanes[Key]) Pop() Key {
	lane := l.next
	if l.lanes[lane].Len() == 0 {
		lane = 1 - lane
	}
	l.next = 1 - lane
	return l.lanes[lane].Pop()
}
