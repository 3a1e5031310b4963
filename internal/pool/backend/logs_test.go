package backend

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

func movingPod() *corev1.Pod {
	condition := placement.Move{From: "a", To: "b", Generation: 2}.Condition("")
	return &corev1.Pod{Status: corev1.PodStatus{Conditions: []corev1.PodCondition{condition}}}
}

func TestALogGoesOnWhereItBrokeOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var asked []*hostv1.ReadLogRequest
		read := func(_ context.Context, _ *corev1.Pod, request *hostv1.ReadLogRequest, receive func(*hostv1.ReadLogResponse) error) error {
			switch asked = append(asked, request); len(asked) {
			case 1:
				require.NoError(t, receive(&hostv1.ReadLogResponse{Text: []byte("one\n"), Cursor: 40}))
			case 3:
				return receive(&hostv1.ReadLogResponse{Text: []byte("two\n"), Cursor: 80})
			}
			return status.Error(codes.Unavailable, "the pod is another host's")
		}
		var text strings.Builder
		request := &hostv1.ReadLogRequest{Follow: true, TailLines: new(int64(1)), LimitBytes: new(int64(100))}
		require.NoError(t, readAcrossMoves(t.Context(), read, movingPod(), movingPod, request, &text))
		assert.Equal(t, "one\ntwo\n", text.String())
		assert.EqualValues(t, 40, asked[2].GetAfter())
		assert.EqualValues(t, 96, asked[2].GetLimitBytes())
		assert.Nil(t, asked[2].TailLines)
	})
}

func TestALogThatNoHostServesEndsWithTheError(t *testing.T) {
	for name, latest := range map[string]func() *corev1.Pod{
		"moving":     movingPod,
		"not moving": func() *corev1.Pod { return &corev1.Pod{} },
		"deleted":    func() *corev1.Pod { return nil },
	} {
		synctest.Test(t, func(t *testing.T) {
			tries := 0
			read := func(context.Context, *corev1.Pod, *hostv1.ReadLogRequest, func(*hostv1.ReadLogResponse) error) error {
				tries++
				return status.Error(codes.Unavailable, "no route")
			}
			err := readAcrossMoves(t.Context(), read, movingPod(), latest, &hostv1.ReadLogRequest{}, &strings.Builder{})
			assert.ErrorContains(t, err, "no route", name)
			assert.Equal(t, name == "moving", tries > 1, name)
		})
	}
}
