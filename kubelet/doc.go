// Package kubelet is the face that a pool shows Kubernetes. Its subpackages follow a pod's way:
//
//   - node keeps the Node that pods are scheduled to.
//   - podspec decides whether a pod can run and how large its VM is.
//   - translate turns the pod into the description that hosts and guests read.
//   - resolver feeds translate with ConfigMaps, Secrets, Services and tokens.
//   - podstatus turns a host's report into the pod's status.
//   - server answers the kubelet API: logs, exec, attach, port forwarding and usage.
package kubelet
