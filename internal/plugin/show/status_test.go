package show

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/plugin/cluster"
	"github.com/vmpool/vmpool/internal/plugin/output"
)

func TestStatusSaysWhyAHostIsNotReady(t *testing.T) {
	host := func(name string, ready metav1.ConditionStatus, message string) v1alpha1.VMHost {
		return v1alpha1.VMHost{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     v1alpha1.VMHostStatus{Conditions: []metav1.Condition{{Type: v1alpha1.HostReady, Status: ready, Message: message}}},
		}
	}
	hosts := []v1alpha1.VMHost{host("a", metav1.ConditionTrue, "It can start VMs"), host("b", metav1.ConditionFalse, "KVM does not work")}
	text, err := output.Wide.Render(PoolList{Items: []Pool{sumUp(cluster.Pool{Name: "default", Node: &corev1.Node{}}, hosts, nil)}})
	require.NoError(t, err)
	assert.Contains(t, string(text), "b is not ready: KVM does not work")
	assert.NotContains(t, string(text), "a is not ready")
}
