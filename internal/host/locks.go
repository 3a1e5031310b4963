package host

import (
	"hash/maphash"
	"sync"
)

var lockSeed = maphash.MakeSeed()

// podLocks is a lock for each pod, in constant memory. Nobody may hold two.
type podLocks [256]sync.Mutex

func (l *podLocks) lock(uid string) (unlock func()) {
	mutex := &l[maphash.String(lockSeed, uid)%uint64(len(l))]
	mutex.Lock()
	return mutex.Unlock
}
