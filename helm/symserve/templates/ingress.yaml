{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := required "an ingress needs ingress.host" .host | lower }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "symserve.metadata" (list $ .) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ quote . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "symserve.name" $ }}, port: {name: http}}
{{- end }}
{{- end }}
