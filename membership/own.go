package membership

import (
	"bytes"
	"sync"
)

// ownRecord is this member's record, in the form that memberlist asks for.
type ownRecord struct {
	// publishing keeps an update from overtaking the leave and reviving the member.
	publishing sync.Mutex

	mu      sync.Mutex
	record  Record
	encoded []byte
	leaving bool
}

func (o *ownRecord) set(record Record) (changed bool, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	encoded, err := encode(record, o.leaving)
	if err != nil || bytes.Equal(encoded, o.encoded) {
		return false, err
	}
	o.record, o.encoded = record, encoded
	return true, nil
}

func (o *ownRecord) leave() error {
	o.publishing.Lock()
	defer o.publishing.Unlock()
	o.mu.Lock()
	o.leaving = true
	record := o.record
	o.mu.Unlock()
	_, err := o.set(record)
	return err
}

// whileStaying runs publish unless the member has begun to leave.
func (o *ownRecord) whileStaying(publish func() error) error {
	o.publishing.Lock()
	defer o.publishing.Unlock()
	if o.leaving {
		return nil
	}
	return publish()
}

func (o *ownRecord) NodeMeta(int) []byte {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.encoded
}

// The rest of memberlist.Delegate carries user messages, of which there are none.

func (*ownRecord) NotifyMsg([]byte)                {}
func (*ownRecord) GetBroadcasts(int, int) [][]byte { return nil }
func (*ownRecord) LocalState(bool) []byte          { return nil }
func (*ownRecord) MergeRemoteState([]byte, bool)   {}
