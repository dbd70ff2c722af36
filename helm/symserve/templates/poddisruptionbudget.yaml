apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "symserve.metadata" (list .) | nindent 2 }}
spec:
  maxUnavailable: 1
  # A pod that cannot load its models must not hold up a node's draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "symserve.selector" . | nindent 6 }}
