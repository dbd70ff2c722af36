{{- $name := include "symserve.name" . -}}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "symserve.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "symserve.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: infer
      {{- include "symserve.image" . | nindent 6 }}
      command: [python, -c, {{ .Files.Get "files/infer.py" | include "symserve.literal" }}]
      args:
        - http://{{ $name }}:{{ int .Values.service.port }}
        - {{ toJson .Values.test.requests | include "symserve.literal" }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
      {{- include "symserve.restricted" . | nindent 6 }}
  {{- with .Values.apiKeys.secret }}
      env:
        - name: KEYS
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $.Values.apiKeys.key }}}}
  {{- end }}
