{{- if dig "create" true .Values.serviceAccount }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "usher.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "usher.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if dig "create" true (.Values.rbac | default dict) }}
{{- /* One Role in each namespace in which a right is needed. */}}
{{- $pool := .Values.pool.namespace | default .Release.Namespace }}
{{- $config := .Values.config | default dict }}
{{- $pools := list }}
{{- range concat (list .Values.pool) ($config.pools | default list) }}
{{- if or .name .selector }}
{{- $pools = append $pools (dict "namespace" (.namespace | default $pool) "name" .name "group" (.group | default "inference.networking.k8s.io")) }}
{{- end }}
{{- end }}
{{- $watched := list }}
{{- range $pools }}
{{- $watched = append $watched .namespace }}
{{- end }}
{{- $exporters := list }}
{{- $armada := $config.metric | default dict }}
{{- $nested := ternary $armada.customUsageMetrics nil (dig "exposeQueueUsageMetrics" true $armada) }}
{{- range concat ($config.customUsageMetrics | default list) ($nested | default list) }}
{{- $exporters = append $exporters (required "each source of customUsageMetrics needs a namespace" .namespace) }}
{{- end }}
{{- range $namespace := concat (list .Release.Namespace) $watched $exporters | uniq }}
{{- $name := include "usher.name" $ }}
{{- if ne $namespace $.Release.Namespace }}
{{- $name = printf "%s.%s" $name $.Release.Namespace }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "usher.labels" $ | nindent 4 }}
rules:
  {{- if eq $namespace $.Release.Namespace }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  {{- if has $namespace $watched }}
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- range $pools }}
  {{- if and .name (eq .namespace $namespace) }}
  - apiGroups: [{{ .group }}]
    resources: [inferencepools]
    resourceNames: [{{ quote .name }}]
    verbs: [list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
  {{- end }}
  {{- end }}
  {{- end }}
  {{- if has $namespace $exporters }}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "usher.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "usher.serviceAccount" $ }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
