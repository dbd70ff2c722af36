{{/* The server's container. */}}
{{- define "symserve.server" -}}
{{- $models := .Values.models }}
{{- $claimPath := print "/models/claim/" ($models.claim.subPath | default $models.claim.name | base) }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end -}}
name: symserve
{{ include "symserve.image" . }}
args:
  - serve
  - --host=0.0.0.0
  - --port=8080
  # Never `auto`, under which a pod without its GPU would serve from the CPU.
  - --device={{ .Values.gpu.enabled | ternary "cuda" "cpu" }}
  - --config=/etc/symserve/config/symserve.yaml
  {{- range $models.paths }}
  - {{ include "symserve.literal" . }}
  {{- end }}
  {{- if $models.claim.name }}
  - {{ include "symserve.literal" $claimPath }}
  {{- end }}
  {{- range $name, $_ := $models.downloads }}
  - {{ print "/models/downloads/" $name | quote }}
  {{- end }}
  {{- if include "symserve.servesExample" . }}
  - /opt/symserve/examples/digits
  {{- end }}
env:
  - {name: SYMSERVE_CACHE_DIR, value: /var/cache/symserve}
  {{- if .Values.apiKeys.secret }}
  - {name: SYMSERVE_API_KEYS_FILE, value: /etc/symserve/keys/keys}
  {{- end }}
  {{- if and ($resources.requests).cpu (not ($resources.limits).cpu) (not .Values.config.threads) }}
  # With no quota to read, the server would start a thread for each of the node's cores.
  - name: SYMSERVE_THREADS
    valueFrom: {resourceFieldRef: {resource: requests.cpu}}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
ports:
  - {name: http, containerPort: 8080}
startupProbe:
  httpGet: {path: /v2/health/ready, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: {{ div (add1 .Values.rollout.startupSeconds) 2 }}
readinessProbe:
  httpGet: {path: /v2/health/ready, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /v2/health/live, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
lifecycle:
  preStop:
    sleep: {seconds: {{ int .Values.rollout.preStopSeconds }}}
resources: {{ toJson $resources }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "symserve.restricted" . }}
volumeMounts:
  - {name: config, mountPath: /etc/symserve/config, readOnly: true}
  - {name: cache, mountPath: /var/cache/symserve}
  - {name: tmp, mountPath: /tmp}
  {{- if .Values.apiKeys.secret }}
  - {name: keys, mountPath: /etc/symserve/keys, readOnly: true}
  {{- end }}
  {{- if $models.claim.name }}
  - {name: claim, mountPath: {{ quote $claimPath }}, readOnly: true, subPath: {{ toJson $models.claim.subPath }}}
  {{- end }}
  {{- if $models.downloads }}
  - {name: downloads, mountPath: /models/downloads, readOnly: true}
  {{- end }}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
