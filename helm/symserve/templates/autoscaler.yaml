{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if not (or .cpuPercent .queueDepth) }}
{{- fail "autoscaling needs autoscaling.cpuPercent or autoscaling.queueDepth" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "symserve.metadata" (list $) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "symserve.name" $ }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    {{- with .cpuPercent }}
    - type: ContainerResource
      containerResource:
        container: symserve
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int . }}}
    {{- end }}
    {{- with .queueDepth }}
    - type: Pods
      pods:
        metric: {name: symserve_queue_depth}
        target: {type: AverageValue, averageValue: {{ toJson . | quote }}}
    {{- end }}
{{- end }}
{{- end }}
