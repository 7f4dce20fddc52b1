apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "usher.metadata" . | nindent 2 }}
data:
  usher.yaml: |
    {{- toYaml (.Values.config | default dict) | nindent 4 }}
  {{- with include "usher.httpFilters" . }}
  http-filters.yaml: |
    {{- . | nindent 4 }}
  {{- end }}
  {{- with .Values.envoyClusters }}
  envoy-clusters.yaml: |
    {{- toYaml . | nindent 4 }}
  {{- end }}
