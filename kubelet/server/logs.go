package server

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

func (s *Server) serveLogs(w http.ResponseWriter, r *http.Request) {
	pod := s.findPod(w, r)
	if pod == nil {
		return
	}
	request, err := logRequest(pod, r.PathValue("container"), r.URL.Query(), time.Now())
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "text/plain")
	out := &flushingWriter{response: w}
	if request.GetFollow() {
		// The caller waits for the headers, and the first line may be far off.
		if _, err := out.Write(nil); err != nil {
			return
		}
	}
	err = s.config.Backend.ReadLog(r.Context(), pod, request, out)
	switch {
	case err == nil || r.Context().Err() != nil:
	case out.started:
		// The API server hides a broken response, so only the text can show that it is cut short.
		_, _ = fmt.Fprintf(out, "unable to retrieve container logs: %v\n", err)
	default:
		http.Error(w, "unable to retrieve container logs: "+err.Error(), http.StatusInternalServerError)
	}
}

type flushingWriter struct {
	response http.ResponseWriter
	started  bool
}

func (w *flushingWriter) Write(text []byte) (int, error) {
	w.started = true
	n, err := w.response.Write(text)
	if err != nil {
		return n, err
	}
	return n, http.NewResponseController(w.response).Flush()
}

func logRequest(pod *corev1.Pod, container string, query url.Values, now time.Time) (*hostv1.ReadLogRequest, error) {
	options := queryReader{values: query}
	request := &hostv1.ReadLogRequest{
		Uid:        string(pod.UID),
		Container:  container,
		Follow:     options.flag("follow"),
		Timestamps: options.flag("timestamps"),
		TailLines:  options.number("tailLines", 0),
		LimitBytes: options.number("limitBytes", 1),
	}
	previous := options.flag("previous")
	if seconds := options.number("sinceSeconds", 1); seconds != nil {
		request.Since = timestamppb.New(time.Unix(max(now.Unix()-*seconds, 0), int64(now.Nanosecond())))
	}
	if text := query.Get("sinceTime"); text != "" {
		since, err := time.Parse(time.RFC3339, text)
		options.require(err == nil, "sinceTime must be a time such as 2006-01-02T15:04:05Z")
		options.require(request.Since == nil, "at most one of sinceTime and sinceSeconds may be given")
		request.Since = timestamppb.New(since)
	}
	stream := query.Get("stream")
	options.require(stream == "" || stream == corev1.LogStreamAll, "the pool cannot return stdout and stderr apart")
	if options.err != nil {
		return nil, options.err
	}
	var err error
	request.Run, err = logRun(pod, container, previous)
	return request, err
}

// logRun picks the run whose log the kubelet would show.
func logRun(pod *corev1.Pod, container string, previous bool) (uint32, error) {
	status, known := podstatus.Container(&pod.Status, container)
	subject := fmt.Sprintf("container %q in pod %q", container, pod.Name)
	newest := uint32(status.RestartCount)
	last := status.LastTerminationState.Terminated
	switch {
	case !known:
		return 0, errors.New(subject + " is not available")
	case !previous && status.State.Waiting == nil && status.ContainerID != "":
		return newest, nil
	case last != nil:
		// Between two runs the last one to end is the newest. Otherwise it is the one before.
		if newest == 0 || last.ContainerID == podstatus.ContainerID(pod, container, newest) {
			return newest, nil
		}
		return newest - 1, nil
	case previous:
		return 0, errors.New("previous terminated " + subject + " not found")
	case status.State.Waiting == nil:
		return 0, errors.New(subject + " is terminated")
	}
	reason := status.State.Waiting.Reason
	switch reason {
	case "ErrImagePull":
		reason = "image can't be pulled"
	case "ImagePullBackOff":
		reason = "trying and failing to pull image"
	}
	return 0, errors.New(subject + " is waiting to start: " + reason)
}

// queryReader parses options and keeps the first complaint.
type queryReader struct {
	values url.Values
	err    error
}

func (q *queryReader) require(ok bool, complaint string) {
	if !ok && q.err == nil {
		q.err = errors.New(complaint)
	}
}

func (q *queryReader) flag(name string) bool {
	if q.values.Get(name) == "" {
		return false
	}
	value, err := strconv.ParseBool(q.values.Get(name))
	q.require(err == nil, name+" must be true or false")
	return value
}

func (q *queryReader) number(name string, least int64) *int64 {
	if q.values.Get(name) == "" {
		return nil
	}
	value, err := strconv.ParseInt(q.values.Get(name), 10, 64)
	q.require(err == nil && value >= least, fmt.Sprintf("%s must be a whole number of at least %d", name, least))
	return &value
}
