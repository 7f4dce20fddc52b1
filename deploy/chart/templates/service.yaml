apiVersion: v1
kind: Service
metadata:
  {{- include "usher.metadata" . | nindent 2 }}
    {{- with .Values.service.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.spec }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  selector:
    {{- include "usher.selectorLabels" . | nindent 4 }}
  ports:
    - name: {{ include "usher.portName" . }}
      port: {{ include "usher.servicePort" . }}
      targetPort: {{ include "usher.portName" . }}
      {{- with .Values.service.nodePort }}
      nodePort: {{ int . }}
      {{- end }}
      {{- if eq .Values.mode "picker" }}
      appProtocol: http2
      {{- end }}
