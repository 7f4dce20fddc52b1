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
  policyTypes: [Ingress]
  ingress:
    - ports: {{ ternary "[{port: 8080}]" "[{port: 9002}, {port: 9003}]" $gateway }}
      from: {{ toJson .Values.networkPolicy.clients }}
    - ports: {{ ternary "[{port: 9090}, {port: 8081}]" "[{port: 9090}]" $gateway }}
      from: {{ toJson .Values.networkPolicy.monitoring }}
{{- end }}
