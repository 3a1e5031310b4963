package webhook

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
	"sigs.k8s.io/yaml"
)

const (
	poolToleration = `{key: virtual-kubelet.io/provider, operator: Equal, value: vmpool, effect: NoSchedule}`
	notReady       = `{key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute`
	unreachable    = `{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute`
	allTolerations = `tolerations: [` + poolToleration + `, ` + notReady + `}, ` + unreachable + `}]`
)

func post(mutate mutation, body string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	reviews := prometheus.NewCounterVec(prometheus.CounterOpts{Name: "reviews"}, []string{"result"})
	reviewer{"a", nil, mutate, reviews}.ServeHTTP(response, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body)))
	return response
}

func review(t *testing.T, mutate mutation, pod []byte) *admissionv1.AdmissionResponse {
	response := post(mutate, fmt.Sprintf(`{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview",
		"request": {"uid": "1", "operation": "CREATE", "resource": {"resource": "pods"}, "object": %s}}`, pod))
	var answer admissionv1.AdmissionReview
	require.NoError(t, json.Unmarshal(response.Body.Bytes(), &answer))
	require.Equal(t, "AdmissionReview", answer.Kind)
	require.EqualValues(t, "1", answer.Response.UID)
	return answer.Response
}

func podJSON(t *testing.T, spec string) []byte {
	require.NoError(t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &corev1.PodSpec{}))
	pod, err := yaml.YAMLToJSON([]byte("spec: {" + spec + "}"))
	require.NoError(t, err)
	return pod
}

func TestMutations(t *testing.T) {
	const selects = `nodeSelector: {vmpool.io/pool: a}, `
	for _, test := range []struct {
		mutate        mutation
		before, after string
	}{
		{sendToPool, ``, selects + allTolerations},
		{sendToPool, `nodeName: vmpool-a, runtimeClassName: vmpool-a, nodeSelector: {zone: x}`,
			`nodeName: vmpool-a, runtimeClassName: vmpool-a, nodeSelector: {zone: x, vmpool.io/pool: a}, ` + allTolerations},
		{sendToPool, `tolerations: [{operator: Exists}]`, selects + `tolerations: [{operator: Exists}]`},
		{sendToPool, `tolerations: [` + notReady + `, tolerationSeconds: 300}, ` + unreachable + `, tolerationSeconds: 20}]`,
			selects + `tolerations: [` + unreachable + `, tolerationSeconds: 20}, ` + poolToleration + `, ` + notReady + `}]`},
		{completeSelector, selects, selects + allTolerations},
		{completeSelector, `nodeSelector: {vmpool.io/pool: b}`, `nodeSelector: {vmpool.io/pool: b}`},
		{completeSelector, ``, ``},
	} {
		pod := podJSON(t, test.before)
		response := review(t, test.mutate, pod)
		require.True(t, response.Allowed)
		if response.Patch != nil {
			patch, err := jsonpatch.DecodePatch(response.Patch)
			require.NoError(t, err)
			pod, err = patch.Apply(pod)
			require.NoError(t, err)
		}
		assert.JSONEq(t, string(podJSON(t, test.after)), string(pod))
		assert.Nil(t, review(t, test.mutate, pod).Patch, "a second call changes nothing")
	}
}

func TestALabelledNamespaceRefusesPodsThatAimElsewhere(t *testing.T) {
	for spec, field := range map[string]string{
		`nodeName: node-1`:                  "spec.nodeName",
		`runtimeClassName: gvisor`:          "spec.runtimeClassName",
		`nodeSelector: {vmpool.io/pool: b}`: "spec.nodeSelector[vmpool.io/pool]",
	} {
		response := review(t, sendToPool, podJSON(t, spec))
		assert.False(t, response.Allowed)
		assert.Contains(t, response.Result.Message, field)
	}
	assert.False(t, review(t, sendToPool, []byte(`{"spec": 1}`)).Allowed)
}

func TestMalformedReviewsAreRefused(t *testing.T) {
	for _, body := range []string{"", "{", `{"apiVersion": "admission.k8s.io/v1"}`, `{"apiVersion": "admission.k8s.io/v2", "request": {}}`} {
		assert.Equal(t, http.StatusBadRequest, post(sendToPool, body).Code, body)
	}
}

func TestTheCABundleIsFilledInAndRestored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blank := func(name string) *registrationv1.MutatingWebhookConfiguration {
			return &registrationv1.MutatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: name}, Webhooks: make([]registrationv1.MutatingWebhook, 2)}
		}
		client := fake.NewSimpleClientset(blank("vmpool-a"), blank("vmpool-b"))
		configurations := client.AdmissionregistrationV1().MutatingWebhookConfigurations()
		bundles := func(name string) string {
			synctest.Wait()
			configuration, err := configurations.Get(t.Context(), name, metav1.GetOptions{})
			require.NoError(t, err)
			return fmt.Sprintf("%s,%s", configuration.Webhooks[0].ClientConfig.CABundle, configuration.Webhooks[1].ClientConfig.CABundle)
		}
		go keepCABundle(t.Context(), Config{Client: client, Pool: "a", CABundle: []byte("ca"), Logger: slog.New(slog.DiscardHandler)})
		assert.Equal(t, "ca,ca", bundles("vmpool-a"))
		assert.Equal(t, ",", bundles("vmpool-b"))

		_, err := configurations.Update(t.Context(), blank("vmpool-a"), metav1.UpdateOptions{})
		require.NoError(t, err)
		assert.Equal(t, "ca,ca", bundles("vmpool-a"))
	})
}
