{{- if include "usher.hasValkey" . -}}
{{- $name := printf "%s-valkey" (include "usher.name" .) -}}
{{- $labels := printf "%s\n%s" (include "usher.valkeyLabels" .) (include "usher.otherLabels" .) | fromYaml -}}
{{- $metadata := dict "name" $name "namespace" .Release.Namespace "labels" $labels | toYaml | nindent 2 -}}
{{- $valkey := .Values.state.valkey -}}
{{- $volume := $valkey.persistence | default dict -}}
apiVersion: v1
kind: Service
metadata: {{- $metadata }}
spec:
  selector:
    {{- include "usher.valkeyLabels" . | nindent 4 }}
  ports:
    - {name: valkey, port: 6379}
{{- if not $valkey.passwordSecret.name }}
---
apiVersion: v1
kind: Secret
metadata: {{- $metadata }}
data:
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) (lookup "v1" "Secret" .Release.Namespace $name) | quote }}
{{- end }}
{{- if $volume.enabled }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- $metadata }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $volume.size | default "1Gi" }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: 1
  # With two at once, the gateways would be split between them.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "usher.valkeyLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- omit $labels "app.kubernetes.io/version" | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- $context := deepCopy (.Values.podSecurityContext | default dict) }}
        {{- if and $volume.enabled $context.runAsGroup }}
        {{- $context = merge $context (dict "fsGroup" $context.runAsGroup) }}
        {{- end }}
        {{- toYaml $context | nindent 8 }}
      {{- if $volume.enabled }}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ $name }}}
      {{- end }}
      containers:
        - name: valkey
          {{- include "usher.imageOf" (list . $valkey.image) | nindent 10 }}
          command: [valkey-server]
          {{- $saving := ternary `--save, "60 1", --dir, /data, --stop-writes-on-bgsave-error, "no"` `--save, ""` (not (empty $volume.enabled)) }}
          args: [--bind, {{ quote .Values.bindAddress }}, --requirepass, $(STATE_PASSWORD), {{ $saving }}, --maxmemory, {{ $valkey.maxMemory | default "200mb" }}]
          {{- if $volume.enabled }}
          volumeMounts:
            - {name: data, mountPath: /data}
          {{- end }}
          env:
            - {{ include "usher.valkeyPassword" . | indent 14 | trim }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            {{- toYaml $valkey.resources | nindent 12 }}
          {{- include "usher.restricted" . | nindent 10 }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- $metadata }}
spec:
  podSelector:
    matchLabels:
      {{- include "usher.valkeyLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels:
              {{- include "usher.selectorLabels" . | nindent 14 }}
{{- end }}
{{- end }}
