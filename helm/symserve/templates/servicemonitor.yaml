{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "symserve.metadata" (list . .Values.serviceMonitor) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "symserve.release" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      {{- with .Values.serviceMonitor.apiKey.secret }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote . }}, key: {{ quote $.Values.serviceMonitor.apiKey.key }}}
      {{- end }}
{{- end }}
