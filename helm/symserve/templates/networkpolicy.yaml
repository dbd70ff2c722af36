{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "symserve.metadata" (list .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "symserve.selector" . | nindent 6 }}
  # The server opens no connection of its own; only downloads do.
  policyTypes: [Ingress{{ if not .Values.models.downloads }}, Egress{{ end }}]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector: {}
        {{- range .Values.networkPolicy.from }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
