{{/* An init container for each download. No shell reads an address, and it follows `--`. */}}
{{- define "symserve.downloads" -}}
{{- $backends := dict "s3" "s3" "gs" "gcs" "az" "azureblob" }}
{{- range $index, $name := keys .Values.models.downloads | sortAlpha }}
{{- $address := get $.Values.models.downloads $name }}
{{- $parts := splitn "://" 2 $address }}
{{- $folder := print "/models/downloads/" $name }}
- name: download-{{ $index }}
  image: {{ quote $.Values.downloader.image }}
  command: [rclone]
  args:
    {{- with get $backends (lower $parts._0) }}
    - copy
    # A mistyped prefix is merely empty. Copying every file lets a second attempt pass too.
    - --error-on-no-transfer
    - --ignore-times
    - --
    - {{ print ":" . ",env_auth:" $parts._1 | include "symserve.literal" }}
    - {{ quote $folder }}
    {{- else }}
    - copyurl
    - --
    - {{ include "symserve.literal" $address }}
    # Named here, because a redirect may end at a name without a suffix.
    - {{ print $folder "/" (urlParse $address | pluck "path" | first | base) | include "symserve.literal" }}
    {{- end }}
  env:
    - {name: HOME, value: /tmp}
  {{- with $.Values.downloader.secret }}
  envFrom:
    - secretRef: {name: {{ quote . }}}
  {{- end }}
  resources: {{ toJson $.Values.resources }}
  terminationMessagePolicy: FallbackToLogsOnError
  {{- include "symserve.restricted" $ | nindent 2 }}
  volumeMounts:
    - {name: downloads, mountPath: /models/downloads}
    - {name: tmp, mountPath: /tmp}
{{- end }}
{{- end }}
