package devcluster

import (
	"errors"
	"fmt"
	"os"
	"regexp"

	"github.com/vmpool/vmpool/internal/failpoint"
)

var isStepName = regexp.MustCompile(`^[a-z][a-z0-9-]*$`).MatchString

func (c *Cluster) failpointEnv() string { return failpoint.Variable + "=" + c.Dir.path(failpointsDir) }

// Arm makes the next hostd or controller that reaches a step kill itself. It is started again as
// after any crash.
func (c *Cluster) Arm(step string) error {
	if c.state.Options.Helm {
		return errors.New("the chart's pods have no failpoints: start the cluster without --helm")
	}
	if !isStepName(step) {
		return fmt.Errorf("%q is no name of a step, such as %s", step, failpoint.SourceCommitted)
	}
	if err := os.MkdirAll(c.Dir.path(failpointsDir), 0o700); err != nil {
		return err
	}
	return os.WriteFile(c.Dir.path(failpointsDir, step), nil, 0o600)
}

// Armed reports whether nothing has died at a step since Arm.
func (c *Cluster) Armed(step string) bool {
	_, err := os.Stat(c.Dir.path(failpointsDir, step))
	return isStepName(step) && err == nil
}

// Disarm undoes Arm for every step.
func (c *Cluster) Disarm() error { return os.RemoveAll(c.Dir.path(failpointsDir)) }
