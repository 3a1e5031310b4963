package pods

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	hostv1 "github.com/vmpool/vmpool/api/host/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/pool/copies"
	"github.com/vmpool/vmpool/internal/pool/ledger"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/pooltest"
)

func TestTheNextStepOfASleep(t *testing.T) {
	type edit = func(*situation)
	now := time.Now()
	state := func(state hostv1.VMState) edit { return func(s *situation) { s.report.VmState = state } }
	var (
		saving = func(s *situation) {
			s.sleep, s.save.suspended = placement.Hibernation{Stage: placement.Saving, SnapshotID: "s"}, "s"
		}
		paused = func(s *situation) {
			saving(s)
			s.sleep.Manifest, s.save.copyingSince, s.copies.Holders = testManifest, now, []string{"a"}
			s.report.Suspension = &hostv1.Suspension{SnapshotId: "s", Outcome: &hostv1.Suspension_Manifest{Manifest: testManifest}}
		}
		asleep = func(s *situation) {
			s.sleep = placement.Hibernation{Stage: placement.Asleep, SnapshotID: "s", Manifest: testManifest}
			s.placed.Host, s.link, s.report = "", ledger.Absent, nil
		}
		waking = func(s *situation) {
			s.sleep, s.wantsSleep = placement.Hibernation{Stage: placement.Waking, SnapshotID: "s", Manifest: testManifest}, false
		}
		durable   = func(s *situation) { s.copies.Durable = true }
		withdrawn = func(s *situation) { s.wantsSleep = false }
		deleted   = func(s *situation) { s.pod.DeletionTimestamp = new(metav1.NewTime(now)) }
		unsaved   = func(s *situation) { deleted(s); s.unsaved = true }
		expired   = func(s *situation) {
			s.pod.Spec.ActiveDeadlineSeconds, s.pod.Status.StartTime = new(int64(1)), new(metav1.NewTime(now.Add(-time.Hour)))
		}
		hostGone   = func(s *situation) { s.link, s.report = ledger.Absent, nil }
		hostSilent = func(s *situation) { s.link, s.report = ledger.Unreachable, nil }
		cutOff     = func(s *situation) { hostSilent(s); s.lease.Silent = true }
		givenUp    = func(s *situation) { s.lease.Silent, s.lease.GivenUp = true, true }
		released   = func(s *situation) { s.sleep.Released = 1 }
		notThere   = func(s *situation) { s.report = nil }
		starting   = state(hostv1.VMState_VM_STATE_STARTING)
		down       = state(hostv1.VMState_VM_STATE_DOWN)
	)
	for name, test := range map[string]struct {
		edits []edit
		want  step
	}{
		"asked":                      {nil, beginSave},
		"asked while rebooting":      {[]edit{starting}, follow},
		"asked while being deleted":  {[]edit{deleted}, follow},
		"asked soon after a failure": {[]edit{func(s *situation) { s.save.retryAt = now.Add(time.Second) }}, follow},
		"asked while still paused":   {[]edit{paused, func(s *situation) { s.sleep = placement.Hibernation{} }}, follow},

		"saving":                           {[]edit{saving}, followSave},
		"saving on a silent host":          {[]edit{saving, withdrawn, hostSilent}, await},
		"saving on a removed host":         {[]edit{saving, hostGone}, giveUp},
		"too few copies":                   {[]edit{paused}, followSave},
		"enough copies":                    {[]edit{paused, durable}, commit},
		"enough, not yet confirmed":        {[]edit{paused, durable, func(s *situation) { s.save.suspended = "" }}, followSave},
		"enough, but resumed":              {[]edit{paused, durable, func(s *situation) { s.report.Suspension = nil }}, abandon},
		"enough, but withdrawn":            {[]edit{paused, durable, withdrawn}, abandon},
		"enough, but deleted":              {[]edit{paused, durable, deleted}, abandon},
		"enough, but past the deadline":    {[]edit{paused, durable, expired}, abandon},
		"withdrawn after the VM has died":  {[]edit{paused, durable, withdrawn, down}, commit},
		"over the cap":                     {[]edit{paused, func(s *situation) { s.copies = copies.Status{OverQuota: true, Why: "cap"} }}, abandon},
		"copies fail for a moment":         {[]edit{paused, func(s *situation) { s.save.failingSince = now }}, followSave},
		"copies keep failing":              {[]edit{paused, func(s *situation) { s.save.failingSince = now.Add(-failingPatience) }}, abandon},
		"copies fail, and the VM has died": {[]edit{paused, down, func(s *situation) { s.save.failingSince = now.Add(-time.Hour) }}, followSave},
		"copies take too long":             {[]edit{paused, func(s *situation) { s.save.copyingSince = now.Add(-copyPatience) }}, abandon},
		"host removed, copies elsewhere":   {[]edit{paused, durable, hostGone}, commit},
		"host removed, still copying":      {[]edit{paused, hostGone}, await},
		"host removed with the only copy":  {[]edit{paused, hostGone, func(s *situation) { s.copies.Holders = nil }}, giveUp},
		"given up before it was saved":     {[]edit{saving, hostSilent, givenUp}, giveUp},
		"given up, copies elsewhere":       {[]edit{paused, durable, hostSilent, givenUp}, commit},
		"given up and back, still paused":  {[]edit{paused, durable, givenUp}, commit},
		"given up and back, resumed":       {[]edit{paused, durable, givenUp, func(s *situation) { s.report.Suspension = nil }}, giveUp},

		"asleep":                   {[]edit{asleep}, rest},
		"asleep and asked to wake": {[]edit{asleep, withdrawn}, place},
		"asleep and deleted":       {[]edit{asleep, deleted}, cancel},
		"asleep and expired":       {[]edit{asleep, expired}, expire},
		"asleep, to be saved":      {[]edit{asleep, withdrawn, unsaved, expired}, rest},

		"waking":                              {[]edit{waking, notThere}, start},
		"waking, address contested":           {[]edit{waking, notThere, func(s *situation) { s.contested = true }}, start},
		"waking on a silent host":             {[]edit{waking, hostSilent}, await},
		"waking on a removed host":            {[]edit{waking, hostGone}, leaveHost},
		"waking on a host that is cut off":    {[]edit{waking, cutOff}, leaveHost},
		"waking on a host that is given up":   {[]edit{waking, starting, givenUp}, leaveHost},
		"restored and held":                   {[]edit{waking, starting, func(s *situation) { s.report.AwaitsRelease = true }}, release},
		"released on a host that is cut off":  {[]edit{waking, released, cutOff}, await},
		"released on a host that is given up": {[]edit{waking, released, durable, cutOff, givenUp}, giveUp},
		"released on a removed host":          {[]edit{waking, released, durable, hostGone}, giveUp},
		"released, and lost by its host":      {[]edit{waking, released, durable, notThere}, failLost},
		"released on an earlier host":         {[]edit{waking, released, notThere, func(s *situation) { s.placed.Generation = 2 }}, start},
		"being restored":                      {[]edit{waking, starting}, followRestore},
		"being restored and deleted":          {[]edit{waking, starting, deleted}, cancel},
		"being restored, to be saved":         {[]edit{waking, starting, unsaved}, followRestore},
		"not restored":                        {[]edit{waking, state(hostv1.VMState_VM_STATE_NOT_RESTORED)}, restoreElsewhere},
		"restored":                            {[]edit{waking}, awaken},
		"restored and ended":                  {[]edit{waking, state(hostv1.VMState_VM_STATE_GONE)}, finish},
	} {
		s := situation{
			pod: &corev1.Pod{Status: corev1.PodStatus{Phase: corev1.PodRunning}}, placed: placement.Placement{Host: "a", Generation: 1},
			link: ledger.Known, report: pooltest.RunningReport(&podv1.Pod{}, 1), wantsSleep: true, now: now,
		}
		for _, edit := range test.edits {
			edit(&s)
		}
		assert.Equal(t, test.want, decide(s), name)
	}
}

func TestPausesDoubleUpToALimit(t *testing.T) {
	for failures, want := range map[int]time.Duration{0: 5 * time.Second, 1: 10 * time.Second, 6: 5 * time.Minute, 1000: 5 * time.Minute} {
		assert.Equal(t, want, backOff(firstSavePause, lastSavePause, failures))
	}
}
