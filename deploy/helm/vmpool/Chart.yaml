apiVersion: v2
name: vmpool
description: A pool of hosts that Kubernetes sees as one node, and that runs each pod in a microVM
type: application
version: 0.1.0-dev
appVersion: 0.1.0-dev
# Webhook match conditions are stable from 1.30.
kubeVersion: ">=1.30.0-0"
home: https://github.com/vmpool/vmpool
keywords: [microvm, qemu, virtual-kubelet, sandbox]
