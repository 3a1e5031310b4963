package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/kubelet/podstatus"
)

func TestLogOptions(t *testing.T) {
	parse := func(query string) (*hostv1.ReadLogRequest, error) {
		values, err := url.ParseQuery(query)
		require.NoError(t, err)
		return logRequest(newBackend().pod, "main", values, time.Unix(1000, 0))
	}
	for query, want := range map[string]string{
		"":                                 "",
		"tailLines=0":                      "tail_lines: 0",
		"follow=true&timestamps=1":         "follow: true timestamps: true",
		"limitBytes=5&stream=All":          "limit_bytes: 5",
		"sinceSeconds=10":                  "since {seconds: 990}",
		"sinceSeconds=9223372036854775807": "since {}",
		"sinceTime=1970-01-01T00:01:00Z":   "since {seconds: 60}",
	} {
		got, err := parse(query)
		require.NoError(t, err, query)
		wanted := &hostv1.ReadLogRequest{}
		require.NoError(t, prototext.Unmarshal([]byte(`uid: "uid-1" container: "main" `+want), wanted))
		assert.Equal(t, prototext.Format(wanted), prototext.Format(got))
	}
	for query, want := range map[string]string{
		"tailLines=-1": "tailLines", "limitBytes=0": "limitBytes", "follow=maybe": "follow", "sinceTime=noon": "sinceTime",
		"sinceSeconds=1&sinceTime=1970-01-01T00:01:00Z": "at most one", "stream=Stderr": "stderr",
	} {
		_, err := parse(query)
		assert.ErrorContains(t, err, want)
	}
}

func TestWhichRunALogShows(t *testing.T) {
	const subject, none = `container "main" in pod "web" `, `previous terminated container "main" in pod "web" not found`
	for report, want := range map[string][2]string{
		`running {}`: {"0", none},
		`running {} restart_count: 2 last_termination {run: 1}`:          {"2", "1"},
		`terminated {run: 2} restart_count: 2 last_termination {run: 1}`: {"2", "1"},
		`waiting {} restart_count: 2 last_termination {run: 2}`:          {"2", "2"},
		`waiting {reason: "ContainerCreating"}`:                          {subject + "is waiting to start: ContainerCreating", none},
		`waiting {reason: "ImagePullBackOff"}`:                           {subject + "is waiting to start: trying and failing to pull image", none},
	} {
		status := &podv1.Status{}
		require.NoError(t, prototext.Unmarshal([]byte(`containers {name: "main" `+report+`}`), status))
		pod := newBackend().pod
		pod.Status = podstatus.Compute(pod, podstatus.Observation{Status: status}, time.Now())
		for i, previous := range []bool{false, true} {
			run, err := logRun(pod, "main", previous)
			if err != nil {
				assert.EqualError(t, err, want[i], report)
			} else {
				assert.Equal(t, want[i], fmt.Sprint(run), report)
			}
		}
	}
}

func TestAFollowedLogFlowsAndEndsWithItsReader(t *testing.T) {
	f := serve(t, "")
	headersRead, ended := make(chan struct{}), make(chan struct{})
	f.readLog = func(ctx context.Context, out io.Writer) error {
		defer close(ended)
		<-headersRead
		_, err := io.WriteString(out, "line\n")
		<-ctx.Done()
		return err
	}
	_, body := f.open("/containerLogs/shop/web/main?follow=true", "admin", nil)
	close(headersRead)
	line := make([]byte, 5)
	_, err := io.ReadFull(body, line)
	require.NoError(t, err)
	assert.Equal(t, "line\n", string(line))
	require.NoError(t, body.Close())
	<-ended
}

func TestAFailedReadIsNeverSilent(t *testing.T) {
	f := serve(t, "")
	f.readLog = func(context.Context, io.Writer) error { return errors.New("host-1 is away") }
	code, text := f.get("/containerLogs/shop/web/main", "admin")
	assert.Equal(t, http.StatusInternalServerError, code)
	assert.Contains(t, text, "host-1 is away")
	_, text = f.get("/containerLogs/shop/web/main?follow=true", "admin")
	assert.Contains(t, text, "host-1 is away")
}
