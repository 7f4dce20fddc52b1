{{/* Short enough for the longest suffix, -metrics. */}}
{{- define "usher.name" -}}
{{- $name := ternary .Release.Name (printf "%s-usher" .Release.Name) (contains "usher" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 55 | trimSuffix "-" -}}
{{- end -}}

{{- define "usher.selectorLabels" -}}
app.kubernetes.io/name: usher
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "usher.labels" -}}
{{ include "usher.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{- define "usher.metadata" -}}
name: {{ include "usher.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "usher.labels" . | nindent 2 }}
{{- end -}}

{{/* The host part of a listen address. */}}
{{- define "usher.host" -}}
{{- ternary (printf "[%s]" .Values.bindAddress) .Values.bindAddress (contains ":" .Values.bindAddress) -}}
{{- end -}}

{{/* The name of the port that clients use. */}}
{{- define "usher.portName" -}}
{{- if eq .Values.mode "picker" }}grpc{{ else if .Values.tls.secretName }}https{{ else }}http{{ end -}}
{{- end -}}

{{- define "usher.servicePort" -}}
{{- .Values.service.port | default (get (dict "grpc" 9002 "https" 443 "http" 80) (include "usher.portName" .)) -}}
{{- end -}}

{{/* Refuses values that the schema could refuse only with an obscure message. */}}
{{- define "usher.check" -}}
{{- if not .Values.image.repository -}}
  {{- fail "set image.repository: no image is published, so build one from deploy/Dockerfile and push it" -}}
{{- end -}}
{{- if or (and .Values.pool.selector .Values.pool.name) (not (or .Values.pool.selector .Values.pool.name (.Values.config | default dict).pools)) -}}
  {{- fail "set exactly one of pool.selector (a label selector, such as app=vllm) and pool.name (an InferencePool), or list config.pools" -}}
{{- end -}}
{{- if ge (int .Values.drain.graceSeconds) (int .Values.drain.timeoutSeconds) -}}
  {{- fail "drain.timeoutSeconds includes drain.graceSeconds, so it must be larger" -}}
{{- end -}}
{{- if and (eq .Values.mode "picker") (or .Values.httpFilters .Values.accessLog .Values.failClosed) -}}
  {{- fail "httpFilters, accessLog and failClosed configure Envoy, which mode=picker does not run: set them in your gateway" -}}
{{- end -}}
{{- end -}}
