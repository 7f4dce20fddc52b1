{{/* `helm upgrade --reuse-values` leaves out the defaults of newer values, so their parents are read in brackets. */}}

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
{{ include "usher.otherLabels" . }}
{{- end -}}

{{- define "usher.otherLabels" -}}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- with omit (.Values.commonLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/version" }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes a list of the chart's context and an image's values. */}}
{{- define "usher.imageOf" -}}
{{- $root := index . 0 -}}
{{- $image := index . 1 -}}
{{- $repository := $image.repository -}}
{{- with ($root.Values.global).imageRegistry -}}
  {{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "") -}}
{{- end -}}
{{- $version := ternary (printf "@%s" $image.digest) (printf ":%s" ($image.tag | default $root.Chart.AppVersion)) (not (empty $image.digest)) -}}
image: {{ print $repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{- define "usher.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "usher.name" .) -}}
{{- end -}}

{{/* Not empty if the chart runs a Valkey. */}}
{{- define "usher.hasValkey" -}}
{{- $several := or (.Values.autoscaling).enabled (kindIs "invalid" .Values.replicas) (gt (int .Values.replicas) 1) -}}
{{- $extras := list .Values.usher.extraArgs .Values.usher.extraEnv | toJson -}}
{{- $named := or .Values.state.urlSecret.name (regexMatch "--state-url|USHER_STATE_URL" $extras) -}}
{{- $hasUsage := pick (.Values.config | default dict) "tenants" "tenantDefaults" -}}
{{- if and (.Values.state.valkey).enabled (or $several $hasUsage) (not $named) }}true{{ end -}}
{{- end -}}

{{- define "usher.valkeyLabels" -}}
app.kubernetes.io/name: usher-state
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "usher.valkeyPassword" -}}
{{- $secret := .Values.state.valkey.passwordSecret -}}
name: STATE_PASSWORD
valueFrom:
  secretKeyRef: {{ $secret.name | empty | ternary (dict "name" (printf "%s-valkey" (include "usher.name" .)) "key" "password") $secret | toJson }}
{{- end -}}

{{/* Each Secret of which one key is mounted, as volume: {name, key, path}. */}}
{{- define "usher.secretFiles" -}}
{{- $all := dict
  "model-server" (list .Values.modelServer.apiKeySecret "api-key")
  "overflow" (list (.Values.overflowKeySecret | default dict) "api-key")
  "state" (list .Values.state.caSecret "ca.crt")
  "server-ca" (list (.Values.modelServer.tls).caSecret "ca.crt")
  "client-ca" (list .Values.tls.clientCaSecret "ca.crt")
  "filters" (list .Values.httpFiltersSecret "http-filters.yaml") -}}
{{- range $volume, $entry := $all }}
{{- if (first $entry).name }}
{{ $volume }}: {{ merge (dict "path" (last $entry)) (first $entry) | toJson }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a list of the chart's context and the names of such volumes, and mounts those that exist. */}}
{{- define "usher.secretMounts" -}}
{{- $files := include "usher.secretFiles" (first .) | fromYaml -}}
{{- range rest . }}
{{- if hasKey $files . }}
- {name: {{ . }}, mountPath: /etc/usher/{{ . }}, readOnly: true}
{{- end }}
{{- end }}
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
{{- $config := .Values.config | default dict -}}
{{- $owners := dict -}}
{{- range $name, $tenant := $config.tenants -}}
  {{- if and ($tenant).objective (not (hasKey ($config.objectives | default dict) ($tenant).objective)) -}}
    {{- fail (printf "config.tenants.%s: %s is not one of the objectives" $name $tenant.objective) -}}
  {{- end -}}
  {{- range get ($tenant | default dict) "keys" | default list -}}
    {{- if ne (get $owners (lower .) | default $name) $name -}}
      {{- fail (printf "config.tenants.%s.keys: one of them is also a key of %s" $name (get $owners (lower .))) -}}
    {{- end -}}
    {{- $_ := set $owners (lower .) $name -}}
  {{- end -}}
{{- end -}}
{{- $ofEnvoy := dict
  "httpFilters" .Values.httpFilters "httpFiltersSecret" (.Values.httpFiltersSecret).name "envoyClusters" .Values.envoyClusters
  "rateLimitFilters" .Values.rateLimitFilters "accessLog" .Values.accessLog "failClosed" .Values.failClosed "retryFailed" .Values.retryFailed
  "timeouts" (.Values.timeouts | default dict | values | compact) "tracing" (.Values.tracing).otlpEndpoint
  "tls.clientCaSecret" (.Values.tls.clientCaSecret).name "modelServer.tls" (.Values.modelServer.tls).serverName -}}
{{- range $name, $value := $ofEnvoy -}}
  {{- if and $value (eq $.Values.mode "picker") -}}
    {{- fail (printf "%s configures Envoy, which mode=picker does not run: set it in your gateway" $name) -}}
  {{- end -}}
{{- end -}}
{{- if and (.Values.tls.clientCaSecret).name (not .Values.tls.secretName) -}}
  {{- fail "tls.clientCaSecret needs tls.secretName" -}}
{{- end -}}
{{- if and ((.Values.modelServer.tls).caSecret).name (not .Values.modelServer.tls.serverName) -}}
  {{- fail "modelServer.tls.caSecret needs modelServer.tls.serverName" -}}
{{- end -}}
{{- if and (not (dig "create" true .Values.serviceAccount)) (not .Values.serviceAccount.name) -}}
  {{- fail "serviceAccount.create=false needs serviceAccount.name" -}}
{{- end -}}
{{- end -}}

{{/* The filters that are not in a Secret, as YAML. Empty if there are none. */}}
{{- define "usher.httpFilters" -}}
{{- with concat (.Values.httpFilters | default list) (.Values.rateLimitFilters | default list) }}{{ toYaml . }}{{ end -}}
{{- end -}}
