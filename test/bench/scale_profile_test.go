//go:build e2e

package bench

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/vmpool/vmpool/internal/devcluster"
)

const pprofAddress = "127.0.0.1:6060"

var profileDir = flag.String("scale-profiles", "", "directory for profiles of the leader, if any are wanted")

// profileCPU saves a replica's profile of the time to come, in the background.
func (p *simulatedPool) profileCPU(name string, replica devcluster.Controller, length time.Duration) {
	if *profileDir == "" {
		return
	}
	var saving sync.WaitGroup
	saving.Go(func() { p.saveProfile(name, replica, fmt.Sprintf("profile?seconds=%.0f", length.Seconds())) })
	p.T.Cleanup(saving.Wait)
}

func (p *simulatedPool) saveProfile(name string, replica devcluster.Controller, kind string) {
	if *profileDir == "" {
		return
	}
	profile, err := p.Get(context.Background(), replica.Name, "http://"+pprofAddress+"/debug/pprof/"+kind)
	if err == nil {
		err = os.WriteFile(filepath.Join(*profileDir, fmt.Sprintf("%d-hosts-%s.pprof", p.hostCount, name)), []byte(profile), 0o644)
	}
	if err != nil {
		p.T.Logf("no profile %s: %v", name, err)
	}
}
