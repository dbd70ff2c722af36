apiVersion: v1
kind: Service
metadata: {{- include "symserve.metadata" (list . .Values.service) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "symserve.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: http}
