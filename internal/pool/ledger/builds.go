package ledger

import (
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
)

// BuildUse is what depends on one build, by the hosts' last word.
type BuildUse struct {
	// Hosts counts those that give it to new VMs.
	Hosts int
	// Outdated counts those of the running pods whose host gives new VMs another.
	Running, Outdated       int
	Hibernated, VMSnapshots int
}

// outdated is false while either build is unknown.
func (h *host) outdated(report *hostv1.PodReport) bool {
	own, current := report.GetBuild().GetBundle(), h.info.GetBuild().GetBundle()
	return own != "" && current != "" && own != current
}

// Outdated counts a host's pods that run on another build than it gives to new VMs.
func (l *Ledger) Outdated(name string) (pods int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if h := l.hosts[name]; h != nil {
		for _, report := range h.reports {
			if h.outdated(report) {
				pods++
			}
		}
	}
	return pods
}

// Builds returns every build that is in use, by its text.
func (l *Ledger) Builds() map[string]*BuildUse {
	l.mu.Lock()
	defer l.mu.Unlock()
	uses := map[string]*BuildUse{}
	of := func(build *snapshotv1.Build) *BuildUse {
		text := build.Text()
		if uses[text] == nil {
			uses[text] = &BuildUse{}
		}
		return uses[text]
	}
	running := map[string]bool{}
	for _, h := range l.hosts {
		of(h.info.GetBuild()).Hosts++
		for _, report := range h.reports {
			if report.GetBuild() == nil {
				continue
			}
			use := of(report.GetBuild())
			use.Running++
			if running[report.GetUid()] = true; h.outdated(report) {
				use.Outdated++
			}
		}
	}
	for _, copies := range l.snapshots.copies {
		var sample *hostv1.SnapshotReport
		for _, report := range copies {
			if sample.GetOrigin().GetBuild() == nil {
				sample = report
			}
		}
		// A pod that is falling asleep or has just woken has a snapshot too.
		if use := of(sample.GetOrigin().GetBuild()); sample.GetName().GetOwnerKind() == hostv1.SnapshotName_OWNER_KIND_VM_SNAPSHOT {
			use.VMSnapshots++
		} else if !running[sample.GetName().GetOwnerUid()] {
			use.Hibernated++
		}
	}
	delete(uses, "")
	return uses
}
