package placement

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/vmpool/vmpool/api"
	hostv1 "github.com/vmpool/vmpool/api/host/v1"
)

// Stage is how far a pod is in its sleep. The values are reasons of the Hibernated condition, and
// also the format's version: a record in another form must have another reason.
type Stage string

const (
	// Awake is a pod that depends on no snapshot.
	Awake Stage = ""
	// Saving is a pod whose VM may be paused for a snapshot that is not yet durable.
	Saving Stage = "Saving"
	// Asleep is a pod that exists only as its snapshot. It has an address and no host.
	Asleep Stage = "Hibernated"
	// Waking is a pod that is placed, and whose host has not yet said that it runs.
	Waking Stage = "Waking"
)

// Reasons of the Hibernated condition of a pod that is awake.
const (
	ReasonAwake      = "Awake"
	ReasonNotRunning = "NotRunning"
	ReasonSaveFailed = "SaveFailed"
)

// Hibernation is the record in a pod's Hibernated condition. The snapshot that it names must be kept.
type Hibernation struct {
	Stage      Stage
	SnapshotID string
	// Manifest is empty while the host is still saving. From then on the VM is paused or gone.
	Manifest string
	// Released is the generation of a Waking pod's placement once its host may let it run. Until
	// then the snapshot is all of the pod.
	Released uint64
	// Artifact is the snapshot's reference in a registry. It and Holders may lag behind.
	Artifact string
	Holders  []string
	// Address is the one that a pod keeps while it is Asleep or Waking.
	Address netip.Addr
}

var hibernatedMessage = regexp.MustCompile(`\[snapshot ([a-z0-9-]{1,128})(?:, manifest (sha256:[0-9a-f]{64})(?:, released ([0-9]{1,18}))?(?:, artifact (\S+))?(?:, on ([^\[\]]+))?)?\]$`)

// HibernationOf reads a pod's record. A pod that has ended has none.
func HibernationOf(pod *corev1.Pod) (Hibernation, error) {
	condition := conditionOf(pod, api.ConditionHibernated)
	if condition == nil || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed {
		return Hibernation{}, nil
	}
	switch condition.Reason {
	case ReasonAwake, ReasonNotRunning, ReasonSaveFailed:
		return Hibernation{}, nil
	}
	stage, match := Stage(condition.Reason), hibernatedMessage.FindStringSubmatch(condition.Message)
	if stage != Saving && !stage.Saved() || match == nil || stage.Saved() && match[2] == "" {
		return Hibernation{}, fmt.Errorf("this version cannot read the condition %s (%s: %q)", api.ConditionHibernated, condition.Reason, condition.Message)
	}
	record := Hibernation{Stage: stage, SnapshotID: match[1], Manifest: match[2], Released: number(match[3]), Artifact: match[4]}
	if match[5] != "" {
		record.Holders = strings.Fields(match[5])
	}
	if stage.Saved() {
		var err error
		if record.Address, err = netip.ParseAddr(pod.Status.PodIP); err != nil || !record.Address.Is4() {
			return Hibernation{}, fmt.Errorf("the pod is hibernated, but its podIP %q is no IPv4 address", pod.Status.PodIP)
		}
	}
	return record, nil
}

// Saved reports whether the snapshot, and not a VM, is what the pod goes on from.
func (s Stage) Saved() bool { return s == Asleep || s == Waking }

// Name is what hosts call the pod's snapshot.
func (h Hibernation) Name(pod *corev1.Pod) *hostv1.SnapshotName {
	return &hostv1.SnapshotName{
		Id: h.SnapshotID, OwnerKind: hostv1.SnapshotName_OWNER_KIND_POD,
		Namespace: pod.Namespace, OwnerName: pod.Name, OwnerUid: string(pod.UID),
	}
}

// Condition writes the record of a pod that is not Awake, after a remark for people. While the pod
// wakes it is Unknown, so that a wait for either True or False ends only once that is so.
func (h Hibernation) Condition(remark string) corev1.PodCondition {
	record := "snapshot " + h.SnapshotID
	if h.Manifest != "" {
		record += ", manifest " + h.Manifest
		if h.Released > 0 {
			record += fmt.Sprintf(", released %d", h.Released)
		}
		if h.Artifact != "" {
			record += ", artifact " + h.Artifact
		}
		if len(h.Holders) > 0 {
			record += ", on " + strings.Join(h.Holders, " ")
		}
	}
	status := map[Stage]corev1.ConditionStatus{Saving: corev1.ConditionFalse, Asleep: corev1.ConditionTrue, Waking: corev1.ConditionUnknown}
	return corev1.PodCondition{Type: api.ConditionHibernated, Status: status[h.Stage], Reason: string(h.Stage), Message: remark + " [" + record + "]"}
}

// NotHibernated is the condition of a pod that is Awake, for one of the reasons above.
func NotHibernated(reason, message string) corev1.PodCondition {
	return corev1.PodCondition{Type: api.ConditionHibernated, Status: corev1.ConditionFalse, Reason: reason, Message: message}
}

// HibernatedConditionOf returns the pod's Hibernated condition, or nil.
func HibernatedConditionOf(pod *corev1.Pod) *corev1.PodCondition {
	return conditionOf(pod, api.ConditionHibernated)
}
