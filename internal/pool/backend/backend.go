// Package backend takes the kubelet API's calls to the hosts. Reading needs no epoch, so a standby
// can serve a call that reaches it during a failover.
package backend

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/hostclient"
	"github.com/vmpool/vmpool/internal/pool/fleet"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/podcache"
	"github.com/vmpool/vmpool/internal/pool/vmhosts"
	"github.com/vmpool/vmpool/kubelet/server"
)

// usageCalls is how many hosts are asked for their usage at a time.
const usageCalls = 256

// Backend implements server.Backend.
type Backend struct {
	*podcache.Cache
	Hosts  *vmhosts.Informer
	Fleet  *fleet.Fleet
	Logger *slog.Logger
}

func (b Backend) hostOf(pod *corev1.Pod) (*hostclient.Client, error) {
	placed, err := placement.Of(pod)
	if err != nil {
		return nil, err
	}
	if !placed.Placed() {
		return nil, fmt.Errorf("pod %s/%s has no host", pod.Namespace, pod.Name)
	}
	return b.Fleet.Client(placed.Host)
}

// ReadLog copies a container's log from the pod's host, or from the snapshot of a sleeping pod.
func (b Backend) ReadLog(ctx context.Context, pod *corev1.Pod, request *hostv1.ReadLogRequest, out io.Writer) error {
	record, err := placement.HibernationOf(pod)
	if err != nil {
		return err
	}
	if record.Stage.Saved() {
		watched := &watchedWriter{Writer: out}
		// A waking pod may be awake by now, and its snapshot gone.
		if err := readSavedLog(ctx, b.readLogOn, record, request, watched); err == nil || watched.used || record.Stage == placement.Asleep {
			return err
		}
	}
	return readAcrossMoves(ctx, b.readPieces, pod, func() *corev1.Pod { return b.ByUID(pod.UID) }, request, out)
}

func (b Backend) readPieces(ctx context.Context, pod *corev1.Pod, request *hostv1.ReadLogRequest, receive func(*hostv1.ReadLogResponse) error) error {
	host, err := b.hostOf(pod)
	if err != nil {
		return err
	}
	return host.ReadLogPieces(ctx, request, receive)
}

func (b Backend) readLogOn(ctx context.Context, host string, request *hostv1.ReadLogRequest, out io.Writer) error {
	client, err := b.Fleet.Client(host)
	if err != nil {
		return err
	}
	return client.ReadLog(ctx, request, out)
}

// OpenStream connects to something inside the pod.
func (b Backend) OpenStream(ctx context.Context, pod *corev1.Pod, target *podv1.StreamTarget) (server.Stream, error) {
	if err := checkAwake(pod); err != nil {
		return nil, err
	}
	host, err := b.hostOf(pod)
	if err != nil {
		return nil, err
	}
	stream, err := host.OpenStream(ctx, string(pod.UID), target)
	if err != nil {
		return nil, err
	}
	return stream, nil
}

// Usage asks every host, and leaves out those that fail.
func (b Backend) Usage(ctx context.Context) map[string]*hostv1.ReadUsageResponse {
	var mu sync.Mutex
	usage := map[string]*hostv1.ReadUsageResponse{}
	var calls errgroup.Group
	calls.SetLimit(usageCalls)
	for _, host := range b.Hosts.List() {
		calls.Go(func() error {
			reply, err := b.usageOf(ctx, host.Name)
			if err != nil {
				return fmt.Errorf("host %s: %w", host.Name, err)
			}
			mu.Lock()
			defer mu.Unlock()
			usage[host.Name] = reply
			return nil
		})
	}
	if err := calls.Wait(); err != nil {
		b.Logger.Debug("Some hosts are left out of the usage", "first", err)
	}
	return usage
}

func (b Backend) usageOf(ctx context.Context, host string) (*hostv1.ReadUsageResponse, error) {
	client, err := b.Fleet.Client(host)
	if err != nil {
		return nil, err
	}
	return client.ReadUsage(ctx)
}
