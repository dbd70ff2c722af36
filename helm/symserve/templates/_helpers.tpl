{{/* Short enough for a suffix. A hash keeps long names apart, and a Service's starts with a letter. */}}
{{- define "symserve.name" -}}
{{- $name := contains "symserve" .Release.Name | ternary .Release.Name (print .Release.Name "-symserve") -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,52}$" $name) -}}
{{- $name = printf "symserve-%s-%s" (.Release.Name | replace "." "-" | trunc 35) (sha256sum .Release.Name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "symserve.release" -}}
app.kubernetes.io/name: symserve
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{/* The servers' pods, and not that of `helm test`. */}}
{{- define "symserve.selector" -}}
{{ include "symserve.release" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "symserve.labels" -}}
{{ include "symserve.release" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ print .Chart.Name "-" .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes a list: the context, and optionally a block of values with labels or annotations. */}}
{{- define "symserve.metadata" -}}
{{- $ := first . -}}
{{- $values := rest . | first | default dict -}}
name: {{ include "symserve.name" $ }}
namespace: {{ quote $.Release.Namespace }}
labels: {{- merge (include "symserve.labels" $ | fromYaml) ($values.labels | default dict) | toYaml | nindent 2 }}
{{- with $values.annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "symserve.image" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
{{- $tag := .Values.image.tag | default (print .Chart.AppVersion (.Values.gpu.enabled | ternary "-cuda" "")) -}}
image: {{ print $repository ":" $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A container's argument, safe from the kubelet's expansion of $(NAME). */}}
{{- define "symserve.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{- define "symserve.restricted" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What the servers' pods share with that of `helm test`. */}}
{{- define "symserve.pod" -}}
automountServiceAccountToken: false
# A Service named symserve would otherwise set SYMSERVE_PORT, and other variables that the server reads.
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ concat .Values.tolerations (.Values.gpu.enabled | ternary .Values.gpu.tolerations list) | default list | toJson }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "symserve.servesExample" -}}
{{- with .Values.models }}{{ if not (or .paths .claim.name .downloads) }}true{{ end }}{{ end -}}
{{- end }}
