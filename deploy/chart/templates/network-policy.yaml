{{- if .Values.networkPolicy.enabled -}}
{{- $gateway := eq .Values.mode "gateway" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "usher.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "usher.selectorLabels" . | nindent 6 }}
  policyTypes: {{ ternary "[Ingress]" "[Ingress, Egress]" (empty .Values.networkPolicy.egress) }}
  ingress:
    - ports: {{ ternary "[{port: 8080}]" "[{port: 9002}, {port: 9003}]" $gateway }}
      from: {{ toJson .Values.networkPolicy.clients }}
    - ports: {{ ternary "[{port: 9090}, {port: 8081}]" "[{port: 9090}]" $gateway }}
      from: {{ toJson .Values.networkPolicy.monitoring }}
  {{- with .Values.networkPolicy.egress }}
  egress:
    {{- toYaml . | nindent 4 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if include "usher.hasValkey" $ }}
    - ports: [{port: 6379}]
      to:
        - podSelector:
            matchLabels:
              {{- include "usher.valkeyLabels" $ | nindent 14 }}
    {{- end }}
  {{- end }}
{{- end }}
