package webhook

import (
	"bytes"
	"context"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	registrationinformers "k8s.io/client-go/informers/admissionregistration/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/vmpool/vmpool/api"
)

// bundleRetry is how often the cached configuration is looked at again, which repeats a failed write.
const bundleRetry = 5 * time.Second

// keepCABundle fills in the CA, which the chart cannot know, and restores it after an upgrade.
// It never creates the configuration, so an uninstall is not undone.
func keepCABundle(ctx context.Context, config Config) {
	name := api.NodeName(config.Pool)
	repair := func(item any) {
		configuration := item.(*registrationv1.MutatingWebhookConfiguration).DeepCopy()
		stale := false
		for i := range configuration.Webhooks {
			client := &configuration.Webhooks[i].ClientConfig
			stale = stale || !bytes.Equal(client.CABundle, config.CABundle)
			client.CABundle = config.CABundle
		}
		if !stale || configuration.Name != name {
			return
		}
		_, err := config.Client.AdmissionregistrationV1().MutatingWebhookConfigurations().Update(ctx, configuration, metav1.UpdateOptions{})
		// A conflict means that a newer version is on its way, often another replica's repair.
		if err != nil && !apierrors.IsConflict(err) && ctx.Err() == nil {
			config.Logger.Warn("Cannot set the webhook's CA bundle; trying again", "configuration", name, "error", err)
		}
	}
	informer := registrationinformers.NewFilteredMutatingWebhookConfigurationInformer(config.Client, bundleRetry, nil, func(options *metav1.ListOptions) {
		options.FieldSelector = fields.OneTermEqualSelector(metav1.ObjectNameField, name).String()
	})
	handler := cache.ResourceEventHandlerFuncs{AddFunc: repair, UpdateFunc: func(_, item any) { repair(item) }}
	if _, err := informer.AddEventHandler(handler); err != nil {
		config.Logger.Error("Cannot watch the webhook's configuration", "error", err)
		return
	}
	informer.RunWithContext(ctx)
}
