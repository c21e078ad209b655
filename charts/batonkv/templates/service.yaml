apiVersion: v1
kind: Service
metadata:
  {{- include "batonkv.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "batonkv.selectorLabels" (list . "router") | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http
      {{- if (.Values.tls).existingSecret }}
      appProtocol: https
      {{- end }}
