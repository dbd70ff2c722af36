apiVersion: v2
name: symserve
description: Serve ONNX and Apache MXNet models over HTTP
type: application
version: 0.1.0
appVersion: "0.1.0"
# The preStop hook is the kubelet's own sleep.
kubeVersion: ">=1.30.0-0"
