package qemu

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/bundle"
)

var errSeen = errors.New("a status has been seen")

// rehearse takes the guest once through all that a pod's start will ask of it.
func (vm *VM) rehearse(ctx context.Context) error {
	session, err := vm.Connect(ctx)
	if err != nil {
		return err
	}
	defer vm.endSession()
	if err := session.Rehearse(ctx, &guestv1.Rehearse{Prepare: vm.standInPreparation(), Sync: standInPod(vm.ModulesDisk())}); err != nil {
		return err
	}
	// The pod's session will be one that follows another.
	if session, err = vm.Connect(ctx); err != nil {
		return err
	}
	if _, err := session.Hello(ctx); err != nil {
		return err
	}
	if err := session.Watch(ctx, func(*guestv1.Update) error { return errSeen }); !errors.Is(err, errSeen) {
		return err
	}
	return nil
}

const standIn = "stand-in"

func (vm *VM) standInPreparation() *guestv1.Prepare {
	return &guestv1.Prepare{
		Now: timestamppb.Now(), RandomSeed: []byte(rand.Text() + rand.Text()), Hostname: standIn,
		WritableDisk: vm.WritableDisk(), ModulesDisk: vm.ModulesDisk(),
	}
}

// standInPod has what nearly every pod has: a token's volume, an environment and DNS settings.
func standInPod(image *guestv1.Disk) *guestv1.Sync {
	pod := &podv1.Pod{
		Uid: standIn, Namespace: standIn, Name: standIn,
		RestartPolicy: podv1.RestartPolicy_RESTART_POLICY_NEVER, GracePeriod: durationpb.New(time.Second),
		Network: &podv1.Network{
			Hostname: standIn, HostsFile: "127.0.0.1\tlocalhost\n",
			Resolver: &podv1.Resolver{Nameservers: []string{"127.0.0.1"}, Searches: []string{"invalid"}, Options: []string{"ndots:5"}},
		},
		Volumes: []*podv1.Volume{{Name: standIn, Source: &podv1.Volume_Files{Files: &podv1.Files{
			Files: []*podv1.File{{Path: "token", Content: []byte(standIn), Mode: 0o644}},
		}}}},
		Containers: []*podv1.Container{{
			Name: standIn, Kind: podv1.ContainerKind_CONTAINER_KIND_REGULAR, Image: &podv1.Image{Reference: standIn},
			Command: []string{bundle.StandInProgram}, Env: []*podv1.EnvVar{{Name: "NAME", Value: []byte(standIn)}},
			Mounts: []*podv1.Mount{{Volume: standIn, Path: "/var/run/secrets/" + standIn, ReadOnly: true}},
			Limits: &podv1.Limits{MilliCpuRequest: 1000, MemoryBytes: 16 * mib}, Security: &podv1.Security{},
			TerminationMessagePath: "/dev/termination-log",
		}},
	}
	return &guestv1.Sync{Pod: pod, Images: map[string]*guestv1.ContainerImage{standIn: {
		Reference: standIn,
		Outcome:   &guestv1.ContainerImage_Disk{Disk: &guestv1.ImageDisk{Disk: image, Name: standIn, Id: standIn, Config: &guestv1.ImageConfig{Env: []string{"PATH=/bin"}}}},
	}}}
}
