package volumes

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
)

func TestARecordWhoseCopyIsGoneDisownsNoOther(t *testing.T) {
	behind := func(record Record) bool {
		record.Version = recordVersion
		volume := &corev1.PersistentVolume{}
		volume.Annotations = map[string]string{api.AnnotationVolumeRecord: record.String()}
		return MayBeBehind(volume, func(id string) bool { return id == "s-held" })
	}
	assert.True(t, behind(Record{Copy: &Copy{ID: "s-replaced"}}))
	assert.True(t, behind(Record{}))
	assert.False(t, behind(Record{Copy: &Copy{ID: "s-held"}}))
	assert.False(t, behind(Record{Erased: true}))
}
