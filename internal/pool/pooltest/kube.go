// Package pooltest has the stand-ins that the controller's unit tests share.
package pooltest

import (
	"encoding/json"
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

// NewKube returns a fake API server that, unlike client-go's, numbers the versions of objects and
// refuses a write that was made from an old one.
func NewKube() *fake.Clientset {
	kube := fake.NewSimpleClientset()
	tracker := &versioned{ObjectTracker: kube.Tracker()}
	react := clienttesting.ObjectReaction(tracker)
	kube.PrependReactor("*", "*", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if patch, ok := action.(clienttesting.PatchAction); ok {
			var sent metav1.PartialObjectMetadata
			if err := json.Unmarshal(patch.GetPatch(), &sent); err != nil {
				return true, nil, err
			}
			if err := tracker.check(action.GetResource(), action.GetNamespace(), patch.GetName(), sent.ResourceVersion); err != nil {
				return true, nil, err
			}
		}
		return react(action)
	})
	return kube
}

type versioned struct {
	clienttesting.ObjectTracker
	last atomic.Int64
}

func (v *versioned) check(resource schema.GroupVersionResource, namespace, name, version string) error {
	stored, err := v.Get(resource, namespace, name)
	if err == nil && version != "" && version != stored.(metav1.Object).GetResourceVersion() {
		return apierrors.NewConflict(resource.GroupResource(), name, errors.New("the object has changed"))
	}
	return err
}

func (v *versioned) stamp(object runtime.Object) runtime.Object {
	object.(metav1.Object).SetResourceVersion(strconv.FormatInt(v.last.Add(1), 10))
	return object
}

func (v *versioned) Create(resource schema.GroupVersionResource, object runtime.Object, namespace string, options ...metav1.CreateOptions) error {
	return v.ObjectTracker.Create(resource, v.stamp(object.DeepCopyObject()), namespace, options...)
}

func (v *versioned) Update(resource schema.GroupVersionResource, object runtime.Object, namespace string, options ...metav1.UpdateOptions) error {
	sent := object.(metav1.Object)
	if err := v.check(resource, namespace, sent.GetName(), sent.GetResourceVersion()); err != nil {
		return err
	}
	return v.ObjectTracker.Update(resource, v.stamp(object.DeepCopyObject()), namespace, options...)
}

func (v *versioned) Patch(resource schema.GroupVersionResource, object runtime.Object, namespace string, options ...metav1.PatchOptions) error {
	return v.ObjectTracker.Patch(resource, v.stamp(object), namespace, options...)
}

// Eventually waits for a condition, for long enough on a busy machine.
func Eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, 2*time.Millisecond, what)
}
