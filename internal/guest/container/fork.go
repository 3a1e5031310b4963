package container

import (
	"fmt"
	"log/slog"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

// Adopt makes a running container a fork's, once the fork's volumes are in place: its subPath
// mounts get their files, and later execs its environment. Like Start, it is for one goroutine.
func (c *Container) Adopt(pod *podv1.Pod, spec *podv1.Container) error {
	for _, mount := range spec.Mounts {
		if excerpt := c.excerpts[mount.Path]; excerpt != nil {
			if err := c.runtime.Volumes.Rewrite(excerpt, mount, pod.FsGroup); err != nil {
				return fmt.Errorf("renew %s in container %q: %w", mount.Path, spec.Name, err)
			}
		}
	}
	renewed := *c.config.Load()
	renewed.env = environment(spec, renewed.image, pod.GetNetwork().GetHostname(), renewed.home)
	c.config.Store(&renewed)
	return nil
}

func (c *Container) removeExcerpts() {
	for _, excerpt := range c.excerpts {
		if err := excerpt.Remove(); err != nil {
			slog.Warn("could not remove the files of a subPath", "container", c.spec.Name, "error", err)
		}
	}
}
