{{- if (.Values.autoscaling).enabled -}}
{{- $scaling := .Values.autoscaling -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "usher.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "usher.name" . }}}
  minReplicas: {{ int ($scaling.minReplicas | default 2) }}
  maxReplicas: {{ int ($scaling.maxReplicas | default 8) }}
  {{- $target := dict "type" "Utilization" "averageUtilization" (int ($scaling.targetCPUUtilizationPercentage | default 70)) }}
  metrics: {{ $scaling.metrics | default (list (dict "type" "Resource" "resource" (dict "name" "cpu" "target" $target))) | toJson }}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
