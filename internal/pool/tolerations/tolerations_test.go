package tolerations

import (
	"context"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vmpool/vmpool/internal/pool/podcache"
)

func TestOnlyTheDefaultLimitIsLifted(t *testing.T) {
	tolerations := func(notReady *int64) []corev1.Toleration {
		return []corev1.Toleration{
			{Key: corev1.TaintNodeNotReady, TolerationSeconds: notReady},
			{Key: corev1.TaintNodeUnreachable, TolerationSeconds: new(int64(30))},
			{Key: "maintenance", TolerationSeconds: new(int64(300))},
		}
	}
	client := fake.NewClientset(&corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "apps", Name: "web", UID: "web"},
		Spec:       corev1.PodSpec{Tolerations: tolerations(new(int64(300)))},
	})
	pods, err := podcache.New(client, "vmpool-blue")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() { pods.RunWithContext(ctx) })
	running.Go(func() { assert.NoError(t, Lifter{Client: client, Pods: pods, Logger: slog.Default()}.Run(ctx)) })

	require.EventuallyWithT(t, func(t *assert.CollectT) {
		pod, err := client.CoreV1().Pods("apps").Get(ctx, "web", metav1.GetOptions{})
		require.NoError(t, err)
		assert.Equal(t, tolerations(nil), pod.Spec.Tolerations)
	}, time.Minute, 10*time.Millisecond)
	_, changed := withoutDefaultLimits(tolerations(nil))
	assert.False(t, changed)
}
