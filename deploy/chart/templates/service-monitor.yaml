{{- if .Values.serviceMonitor.enabled -}}
# A Service of its own, so that a load balancer in front of the gateway does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "usher.name" . }}-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "usher.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "usher.selectorLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090}
    {{- if eq .Values.mode "gateway" }}
    - {name: envoy, port: 8081}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "usher.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "usher.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "usher.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    # The operator gives every target a label `endpoint`, which would displace usher's.
    - {port: metrics, honorLabels: true, interval: {{ quote .Values.serviceMonitor.interval }}}
    {{- if eq .Values.mode "gateway" }}
    - {port: envoy, path: /stats/prometheus, interval: {{ quote .Values.serviceMonitor.interval }}}
    {{- end }}
{{- end }}
