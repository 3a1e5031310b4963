// Package webhook is the mutating admission webhook that sends pods to a pool.
//
// It has two paths, so that they can fail differently. /namespace is called for namespaces with
// the pool's label and must fail closed. /selector is called for pods elsewhere that select the
// pool's label, and may be skipped in an outage.
package webhook

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vmpool/vmpool/api"
)

const (
	// maxReviewBytes holds the largest object that the API server accepts, with room to spare.
	maxReviewBytes = 7 << 20
	requestTimeout = 30 * time.Second
	drainTimeout   = 3 * time.Second
)

// Config is what the webhook needs.
type Config struct {
	Client kubernetes.Interface
	Pool   string
	// NodeLabels are those of the pool's Node. A topology key that is not among them is about hosts.
	NodeLabels map[string]string
	// CABundle verifies the serving certificate. It is kept in the pool's webhook configuration.
	CABundle       []byte
	GetCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)
	Logger         *slog.Logger
	Registerer     prometheus.Registerer
}

// Serve answers admission reviews over TLS until ctx ends.
func Serve(ctx context.Context, listener net.Listener, config Config) error {
	config.Logger = cmp.Or(config.Logger, slog.Default())
	reviews := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "vmpool_webhook_reviews_total",
		Help: "Admission reviews of pods, by result: mutated, unchanged or denied.",
	}, []string{"result"})
	if config.Registerer != nil {
		if err := config.Registerer.Register(reviews); err != nil {
			return fmt.Errorf("register the webhook's metrics: %w", err)
		}
	}
	mux := http.NewServeMux()
	mux.Handle("POST /namespace", reviewer{config.Pool, config.NodeLabels, sendToPool, reviews})
	mux.Handle("POST /selector", reviewer{config.Pool, config.NodeLabels, completeSelector, reviews})
	server := &http.Server{
		Handler:      mux,
		TLSConfig:    &tls.Config{MinVersion: tls.VersionTLS12, GetCertificate: config.GetCertificate},
		ReadTimeout:  requestTimeout,
		WriteTimeout: requestTimeout,
		IdleTimeout:  90 * time.Second,
		ErrorLog:     slog.NewLogLogger(config.Logger.Handler(), slog.LevelDebug),
	}

	var background sync.WaitGroup
	defer background.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	background.Go(func() { keepCABundle(ctx, config) })
	background.Go(func() {
		<-ctx.Done()
		// A review that is cut off would fail its pod's creation.
		draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
		defer cancel()
		if server.Shutdown(draining) != nil {
			_ = server.Close()
		}
	})
	if err := server.ServeTLS(listener, "", ""); !errors.Is(err, http.ErrServerClosed) {
		return fmt.Errorf("serve the webhook: %w", err)
	}
	return nil
}

type reviewer struct {
	pool       string
	nodeLabels map[string]string
	mutate     mutation
	reviews    *prometheus.CounterVec
}

func (v reviewer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReviewBytes)).Decode(&review); err != nil {
		http.Error(w, "not an AdmissionReview: "+err.Error(), http.StatusBadRequest)
		return
	}
	if review.APIVersion != admissionv1.SchemeGroupVersion.String() || review.Request == nil {
		http.Error(w, "expected a request in an AdmissionReview of "+admissionv1.SchemeGroupVersion.String(), http.StatusBadRequest)
		return
	}
	response := &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
	result := "unchanged"
	if patch, err := v.patch(review.Request); err != nil {
		result, response.Allowed = "denied", false
		response.Result = &metav1.Status{Code: http.StatusForbidden, Reason: metav1.StatusReasonForbidden, Message: err.Error()}
	} else if patch != nil {
		result, response.Patch, response.PatchType = "mutated", patch, new(admissionv1.PatchTypeJSONPatch)
	}
	v.reviews.WithLabelValues(result).Inc()
	w.Header().Set("Content-Type", "application/json")
	// The API server reports an answer that did not arrive.
	_ = json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response})
}

func (v reviewer) patch(request *admissionv1.AdmissionRequest) ([]byte, error) {
	if request.Operation != admissionv1.Create || request.Resource.Resource != "pods" || request.SubResource != "" {
		return nil, nil
	}
	var pod corev1.Pod
	if err := json.Unmarshal(request.Object.Raw, &pod); err != nil {
		return nil, fmt.Errorf("read the pod: %w", err)
	}
	operations, err := v.mutate(v.pool, &pod.Spec)
	if err != nil {
		return nil, err
	}
	if len(operations) > 0 || pod.Spec.NodeSelector[api.LabelPool] == v.pool {
		operations = append(operations, liftRules(&pod, v.nodeLabels)...)
	}
	if len(operations) == 0 {
		return nil, nil
	}
	return json.Marshal(operations)
}
