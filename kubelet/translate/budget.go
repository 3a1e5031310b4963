package translate

import podv1 "github.com/vmpool/vmpool/api/pod/v1"

const (
	maxResolvedBytes = 16 << 20
	tooLarge         = "a pod may have at most 16 MiB of environment, volume files and registry credentials"
	// entryBytes is what a variable or a file costs besides its name and content.
	entryBytes = 32
)

// budget bounds what a pod's references may pull in. It is charged as the description grows,
// since a short spec can name one large object many times, or double a variable at each step.
type budget struct{ spent int }

func (b *budget) afford(bytes int) bool {
	b.spent += bytes
	return !b.exhausted()
}

func (b *budget) exhausted() bool { return b.spent > maxResolvedBytes }

// shedEnvironment and shedFiles drop what was left incomplete. The rest of the description stays
// valid, so that a running pod whose sources have grown can still be stopped.
func (t *translator) shedEnvironment(containers []*podv1.Container) {
	if !t.budget.exhausted() {
		return
	}
	for _, container := range containers {
		container.Env, container.Command, container.Args, container.Mounts = nil, nil, nil, nil
		container.Image.Credentials, container.ConfigError = nil, tooLarge
	}
}

func (t *translator) shedFiles(volumes []*podv1.Volume) {
	if !t.budget.exhausted() {
		return
	}
	t.hold(reasonFailedMount, tooLarge)
	t.result.OverLimit = tooLarge
	for _, volume := range volumes {
		if volume.GetFiles() != nil {
			volume.Source = keepCurrent()
		}
	}
}
