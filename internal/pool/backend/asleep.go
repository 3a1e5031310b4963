package backend

import (
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/internal/pool/placement"
)

// checkAwake says why nothing inside the pod can be reached. A waking pod's host is asked all the
// same, since it may know better than the cache.
func checkAwake(pod *corev1.Pod) error {
	record, err := placement.HibernationOf(pod)
	if err != nil || record.Manifest == "" || record.Stage == placement.Waking {
		return err
	}
	if pod.Status.Message != "" {
		return fmt.Errorf("pod %s/%s is asleep: %s", pod.Namespace, pod.Name, pod.Status.Message)
	}
	return fmt.Errorf("pod %s/%s is asleep (hibernated): set its annotation %s to \"false\" to wake it", pod.Namespace, pod.Name, api.AnnotationHibernate)
}

// logReader reads a log from the named host.
type logReader func(ctx context.Context, host string, request *hostv1.ReadLogRequest, out io.Writer) error

// readSavedLog asks the hosts that hold the snapshot in turn, until one has sent anything.
func readSavedLog(ctx context.Context, read logReader, record placement.Hibernation, request *hostv1.ReadLogRequest, out *watchedWriter) error {
	request = proto.CloneOf(request)
	request.SnapshotId = record.SnapshotID
	failure := errors.New("no host that holds its snapshot answers")
	for _, host := range record.Holders {
		err := read(ctx, host, request, out)
		if err == nil || out.used || ctx.Err() != nil {
			return err
		}
		failure = fmt.Errorf("host %s: %w", host, err)
	}
	return fmt.Errorf("the pod is asleep: %w", failure)
}

type watchedWriter struct {
	io.Writer
	used bool
}

func (w *watchedWriter) Write(text []byte) (int, error) {
	w.used = true
	return w.Writer.Write(text)
}
