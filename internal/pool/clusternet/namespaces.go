package clusternet

import corev1 "k8s.io/api/core/v1"

// NamespaceLabels returns a namespace's labels, which must not be changed.
func (v *View) NamespaceLabels(name string) map[string]string {
	object, _, _ := v.namespaces.GetStore().GetByKey(name) // The in-memory store never fails.
	if namespace, ok := object.(*corev1.Namespace); ok {
		return namespace.Labels
	}
	// The cache is behind, and every namespace has this label.
	return map[string]string{corev1.LabelMetadataName: name}
}
