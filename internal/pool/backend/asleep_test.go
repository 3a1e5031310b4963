package backend

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

func TestAStreamToASleepingPodSaysThatItIsAsleep(t *testing.T) {
	record := placement.Hibernation{Stage: placement.Asleep, SnapshotID: "s", Manifest: "sha256:" + strings.Repeat("0", 64)}
	pod := &corev1.Pod{Status: corev1.PodStatus{PodIP: "10.0.0.1", Conditions: []corev1.PodCondition{record.Condition("")}}}
	_, err := Backend{}.OpenStream(t.Context(), pod, nil)
	require.ErrorContains(t, err, "is asleep")
	assert.ErrorContains(t, err, "vmpool.io/hibernate")
}

func TestASavedLogComesWholeFromOneHolder(t *testing.T) {
	read := func(_ context.Context, host string, request *hostv1.ReadLogRequest, out io.Writer) error {
		if host == "down" {
			return errors.New("no route")
		}
		if _, err := io.WriteString(out, host+" has "+request.GetSnapshotId()); err != nil || host == "breaks" {
			return errors.New("cut short")
		}
		return nil
	}
	for _, test := range []struct{ holders, text, failure string }{
		{"down good", "good has s", ""},
		{"breaks good", "breaks has s", "cut short"},
		{"down", "", "host down: no route"},
		{"", "", "no host that holds its snapshot answers"},
	} {
		var text strings.Builder
		record := placement.Hibernation{SnapshotID: "s", Holders: strings.Fields(test.holders)}
		err := readSavedLog(t.Context(), read, record, &hostv1.ReadLogRequest{}, &watchedWriter{Writer: &text})
		assert.Equal(t, test.text, text.String())
		if test.failure == "" {
			assert.NoError(t, err)
		} else {
			assert.ErrorContains(t, err, test.failure)
		}
	}
}
