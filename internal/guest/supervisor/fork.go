package supervisor

import (
	"fmt"
	"slices"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guest/volume"
)

// validateFork returns the fork's volumes by the names of the original's.
func validateFork(fork, original *podv1.Pod) (map[string]*podv1.Volume, error) {
	if err := validate(fork, nil); err != nil {
		return nil, err
	}
	if has, had := lastingContainers(fork), lastingContainers(original); !slices.Equal(has, had) {
		return nil, fmt.Errorf("it has the containers %q, and not %q", has, had)
	}
	return volume.Match(original, fork)
}

func lastingContainers(pod *podv1.Pod) (names []string) {
	for _, spec := range pod.Containers {
		if !isEphemeral(spec) {
			names = append(names, spec.Name)
		}
	}
	slices.Sort(names)
	return names
}

func isEphemeral(spec *podv1.Container) bool {
	return spec.Kind == podv1.ContainerKind_CONTAINER_KIND_EPHEMERAL
}

// beginFork does the part of a fork that can't fail.
func (s *Supervisor) beginFork(original *podv1.Pod, heirs map[string]*podv1.Volume) {
	s.forking = true
	s.state.Fork(original)
	s.runtime.Volumes.Bequeath(heirs)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = nil
	for name, runs := range s.runs {
		newest := runs[len(runs)-1]
		if !isEphemeral(newest.spec) {
			newest.stopping.Store(s.state.Container(name).Run.Stop != nil)
			continue
		}
		newest.disowned = true
		newest.container.Kill()
		newest.container.Log.Discard()
		delete(s.runs, name)
	}
}

func (s *Supervisor) completeFork(renewVM func(fork bool) error) error {
	pod := s.current.Pod
	if err := renewVM(true); err != nil {
		return err
	}
	if err := s.runtime.Volumes.Settle(); err != nil {
		return err
	}
	if err := s.setUp(pod); err != nil {
		return err
	}
	for _, spec := range pod.Containers {
		if r := s.newest(spec.Name); r != nil {
			if err := r.container.Adopt(pod, spec); err != nil {
				return err
			}
		}
	}
	s.forking = false
	return nil
}
