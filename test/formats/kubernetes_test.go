package formats

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/api/v1alpha1"
	"github.com/vmpool/vmpool/internal/pool/enrolment"
	"github.com/vmpool/vmpool/internal/pool/fit"
	"github.com/vmpool/vmpool/internal/pool/placement"
	"github.com/vmpool/vmpool/internal/pool/snapshots"
	"github.com/vmpool/vmpool/kubelet/podspec"
)

// read fails for a field that T has no place for.
func read[T any](t *testing.T, name string) (value *T) {
	content, err := os.ReadFile(filepath.Join("testdata/v1", name))
	require.NoError(t, err)
	decoder := json.NewDecoder(strings.NewReader(string(content)))
	decoder.DisallowUnknownFields()
	require.NoError(t, decoder.Decode(&value))
	return value
}

type podRecords struct {
	placement.Placement
	Sleep placement.Hibernation
	Move  placement.Move
}

var (
	v1Address, v1Manifest = netip.MustParseAddr("10.208.0.5"), "sha256:" + strings.Repeat("ab", 32)
	v1Placed              = placement.Placement{Host: "host-1", Generation: 3, Address: v1Address}
	v1Artifact            = "registry.test:5000/snapshots@" + v1Manifest
	v1Pods                = map[string]podRecords{
		"running":   {Placement: v1Placed, Move: placement.Move{Generation: 3}},
		"withdrawn": {Placement: placement.Placement{Generation: 2}},
		"moving":    {Placement: v1Placed, Move: placement.Move{From: "host-1", To: "host-2", Generation: 4}},
		"saving":    {Placement: v1Placed, Sleep: placement.Hibernation{Stage: placement.Saving, SnapshotID: "s-1"}},
		"asleep": {Placement: placement.Placement{Generation: 2}, Sleep: placement.Hibernation{
			Stage: placement.Asleep, SnapshotID: "s-1", Manifest: v1Manifest, Artifact: v1Artifact, Holders: []string{"host-1", "host-2"}, Address: v1Address,
		}},
		"waking": {Placement: v1Placed, Sleep: placement.Hibernation{Stage: placement.Waking, SnapshotID: "s-1", Manifest: v1Manifest, Released: 3, Address: v1Address}},
	}
)

func TestConditionsOfVersion1AreRead(t *testing.T) {
	statuses := read[map[string]corev1.PodStatus](t, "pod-statuses.json")
	got := map[string]podRecords{}
	for name, status := range *statuses {
		pod := &corev1.Pod{Status: status}
		placed, err := placement.Of(pod)
		require.NoError(t, err, name)
		sleep, err := placement.HibernationOf(pod)
		require.NoError(t, err, name)
		move, err := placement.MoveOf(pod)
		require.NoError(t, err, name)
		got[name] = podRecords{placed, sleep, move}
	}
	assert.Equal(t, v1Pods, got)
}

// The digests are of Kubernetes' own types in JSON, which a newer k8s.io/api could encode anew.
func TestAPodStillForksFromASnapshotOfVersion1(t *testing.T) {
	pod := read[corev1.Pod](t, "pod.json")
	digests := read[map[string]string](t, "spec-digests.json")
	assert.NoError(t, podspec.CheckFork(pod, *digests))
}

func TestHostRulesOfVersion1AreRead(t *testing.T) {
	pod := read[corev1.Pod](t, "pod.json")
	request, err := fit.Requester{}.Request(pod)
	require.NoError(t, err)
	rules := request.Pod.Rules
	require.Len(t, rules.Affinity, 1)
	require.Len(t, rules.Spreads, 1)
	assert.Equal(t, "rack app=db", rules.Affinity[0].Key+" "+rules.Affinity[0].Pods.String())
	assert.Equal(t, "zone", rules.Spreads[0].Key)

	pod.Annotations[api.AnnotationHostRules] = `{"version": 2, "another": "shape"}`
	_, err = fit.Requester{}.Request(pod)
	assert.ErrorContains(t, err, "its version is 2")
}

func TestCustomResourcesOfVersion1KeepEveryField(t *testing.T) {
	host := read[v1alpha1.VMHost](t, "vmhost.json")
	assert.Equal(t, v1alpha1.Enrolment{KeyFingerprint: "sha256:aa", Address: "192.0.2.1", APIPort: 7443, GossipPort: 7947, KeeperPort: 7446, NodeName: "node-1"}, host.Spec.Enrolment)
	assert.Equal(t, &v1alpha1.HostLease{State: v1alpha1.LeaseRevoked, Terms: []v1alpha1.LeaseTerms{{
		Serial: 1767323045, Seconds: 20, Witnesses: []v1alpha1.LeaseWitness{{Name: "host-2", Address: "192.0.2.2:7446", KeyFingerprint: "sha256:bb"}},
	}}}, host.Status.Lease)
	saved := read[v1alpha1.VMSnapshot](t, "vmsnapshot.json").Status
	assert.Equal(t, []string{"default", "s-1", v1Manifest, v1Artifact}, []string{saved.Pool, saved.ID, saved.Manifest, saved.Artifact})
}

// The keys in the fixture were made for this test.
func TestSecretsOfVersion1AreRead(t *testing.T) {
	const namespace, pool = "vmpool-system", "default"
	secrets := read[corev1.SecretList](t, "secrets.json")
	kube := fake.NewSimpleClientset(secrets)
	keys, err := enrolment.LoadKeys(t.Context(), kube, namespace, pool)
	require.NoError(t, err)
	assert.Equal(t, secrets.Items[0].Data["gossip-key"], keys.GossipKey())
	assert.Equal(t, secrets.Items[0].Data["ca.crt"], keys.CAPEM())
	assert.Equal(t, "sha256:e865a0945c72d22412d3d866b6f54be3456c9863f29e2100122dc82e25af27cd", keys.CAFingerprint(), "hosts' settings have this")
	key, err := snapshots.LoadKey(t.Context(), kube.CoreV1().Secrets(namespace), pool, "")
	require.NoError(t, err)
	assert.Equal(t, secrets.Items[1].Data["key"], key)

	secrets.Items[0].Data["version"] = []byte("2")
	kube = fake.NewSimpleClientset(secrets)
	_, err = enrolment.LoadKeys(t.Context(), kube, namespace, pool)
	assert.ErrorContains(t, err, `its format is version "2"`)
	assert.Len(t, kube.Actions(), 1, "it is only read")
}
