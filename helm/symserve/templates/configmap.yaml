apiVersion: v1
kind: ConfigMap
metadata: {{- include "symserve.metadata" (list .) | nindent 2 }}
data:
  symserve.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
