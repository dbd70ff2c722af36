{{- if .Values.dashboard.enabled }}
{{- $metadata := include "symserve.metadata" (list . .Values.dashboard) | fromYaml }}
apiVersion: v1
kind: ConfigMap
metadata: {{- set $metadata "name" (print $metadata.name "-dashboard") | toYaml | nindent 2 }}
data:
  symserve.json: {{ .Files.Get "files/grafana-dashboard.json" | toJson }}
{{- end }}
