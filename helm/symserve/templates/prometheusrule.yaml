{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "symserve.metadata" (list . .Values.prometheusRule) | nindent 2 }}
spec: {{- .Files.Get "files/prometheus-rules.yaml" | nindent 2 }}
{{- end }}
