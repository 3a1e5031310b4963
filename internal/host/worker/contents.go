package worker

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/host/podlog"
	"github.com/vmpool/vmpool/internal/host/records"
	"github.com/vmpool/vmpool/internal/host/snapshots"
	"github.com/vmpool/vmpool/snapshot"
)

const (
	savedPodFile    = "pod"
	savedPodVersion = 1
	// maxSavedPodBytes is what a guest's link would carry of the images' configuration.
	maxSavedPodBytes = 32 << 20
)

func savedLogFile(run podlog.Run) string { return fmt.Sprintf("logs/%s.%d", run.Container, run.Number) }

// moment is all that a snapshot is made of.
type moment struct {
	taken  time.Time
	status *podv1.Status
	images map[string]records.Image
	logs   podlog.Copies
	vm     Capture
}

func (m *moment) release() {
	m.vm.Close()
	m.logs.Close()
}

func (w *Worker) setPrevious(manifest snapshot.Digest) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.previous = manifest
}

// store puts a moment in the store, releases it, and returns its manifest.
func (w *Worker) store(ctx context.Context, lease *snapshot.Lease, m *moment, save *hostv1.Save) (none snapshot.Digest, err error) {
	defer m.release()
	w.mu.Lock()
	pod, previous, build := w.desired.Pod.Message, w.previous, w.build
	w.mu.Unlock()
	if previous != none && lease.Hold(previous) != nil {
		previous = none
	}
	vm, err := m.vm.Put(ctx, lease, previous)
	if err != nil {
		return none, fmt.Errorf("store the VM: %w", err)
	}
	manifest := &snapshotv1.Manifest{Kind: snapshotv1.Kind_KIND_POD, Files: vm.Files, Requires: vm.Requires, Origin: &snapshotv1.Origin{
		Namespace:   pod.Namespace,
		PodName:     pod.Name,
		PodUid:      pod.Uid,
		Taken:       timestamppb.New(m.taken),
		Platform:    vm.Platform,
		Machine:     pod.Machine,
		SpecDigests: save.SpecDigests,
		Build:       build,
	}}
	put := func(name string, content io.ReaderAt, size int64) error {
		file, err := lease.PutFile(ctx, snapshot.Input{Name: name, Size: size, Data: content})
		if err != nil {
			return fmt.Errorf("store %s: %w", name, err)
		}
		manifest.Files = append(manifest.Files, file)
		return nil
	}

	saved := &hostv1.SavedPod{Version: savedPodVersion, Status: m.status, Images: savedImages(m.images, m.vm.Images())}
	if saved.Disks, err = w.exportImages(ctx, lease, manifest, m.vm.Images()); err != nil {
		return none, err
	}
	for _, log := range m.logs {
		if err := put(savedLogFile(log.Run), log, log.Size); err != nil {
			return none, err
		}
		saved.Logs = append(saved.Logs, &hostv1.SavedLog{Container: log.Run.Container, Run: log.Run.Number, EndOffset: log.End})
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.Marshal(saved)
	if err == nil {
		err = put(savedPodFile, bytes.NewReader(encoded), int64(len(encoded)))
	}
	if err != nil {
		return none, err
	}
	digest, err := lease.Commit(manifest)
	if err == nil {
		w.setPrevious(digest)
	}
	return digest, err
}

// exportImages makes a manifest require image disks, and returns their IDs.
func (w *Worker) exportImages(ctx context.Context, lease *snapshot.Lease, manifest *snapshotv1.Manifest, paths []string) (ids []string, err error) {
	for _, path := range paths {
		image, err := w.env.Images.Export(ctx, lease, path)
		if err != nil {
			return nil, fmt.Errorf("store an image: %w", err)
		}
		manifest.Requires, ids = append(manifest.Requires, image), append(ids, image.Id)
	}
	return ids, nil
}

// savedImages leaves out an image that was never attached, which a restored pod pulls again.
func savedImages(images map[string]records.Image, disks []string) map[string]*hostv1.SavedImage {
	saved := map[string]*hostv1.SavedImage{}
	for container, image := range images {
		if disk := slices.Index(disks, image.DiskPath); disk >= 0 {
			saved[container] = &hostv1.SavedImage{
				Reference:  image.Reference,
				Name:       image.Name,
				Id:         image.ID,
				Disk:       uint32(disk),
				Filesystem: image.Filesystem,
				Config:     image.Config.Message,
				Run:        image.Run,
			}
		}
	}
	return saved
}

// checkOrigin says why a pod may not start from a snapshot.
func checkOrigin(pod *podv1.Pod, fork bool, origin *snapshotv1.Origin) error {
	size := func(m *podv1.Machine) string {
		return fmt.Sprintf("%d vCPUs, %d bytes of memory and %d of disk", m.GetVcpus(), m.GetMemoryBytes(), m.GetDiskBytes())
	}
	switch {
	case origin.GetNamespace() != pod.Namespace:
		return fmt.Errorf("it was not taken in namespace %s", pod.Namespace)
	case !fork && origin.PodUid != pod.Uid:
		return fmt.Errorf("it is of another pod, with UID %.80s", origin.PodUid)
	case size(origin.Machine) != size(pod.Machine):
		return fmt.Errorf("its VM has %s, and the pod's has %s", size(origin.Machine), size(pod.Machine))
	case fork && origin.Machine.GetDiskBoot() != nil:
		return errors.New("it is of a full VM, which cannot be forked")
	case !proto.Equal(origin.Machine.GetDiskBoot(), pod.Machine.GetDiskBoot()):
		return errors.New("its VM was booted with another boot, firmware, os-profile or ssh-user annotation than the pod has")
	default:
		return nil
	}
}

// loaded is a snapshot whose images and logs are in place.
type loaded struct {
	origin string
	status *podv1.Status
	images map[string]records.Image
	vm     Restoration
}

// load may be repeated. It trusts a snapshot no more than the guest that it was taken of.
func (w *Worker) load(ctx context.Context, contents *snapshots.Contents) (loaded, error) {
	desired := w.Desired()
	pod, manifest := desired.Pod.Message, contents.Manifest
	if err := checkOrigin(pod, desired.Restore.Fork, manifest.Origin); err != nil {
		return loaded{}, err
	}
	saved, err := readSavedPod(contents)
	if err != nil {
		return loaded{}, err
	}
	l := loaded{
		origin: manifest.Origin.PodName,
		status: boundStatus(pod, &podv1.Status{Phase: podv1.Phase_PHASE_PENDING}, saved.Status),
		vm:     Restoration{Manifest: contents.Digest, Fork: desired.Restore.Fork},
	}
	if l.vm.Images, err = w.importImages(ctx, manifest, saved.Disks); err != nil {
		return loaded{}, err
	}
	l.images = loadedImages(pod, saved.Images, l.vm.Images)
	if err := w.loadLogs(contents, saved.Logs, keptRuns(l.status)); err != nil {
		return loaded{}, fmt.Errorf("unpack the logs: %w", err)
	}
	return l, nil
}

// importImages returns the paths of the image disks with these IDs.
func (w *Worker) importImages(ctx context.Context, manifest *snapshotv1.Manifest, ids []string) (paths []string, err error) {
	for _, id := range ids {
		i := slices.IndexFunc(manifest.Requires, func(d *snapshotv1.Dependency) bool { return d.Kind == snapshotv1.Kind_KIND_IMAGE && d.Id == id })
		if i < 0 {
			return nil, fmt.Errorf("it lacks the image disk %.80q", id)
		}
		path, err := w.env.Images.Import(ctx, w.uid, manifest.Requires[i])
		if err != nil {
			return nil, fmt.Errorf("unpack an image: %w", err)
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func loadedImages(pod *podv1.Pod, saved map[string]*hostv1.SavedImage, disks []string) map[string]records.Image {
	images := map[string]records.Image{}
	for container, image := range saved {
		if hasContainer(pod, container) && int64(image.GetDisk()) < int64(len(disks)) {
			images[container] = records.Image{
				Reference:  image.GetReference(),
				Name:       image.GetName(),
				ID:         image.GetId(),
				DiskPath:   disks[image.GetDisk()],
				Filesystem: image.GetFilesystem(),
				Config:     records.WireOf(image.GetConfig()),
				Run:        image.GetRun(),
			}
		}
	}
	return images
}

func readSavedPod(contents *snapshots.Contents) (*hostv1.SavedPod, error) {
	file, err := contents.Open(savedPodFile)
	if err != nil {
		return nil, err
	}
	if file.Size() > maxSavedPodBytes {
		return nil, fmt.Errorf("its record of the pod takes %d bytes, and the limit is %dMi", file.Size(), maxSavedPodBytes>>20)
	}
	saved := &hostv1.SavedPod{}
	encoded, err := io.ReadAll(file)
	if err == nil {
		err = proto.Unmarshal(encoded, saved)
	}
	if err != nil {
		return nil, fmt.Errorf("read its record of the pod: %w", err)
	}
	return saved, checkSavedPod(saved)
}

func checkSavedPod(saved *hostv1.SavedPod) error {
	switch {
	case saved.Version != savedPodVersion:
		return fmt.Errorf("its record of the pod has version %d, and this hostd reads %d", saved.Version, savedPodVersion)
	case saved.Status == nil || saved.Status.Phase.IsTerminal():
		return fmt.Errorf("its pod is in phase %v", saved.Status.GetPhase())
	default:
		return nil
	}
}

func (w *Worker) loadLogs(contents *snapshots.Contents, logs []*hostv1.SavedLog, runs []keptRun) error {
	if err := w.logs.Remove(); err != nil {
		return err
	}
	for _, run := range runs {
		i := slices.IndexFunc(logs, func(log *hostv1.SavedLog) bool { return log.Container == run.Container && log.Run == run.Number })
		if i < 0 {
			continue
		}
		file, err := contents.Open(savedLogFile(run.Run))
		if err == nil {
			err = w.logs.Load(run.Run, file, logs[i].EndOffset)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// ReadSavedLog writes the text of one run's log in a snapshot.
func ReadSavedLog(ctx context.Context, contents *snapshots.Contents, run podlog.Run, options podlog.ReadOptions, out io.Writer) error {
	name := savedLogFile(run)
	if !slices.ContainsFunc(contents.Manifest.Files, func(file *snapshotv1.File) bool { return file.Name == name }) {
		return fmt.Errorf("%w: the snapshot has no run %d of container %.80q", podlog.ErrNotFound, run.Number, run.Container)
	}
	file, err := contents.Open(name)
	if err != nil {
		return err
	}
	return podlog.ReadCopy(ctx, file, file.Size(), options, out)
}
