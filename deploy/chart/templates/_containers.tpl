{{- define "usher.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* Writes Envoy's configuration, the filter module, and a copy of usher for Envoy's preStop hook. */}}
{{- define "usher.init" -}}
name: init
{{ include "usher.imageOf" (list . .Values.image) }}
args:
  - init
  - --dir=/run/usher
  - --listen={{ include "usher.host" . }}:8080
  - --health-listen={{ include "usher.host" . }}:8081
  - --envoy-admin=127.0.0.1:9901
  - --envoy-memory-limit=$(ENVOY_MEMORY_LIMIT)
  - --copy-binary
  {{- range .Values.paths }}
  - {{ printf "--path=%s" . | quote }}
  {{- end }}
  {{- if .Values.failClosed }}
  - --fail-closed
  {{- end }}
  {{- if .Values.accessLog }}
  - --access-log
  {{- end }}
  {{- if (.Values.httpFiltersSecret).name }}
  - --http-filters=/etc/usher/filters/http-filters.yaml
  {{- end }}
  {{- if .Values.envoyClusters }}
  - --envoy-clusters=/etc/usher/config/envoy-clusters.yaml
  {{- end }}
  {{- if include "usher.httpFilters" . }}
  - --http-filters=/etc/usher/config/http-filters.yaml
  {{- end }}
  {{- if .Values.tls.secretName }}
  - --tls-cert=/etc/usher/tls/tls.crt
  - --tls-key=/etc/usher/tls/tls.key
  {{- end }}
  {{- if (.Values.tls.clientCaSecret).name }}
  - --tls-client-ca=/etc/usher/client-ca/ca.crt
  {{- end }}
  {{- with (.Values.modelServer.tls).serverName }}
  - {{ printf "--model-server-tls-name=%s" . | quote }}
  {{- end }}
  {{- if ((.Values.modelServer.tls).caSecret).name }}
  - --model-server-ca-file=/etc/usher/server-ca/ca.crt
  {{- end }}
  {{- range $name, $limit := .Values.timeouts }}
  {{- if $limit }}
  - {{ printf "--%s-timeout=%s" (kebabcase $name) $limit | quote }}
  {{- end }}
  {{- end }}
  {{- if .Values.retryFailed }}
  - --retry-failed
  {{- end }}
  {{- if (.Values.tracing).otlpEndpoint }}
  - {{ printf "--otlp-endpoint=%s" .Values.tracing.otlpEndpoint | quote }}
  - --trace-sampling={{ dig "samplingPercent" 100 .Values.tracing }}
  {{- end }}
  {{- range (.Values.init).extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - name: ENVOY_MEMORY_LIMIT
    valueFrom:
      resourceFieldRef: {containerName: envoy, resource: limits.memory}
  {{- with (.Values.init).extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- toYaml .Values.usher.resources | nindent 2 }}
volumeMounts:
  - {name: shared, mountPath: /run/usher}
  - {name: config, mountPath: /etc/usher/config, readOnly: true}
  {{- if .Values.tls.secretName }}
  - {name: tls, mountPath: /etc/usher/tls, readOnly: true}
  {{- end }}
  {{- with include "usher.secretMounts" (list . "filters" "client-ca" "server-ca") | trim }}
  {{- nindent 2 . }}
  {{- end }}
  {{- with (.Values.init).extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{ include "usher.restricted" . }}
{{- end -}}

{{- define "usher.serve" -}}
{{- $gateway := eq .Values.mode "gateway" -}}
name: usher
{{ include "usher.imageOf" (list . .Values.image) }}
args:
  - serve
  {{- if $gateway }}
  - --dir=/run/usher
  - --supervise
  {{- else }}
  - --grpc-bind={{ .Values.bindAddress }}
  - --grpc-port=9002
  - --grpc-health-port=9003
  - --last-good-config=/run/usher/last-good.yaml
  - --drain-timeout={{ sub .Values.drain.timeoutSeconds .Values.drain.graceSeconds }}s
  {{- if .Values.tls.secretName }}
  - --cert-path=/etc/usher/tls
  {{- end }}
  {{- end }}
  - --metrics-listen={{ include "usher.host" . }}:9090
  - --debug-listen=127.0.0.1:9091
  - --pool-namespace={{ .Values.pool.namespace | default .Release.Namespace }}
  {{- if .Values.pool.name }}
  - --pool-name={{ .Values.pool.name }}
  - --pool-group={{ .Values.pool.group }}
  {{- else if .Values.pool.selector }}
  - {{ printf "--endpoint-selector=%s" .Values.pool.selector | quote }}
  - --endpoint-target-ports={{ join "," .Values.pool.ports }}
  {{- end }}
  {{- $pairs := .Values.disaggregation | default dict }}
  {{- $selectors := dict "label-filter" .Values.pool.labelFilter "prefill-selector" $pairs.prefillSelector "decode-selector" $pairs.decodeSelector }}
  {{- range $flag, $selector := $selectors }}
  {{- if $selector }}
  - {{ printf "--%s=%s" $flag $selector | quote }}
  {{- end }}
  {{- end }}
  {{- if $pairs.protocol }}
  - --disaggregation={{ $pairs.protocol }}
  - --remote-prefill={{ $pairs.remotePrefill | default "auto" }}
  - --kv-connector={{ $pairs.kvConnector | default "nixl" }}
  - --bootstrap-port={{ $pairs.bootstrapPort | default 8998 }}
  {{- end }}
  {{- if not (regexMatch "\"--config[=\"]|\"USHER_CONFIG\"" (list .Values.usher.extraArgs .Values.usher.extraEnv | toJson)) }}
  - --config=/etc/usher/config/usher.yaml
  {{- end }}
  {{- if .Values.modelServer.apiKeySecret.name }}
  - --model-server-api-key-file=/etc/usher/model-server/api-key
  {{- end }}
  {{- if .Values.state.caSecret.name }}
  - --state-ca-file=/etc/usher/state/ca.crt
  {{- end }}
  {{- range .Values.usher.extraArgs }}
  - {{ quote . }}
  {{- end }}
env:
  - name: POD_NAME
    valueFrom:
      fieldRef: {fieldPath: metadata.name}
  - name: POD_UID
    valueFrom:
      fieldRef: {fieldPath: metadata.uid}
  # Variables, so that the flags can still be given.
  - {name: USHER_QUEUE_MAX_BYTES, value: {{ quote .Values.usher.queueMaxBytes }}}
  - {name: USHER_USAGE_FILE, value: /run/usher/usage.db}
  {{- if .Values.state.urlSecret.name }}
  - name: USHER_STATE_URL
    valueFrom:
      secretKeyRef: {{ toJson .Values.state.urlSecret }}
  {{- else if include "usher.hasValkey" . }}
  - {{ include "usher.valkeyPassword" . | indent 4 | trim }}
  - {name: USHER_STATE_URL, value: "redis://:$(STATE_PASSWORD)@{{ include "usher.name" . }}-valkey:6379"}
  - {name: USHER_STATE_KEY, value: usher}
  {{- end }}
  {{- with .Values.usher.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: metrics, containerPort: 9090}
  {{- if not $gateway }}
  - {name: grpc, containerPort: 9002}
  - {name: grpc-health, containerPort: 9003}
  {{- end }}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  failureThreshold: 60
{{- if $gateway }}
# A sidecar container: it starts before Envoy and stops after it. It has no other probe, since a pod leaves its Service
# while any container is unready or restarting, and Envoy can serve without this one.
restartPolicy: Always
{{- else }}
readinessProbe:
  grpc: {port: 9003, service: readiness}
  periodSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  timeoutSeconds: 5
  failureThreshold: 6
lifecycle:
  preStop:
    sleep: {seconds: {{ int .Values.drain.graceSeconds }}}
{{- end }}
resources:
  {{- toYaml .Values.usher.resources | nindent 2 }}
volumeMounts:
  - {name: shared, mountPath: /run/usher}
  {{- if and (not $gateway) .Values.tls.secretName }}
  - {name: tls, mountPath: /etc/usher/tls, readOnly: true}
  {{- end }}
  - {name: config, mountPath: /etc/usher/config, readOnly: true}
  - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  {{- with include "usher.secretMounts" (list . "model-server" "overflow" "server-ca" "state") | trim }}
  {{- nindent 2 . }}
  {{- end }}
  {{- with .Values.usher.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{ include "usher.restricted" . }}
{{- end -}}

{{- define "usher.envoy" -}}
{{- $resources := .Values.envoy.resources | default dict -}}
{{- $byRequest := and (dig "requests" "cpu" "" $resources) (not (dig "limits" "cpu" "" $resources)) -}}
name: envoy
{{ include "usher.imageOf" (list . .Values.envoy.image) }}
command: [/usr/local/bin/envoy]
args:
  - --config-path
  - /run/usher/envoy.yaml
  - --concurrency
  - $(CPUS)
  - --log-level
  - {{ quote .Values.envoy.logLevel }}
  - --drain-time-s
  - "1"
  - --drain-strategy
  - immediate
  - --disable-hot-restart
env:
  - name: CPUS
    valueFrom:
      resourceFieldRef: {resource: {{ if $byRequest }}requests{{ else }}limits{{ end }}.cpu}
  {{- with .Values.envoy.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: {{ include "usher.portName" . }}, containerPort: 8080}
  - {name: envoy-health, containerPort: 8081}
readinessProbe:
  httpGet: {path: /ready, port: envoy-health}
  periodSeconds: 2
  timeoutSeconds: 2
# The kernel would accept a connection for a frozen Envoy. This page needs a worker and the main thread.
livenessProbe:
  httpGet: {path: "/stats/prometheus?filter=server.live", port: envoy-health}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 6
  # It could not drain, and would otherwise get the pod's whole grace period.
  terminationGracePeriodSeconds: 5
lifecycle:
  preStop:
    exec:
      command:
        - /run/usher/usher
        - drain
        - --envoy-admin=127.0.0.1:9901
        - --drain-grace={{ int .Values.drain.graceSeconds }}s
        - --drain-timeout={{ int .Values.drain.timeoutSeconds }}s
resources:
  {{- toYaml $resources | nindent 2 }}
volumeMounts:
  - {name: shared, mountPath: /run/usher, readOnly: true}
  {{- if .Values.tls.secretName }}
  - {name: tls, mountPath: /etc/usher/tls, readOnly: true}
  {{- end }}
  {{- with include "usher.secretMounts" (list . "client-ca" "server-ca") | trim }}
  {{- nindent 2 . }}
  {{- end }}
  {{- with .Values.envoy.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{ include "usher.restricted" . }}
{{- end -}}
