{{- include "usher.check" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "usher.metadata" . | nindent 2 }}
spec:
  {{- if not (or (.Values.autoscaling).enabled (kindIs "invalid" .Values.replicas)) }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "usher.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "usher.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* New pods prove that a new config is good, so that a broken one fails the upgrade. Tenants change too often for that, and the schema checks them. */}}
        {{- $own := dict "checksum/config" (list (include "usher.httpFilters" .) .Values.envoyClusters (omit (.Values.config | default dict) "tenants") | toJson | sha256sum) }}
        {{- $_ := set $own "kubectl.kubernetes.io/default-container" "usher" }}
        {{- merge $own .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "usher.serviceAccount" . }}
      # Only the usher container mounts the token.
      automountServiceAccountToken: false
      # A Service named usher would set USHER_* variables, which usher reads as flags.
      enableServiceLinks: false
      # The drain's deadline, and a moment for the processes to exit.
      terminationGracePeriodSeconds: {{ add .Values.drain.timeoutSeconds 5 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- if eq .Values.mode "gateway" }}
      initContainers:
        - {{ include "usher.init" . | indent 10 | trim }}
        - {{ include "usher.serve" . | indent 10 | trim }}
      containers:
        - {{ include "usher.envoy" . | indent 10 | trim }}
      {{- else }}
      containers:
        - {{ include "usher.serve" . | indent 10 | trim }}
      {{- end }}
      {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumes:
        - name: shared
          emptyDir: {}
        - name: config
          configMap: {name: {{ include "usher.name" . }}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range $volume, $file := include "usher.secretFiles" . | fromYaml }}
        - name: {{ $volume }}
          secret: {secretName: {{ quote $file.name }}, items: [{key: {{ quote ($file.key | default $file.path) }}, path: {{ $file.path }}}]}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if not .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "usher.selectorLabels" . | nindent 14 }}
      {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
