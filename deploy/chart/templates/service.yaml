apiVersion: v1
kind: Service
metadata:
  {{- include "usher.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "usher.selectorLabels" . | nindent 4 }}
  ports:
    - name: {{ include "usher.portName" . }}
      port: {{ include "usher.servicePort" . }}
      targetPort: {{ include "usher.portName" . }}
      {{- if eq .Values.mode "picker" }}
      appProtocol: http2
      {{- end }}
