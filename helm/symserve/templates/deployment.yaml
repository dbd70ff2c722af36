{{- $rollout := .Values.rollout -}}
{{- $limits := .Values.config.limits | default dict -}}
{{- $drain := addf $limits.shutdown_delay_seconds ($limits.shutdown_seconds | default 30) | ceil -}}
{{- $checksum := dict "checksum/config" (toYaml .Values.config | sha256sum) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "symserve.metadata" (list .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ pick $rollout "maxSurge" "maxUnavailable" | toJson }}
  progressDeadlineSeconds: {{ add $rollout.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "symserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "symserve.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge $checksum .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "symserve.pod" . | nindent 6 }}
      # The preStop sleep, then the server's draining, then time to exit.
      terminationGracePeriodSeconds: {{ add $rollout.preStopSeconds $drain 5 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        {{- range .Values.spreadOver }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "symserve.selector" $ | nindent 14 }}
        {{- end }}
      {{- if .Values.models.downloads }}
      initContainers: {{- include "symserve.downloads" . | trim | nindent 8 }}
      {{- end }}
      containers:
        - {{ include "symserve.server" . | indent 10 | trim }}
      volumes:
        - {name: config, configMap: {name: {{ include "symserve.name" . }}}}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.apiKeys.secret }}
        - name: keys
          secret:
            secretName: {{ quote .Values.apiKeys.secret }}
            items: [{key: {{ quote .Values.apiKeys.key }}, path: keys}]
        {{- end }}
        {{- with .Values.models.claim.name }}
        - {name: claim, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
        {{- end }}
        {{- if .Values.models.downloads }}
        - {name: downloads, emptyDir: {}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
